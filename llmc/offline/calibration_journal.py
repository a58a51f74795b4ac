"""What a calibration has finished, kept beside its output so that it can resume."""

import contextlib
import fcntl
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydantic import Field

from llmc.errors import LlmcError
from llmc.files import Frozen, parse, read_json, replacing
from llmc.quantization.quantized import Quantized, unpack_codes
from llmc.weight_specs import WeightSpec

log = logging.getLogger(__name__)

FOLDER = ".calibrating"  # in the output folder, as the system's temporary disk is often too small


class Progress(Frozen):
    key: str  # of the checkpoint and the settings
    windows: list[list[int]] = Field(default_factory=list)
    layers: int = 0  # that are done
    widths: dict[str, int] = Field(default_factory=dict)  # of the matrices that are settled
    strengths: dict[str, float] = Field(default_factory=dict)  # of those that are measured; see Moments


class Journal:
    """Every file is whole before `progress` names it."""

    def __init__(self, folder: Path, key: str) -> None:
        self.folder, self._file, self.progress = folder, folder / "progress.json", Progress(key=key)
        with contextlib.suppress(LlmcError):
            if (found := parse(Progress, read_json(self._file), self._file)).key == key:
                self.progress = found
                return
            log.warning("Note: the interrupted calibration had other flags or files, so this one starts afresh.")
        shutil.rmtree(folder, ignore_errors=True)

    def record(self, stream: np.ndarray | None = None, **changes: object) -> None:
        """`stream` is what enters the first layer that is not done."""
        progress = self.progress.model_copy(update=changes)
        if stream is not None:
            self._save(f"stream.{progress.layers}", stream=stream)
        with replacing(self._file) as partial:
            partial.write_text(progress.model_dump_json(), encoding="utf-8")
        if stream is not None:
            (self.folder / f"stream.{self.progress.layers}.npz").unlink(missing_ok=True)
        self.progress = progress

    def stream(self) -> np.ndarray:
        return self._load(f"stream.{self.progress.layers}")["stream"]

    def keep(self, module: WeightSpec, matrix: Quantized) -> None:
        zeros = {} if matrix.zeros is None else {"zeros": matrix.zeros}
        self._save(f"{module.name}.{module.expert}", codes=matrix.packed_codes(), scales=matrix.scales, **zeros)

    def fitted(self, module: WeightSpec) -> Quantized:
        arrays, bits = self._load(f"{module.name}.{module.expert}"), self.progress.widths[module.name]
        codes = unpack_codes(arrays["codes"], bits)[:, : module.shape[1]]
        return Quantized(bits, codes, arrays["scales"], arrays.get("zeros"))

    def _save(self, name: str, **arrays: np.ndarray) -> None:
        with replacing(self.folder / f"{name}.npz") as partial, partial.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)

    def _load(self, name: str) -> dict[str, np.ndarray]:
        try:
            with np.load(self.folder / f"{name}.npz") as arrays:
                return dict(arrays)
        except Exception as error:  # zipfile's and numpy's are of many kinds
            raise LlmcError(f"{self.folder} is damaged ({error}). Delete it, and calibrate again.") from error


@contextlib.contextmanager
def journal_in(output: Path, key: str) -> Iterator[Journal]:
    """It is deleted when the block succeeds, or if it has nothing to resume from."""
    try:
        output.mkdir(parents=True, exist_ok=True)
        lock = os.open(output, os.O_RDONLY)
    except OSError as error:
        raise LlmcError(f"cannot write in {output}: {error.strerror}.") from error
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LlmcError(f"another llmc is calibrating into {output}. Wait for it, or choose another.") from None
        except OSError:
            pass  # some network file systems lock no folders
        journal, finished = Journal(output / FOLDER, key), False
        try:
            yield journal
            finished = True
        finally:
            if finished or not journal.progress.windows:
                shutil.rmtree(journal.folder, ignore_errors=True)
