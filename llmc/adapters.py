"""A LoRA adapter as a server keeps it: in the terms of the stored weights, unsharded and the same for every device.

For each matrix NAME that it changes, with the ranks of the matrix's modules padded to the largest:

    NAME.a        dtype  [segments, rank, columns]    one A for each of the checkpoint's modules that NAME fuses
    NAME.b        dtype  [rows, rank]                 times the adapter's scale
    NAME.segment  uint8  [rows]                       the A that each row goes by

The metadata has, under each NAME, a CRC-32 of its three tensors.
"""

import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401  registers bfloat16 with numpy, for safetensors
import numpy as np

from llmc.errors import LlmcError
from llmc.files import replacing

ADAPTER_FILE = "adapter.safetensors"


class Factors(NamedTuple):
    a: np.ndarray
    b: np.ndarray
    segment: np.ndarray

    @property
    def checksum(self) -> str:
        return f"{zlib.crc32(b''.join(part.tobytes() for part in self)):08x}"


def save_adapter(folder: Path, matrices: Mapping[str, Factors]) -> None:
    import safetensors.numpy

    tensors = {
        f"{name}.{part}": np.ascontiguousarray(array)
        for name, factors in matrices.items()
        for part, array in factors._asdict().items()
    }
    checksums = {name: factors.checksum for name, factors in matrices.items()}
    with replacing(folder / ADAPTER_FILE) as partial:
        partial.write_bytes(safetensors.numpy.save(tensors, checksums))


def adapter_rank(folder: Path) -> int:
    """The largest of any module. It reads the whole file, so damage is found before an engine is given it."""
    return max(factors.b.shape[1] for _, factors in read_adapter(folder / ADAPTER_FILE))


def read_adapter(path: Path) -> Iterator[tuple[str, Factors]]:
    import safetensors  # a host that serves no adapters need not have it

    damaged = LlmcError(f"{path} is missing or damaged. Remove its folder, and start again.")
    try:
        with safetensors.safe_open(path, "np") as file:
            checksums = file.metadata() or {}
            for name in (key.removesuffix(".a") for key in file.keys() if key.endswith(".a")):  # noqa: SIM118
                factors = Factors(*(file.get_tensor(f"{name}.{part}") for part in Factors._fields))
                if factors.checksum != checksums.get(name):
                    raise damaged
                yield name, factors
    except (safetensors.SafetensorError, OSError) as error:
        raise damaged from error
