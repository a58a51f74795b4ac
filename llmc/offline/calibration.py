"""Calibrates a model a stage at a time: text goes through a stage's layers, and their matrices are fitted to it."""

import contextlib
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import llmc
from llmc.checkpoint_files import digest, stamps
from llmc.compiler.checkpoint.checkpoint import Checkpoint
from llmc.compiler.checkpoint.modules import Modules
from llmc.compiler.convert.weights import Calibration
from llmc.compiler.gen_config.config import gen_config
from llmc.config import ModelConfig
from llmc.errors import LlmcError
from llmc.metadata import fingerprint
from llmc.offline import stages
from llmc.offline.calibration_journal import Journal, journal_in
from llmc.offline.calibration_text import sample_windows
from llmc.offline.moments import Moments
from llmc.offline.windows import cut_windows, folder_tokenizer
from llmc.progress import progress
from llmc.quantization import allocation, calibrated
from llmc.quantization.quantized import Quantized
from llmc.quantization.schemes import AUTO_CALIBRATED
from llmc.runtime.deploy.deployment import prepare
from llmc.runtime.executor.executor import Executor
from llmc.runtime.system.resources import available_host_memory
from llmc.targets import Target, choose_target, parse_device
from llmc.weight_format import MatrixFormat, WeightFormat
from llmc.weight_specs import WeightSpec

log = logging.getLogger(__name__)

WINDOW = 512


class Request(NamedTuple):
    model: str
    model_type: str | None
    scheme: str
    embedding_bits: int | None
    bits_per_weight: float | None
    text: str | None  # None: the model writes its own
    tokens: int


@contextlib.contextmanager
def calibrating(request: Request, output: Path, device: str = "auto") -> Iterator[Calibration]:
    """The fitted matrices lie in `output` until the block has succeeded. The same request goes on from those there."""
    checkpoint = Checkpoint(request.model, model_type=request.model_type)
    checkpoint.format(request.scheme, request.embedding_bits, None, request.bits_per_weight)  # before any download
    checkpoint.check_output(output)
    if checkpoint.pooled:
        raise LlmcError(f"{request.scheme} is for models that generate. Leave --quantization out, or give q8f16_1.")
    choose_target(device)
    modules = checkpoint.modules()
    format = checkpoint.format(request.scheme, request.embedding_bits, modules, request.bits_per_weight)
    checkpoint.tokenizer()  # which fetches its files, so that they are in the key
    source = checkpoint.source
    paths = [source.config_file] if source.is_gguf else [source.folder]
    paths += [checkpoint.adapter.source.folder] if checkpoint.adapter else []
    with journal_in(output, digest(llmc.__version__, request, list(map(stamps, paths)))) as journal:
        whole = gen_config(request.model, journal.folder / "whole", "q0f16", model_type=request.model_type)
        whole = whole.model_copy(update={"architecture": modules.architecture})
        if not journal.progress.windows:
            journal.record(windows=_windows(request, whole, journal.folder, device))
        elif done := journal.progress.layers:
            log.warning(f"Resuming the calibration after layer {done} of {modules.architecture.num_layers}.")
        calibrator = Calibrator(modules, whole, format, request.bits_per_weight, journal, device)
        with progress("Calibrating", modules.architecture.num_layers) as advance:
            for layers in stages.stages(modules.architecture):
                if layers.start >= journal.progress.layers:
                    calibrator.run(layers)
                advance(len(layers))
        shutil.rmtree(journal.folder / "stage", ignore_errors=True)
        yield Calibration(calibrator.format, journal.fitted)


def _windows(request: Request, whole: ModelConfig, folder: Path, device: str) -> list[list[int]]:
    tokenizer, size = folder_tokenizer(folder / "whole", request.model), min(WINDOW, whole.context_window_size)
    size = min(size, request.tokens)
    count = request.tokens // size
    if request.text is None:
        try:
            return sample_windows(request.model, request.model_type, folder / "writer", device, size, count)
        finally:
            shutil.rmtree(folder / "writer", ignore_errors=True)
    if not (windows := cut_windows(tokenizer, request.text, size, count)):
        raise LlmcError(f"the calibration text has fewer than {size} tokens. Give more text, or leave the flag out.")
    return windows


def stage_library(config: ModelConfig, target: Target, folder: Path) -> Path:
    """Stages that are alike share one."""
    if not (path := folder / f"{digest(fingerprint(config), target.model_dump())}.so").exists():
        from llmc.compiler.compile import compile_library

        compile_library(config, target, path, capture="layers.*")
    return path


class Calibrator:
    """`format` starts as the one that the scheme gives without data. With auto_cal, each stage settles its widths."""

    def __init__(
        self,
        modules: Modules,
        whole: ModelConfig,
        format: WeightFormat,
        bits_per_weight: float | None,
        journal: Journal,
        device: str,
    ) -> None:
        self._modules, self._whole, self._format, self._budget = modules, whole, format, bits_per_weight
        self._journal, self._windows = journal, np.array(journal.progress.windows)
        self._staged = stages.is_divisible(modules.architecture)
        # A whole model is run in float16, and only the CPU gives float32 activations then.
        self._target, gpu = choose_target(device if self._staged else "cpu"), [*parse_device(device)[1], 0][0]
        self._device = f"cuda:{gpu}" if self._target.device == "cuda" else "cpu"
        self._fitting_device = self._device if torch.cuda.is_available() else "cpu"

    @property
    def format(self) -> WeightFormat:
        """Once every stage has run."""
        if self._format.name != AUTO_CALIBRATED:
            return self._format
        return allocation.mixed_format(AUTO_CALIBRATED, self._modules.all, self._journal.progress.widths)

    def run(self, layers: range) -> None:
        """Fits the next stage's matrices, and records them with the stream that leaves it."""
        with contextlib.closing(self._start(layers)) as executor:
            ids = np.arange(self._windows.size).reshape(self._windows.shape) if self._staged else self._windows
            moments = Moments(executor, [window.tolist() for window in ids], self._room(), self._fitting_device)
            placed = {own: own._replace(layer=layers[own.layer or 0]) for own in moments.matrices}
            strengths = {spec.name: moments.strength(own) for own, spec in placed.items()}
            strengths |= self._journal.progress.strengths
            widths = self._settled(list(placed.values()), strengths)
            for own, spec in placed.items():
                if not self._format.of(spec).is_integer:  # MXFP4 experts keep their codes
                    continue
                format = MatrixFormat.of_bits(widths[spec.name], self._format.of(spec).zeros)
                for local, one in zip(own.each(), spec.each(), strict=True):
                    self._journal.keep(one, _fit(moments, local, format))
        self._journal.record(moments.stream, layers=layers.stop, widths=widths, strengths=strengths)

    def _start(self, layers: range) -> Executor:
        config, stream, size = self._whole, None, self._windows.shape[1]
        if self._staged:
            config = stages.stage_config(config, layers, *self._windows.shape)
            stream = self._journal.stream() if layers.start else stages.embedded(self._modules, self._windows)
        else:  # every layer's inputs are held for each token of a step
            config = config.model_copy(update={"prefill_chunk_size": WINDOW // 2, "vision": None})
        stages.write_stage(self._modules, config, layers, stream, folder := self._journal.folder / "stage")
        library = stage_library(config, self._target, self._journal.folder)
        limits = {"max_num_sequence": 1, "max_total_seq_length": size + 16}
        return Executor(prepare(folder, model_lib=library, device=self._device, overrides=limits))

    def _room(self) -> int:
        """For moments. Fitting needs several times one matrix's besides."""
        if self._fitting_device == "cpu":
            return available_host_memory() // 3
        return torch.cuda.mem_get_info(self._fitting_device)[0] // 3

    def _settled(self, matrices: list[WeightSpec], strengths: dict[str, float]) -> dict[str, int]:
        """The widths of the tables, of earlier stages and of these matrices."""
        specs = self._modules.all
        tables = [spec for spec in specs if spec.is_matrix and spec.quantizable and spec.layer is None]
        settled = {spec.name: self._format.of(spec).bits for spec in tables} | self._journal.progress.widths
        if self._format.name != AUTO_CALIBRATED:
            return settled | {spec.name: self._format.of(spec).bits for spec in matrices}
        widths = allocation.allocate(specs, allocation.expected_costs(specs, strengths), self._budget, settled)
        return settled | {spec.name: widths[spec.name] for spec in matrices}


def _fit(moments: Moments, module: WeightSpec, format: MatrixFormat) -> Quantized:
    matrix, inputs = moments.weights(module), moments.of(module)
    blocks = zip(np.split(matrix, module.heads), inputs, strict=True) if module.heads else [(matrix, inputs)]
    return Quantized.stack([calibrated.quantize(block, of_block, format) for block, of_block in blocks])
