"""Converts a checkpoint's weights to the stored format, one module at a time."""

import contextlib
import logging
import math
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llmc.compiler.checkpoint.checkpoint import Checkpoint
from llmc.compiler.checkpoint.encoder_modules import EncoderModules
from llmc.compiler.checkpoint.modules import Modules
from llmc.compiler.checkpoint.source import Source
from llmc.compiler.convert.writer import writing_weights
from llmc.compiler.weight_layout import layout, parameter_count, stored_bytes
from llmc.config import CONFIG_FILE, ModelConfig
from llmc.errors import LlmcError
from llmc.files import nearest_existing
from llmc.hub import ADAPTER_CONFIG
from llmc.progress import progress
from llmc.quantization import symmetric
from llmc.quantization.quantized import Quantized
from llmc.quantization.schemes import CALIBRATED
from llmc.weight_format import FP4, MatrixFormat, WeightFormat
from llmc.weight_specs import WeightSpec
from llmc.weights import WEIGHTS_FILE

log = logging.getLogger(__name__)

Fit = Callable[[WeightSpec], Quantized]  # gives a layer's matrix, or one expert's, as it was fitted


class Calibration(NamedTuple):
    format: WeightFormat
    fit: Fit


class Converted(NamedTuple):
    format: WeightFormat
    size: int  # bytes
    parameters: int

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.size / self.parameters


def convert_weight(
    model: str,
    output: Path,
    quantization: str | None,
    embedding_bits: int | None = None,
    *,
    model_type: str | None = None,
    weights: str | None = None,
    adapter: str | None = None,
    bits_per_weight: float | None = None,
    calibration: Calibration | None = None,
) -> Converted:
    """`quantization` may be None for an already quantized checkpoint. A calibrated scheme needs `calibration`.

    `weights` is the folder of the tensors, or a file in it, when they are not beside the config. `adapter` is a LoRA
    adapter to merge, where `model` is not one itself.
    """
    elsewhere = Source(weights) if weights else None
    if elsewhere and (elsewhere.is_gguf or elsewhere.config_file.exists()):  # it alone says how they are packed
        if not adapter and Source(model).find(ADAPTER_CONFIG):
            adapter = model
        model = elsewhere.name if elsewhere.is_gguf else str(elsewhere.config_file)
    checkpoint = Checkpoint(model, model_type=model_type, adapter=adapter)
    checkpoint.check_output(output)
    format = checkpoint.format(quantization, embedding_bits, bits_per_weight=bits_per_weight)
    if format.name in CALIBRATED and calibration is None:
        raise LlmcError(f"{format.name} runs the model to calibrate it. Use the command `llmc convert_weight`.")
    modules = checkpoint.modules(elsewhere)
    format, fit = calibration or (checkpoint.format(quantization, embedding_bits, modules, bits_per_weight), None)
    if modules.left_out:
        parts = " and ".join(modules.left_out)
        log.warning(f"Note: only the text model is converted. llmc does not run this checkpoint's {parts}.")
    converted = _store(modules, format, output, fit)
    with contextlib.suppress(LlmcError):
        config, tied = ModelConfig.load(output), modules.architecture.tied_embeddings
        if (config.quantization, config.architecture.tied_embeddings) != (format, tied):
            log.warning(f"Note: {output / CONFIG_FILE} is for other weights. Run `llmc gen_config` again.")
    return converted


def _store(modules: Modules, format: WeightFormat, output: Path, fit: Fit | None) -> Converted:
    encoder = modules.encoder
    specs = [*modules.all, *(encoder.all if encoder else ())]
    extras = modules.extras | _folded_orders(modules, format)
    tensors = layout(specs, format) | {name: (array.dtype, array.shape) for name, array in extras.items()}
    converted = Converted(format, stored_bytes(tensors), parameter_count(specs))
    _check_room(output, converted.size)
    with (
        writing_weights(output, tensors, format) as write,
        progress(f"Converting to {format.name}", converted.parameters) as advance,
    ):

        def store(module: WeightSpec, arrays: dict[str, np.ndarray], origin: str) -> None:
            for last, array in arrays.items():
                name = f"{module.name}.{last}"
                write(name, narrow(array, tensors[name][0], origin))
            advance(math.prod(module.shape))

        for name, array in extras.items():
            write(name, narrow(array, array.dtype, name))
        for module in modules.all:
            for one in module.each():
                for piece in format.pieces(one):
                    store(piece, stored_tensors(modules, one, piece, format, fit), modules.origin(one))
        if encoder:
            for module in encoder.all:
                store(module, _convert_encoder(encoder, module, format), encoder.origin(module))
    return converted


def _check_room(output: Path, size: int) -> None:
    existing = nearest_existing(output)
    if (free := shutil.disk_usage(existing).free) < size:
        raise LlmcError(
            f"{output / WEIGHTS_FILE} needs {size / 1e9:.2f} GB, and that disk has {free / 1e9:.2f} GB free. "
            "Make room, or choose another folder."
        )


def stored_tensors(
    modules: Modules, whole: WeightSpec, module: WeightSpec, format: WeightFormat, fit: Fit | None = None
) -> dict[str, np.ndarray]:
    """The stored tensors of `module`, by the last part of their names. It is `whole`, or its first or last rows."""
    own = slice(module.shape[0]) if module.kind == whole.kind else slice(-module.shape[0], None)
    arrays = {"bias": modules.bias(whole)[own]} if module.bias else {}
    if not module.is_matrix:
        return arrays | {"weight": modules.norm(module)}
    wanted = format.of(module)
    fitted = module.layer is not None and wanted.is_integer  # MXFP4 experts keep their codes
    matrix = fit(module) if fit and fitted else modules.matrix(whole, None if module == whole else own)
    # Producing the MLP's values in the order that `down` wants spares it a permutation, on any shard count.
    if module.kind.endswith("up") and (order := _folded_order(modules, module, format)) is not None:
        rows = gated_rows(order, module)
        matrix, arrays = matrix[rows], {last: array[rows] for last, array in arrays.items()}
    elif module.kind.endswith("down") and isinstance(matrix, Quantized) and wanted.bits:
        matrix = replace(matrix, permutation=None)
    if isinstance(matrix, Quantized):
        fits = wanted.bits and MatrixFormat.holding([wanted, matrix.format]) == wanted
        matrix = matrix.widened(wanted) if fits else matrix.dequantized()
    if not isinstance(matrix, Quantized):
        if not wanted.bits:
            return arrays | {"weight": matrix}
        matrix = _quantize(matrix, module, format, modules.origin(whole))
    if wanted == FP4:
        _check_fp4(matrix.scales, np.dtype(format.dtype), modules.origin(whole))
    arrays |= {"codes": matrix.packed_codes(), "scales": matrix.scales}
    if wanted.zeros:
        arrays["zeros"] = matrix.all_zeros()
    if wanted.permuted:
        arrays["permutation"] = np.arange(module.shape[1]) if matrix.permutation is None else matrix.permutation
    return arrays


def gated_rows(order: np.ndarray, up: WeightSpec) -> np.ndarray:
    """The rows of `up`, with its gate's and its values' each put in `order`."""
    return (order + np.arange(0, up.shape[0], len(order))[:, None]).ravel()


def _folded_order(modules: Modules, up: WeightSpec, format: WeightFormat) -> np.ndarray | None:
    down = modules.named[up.name.removesuffix("up") + "down"]._replace(expert=up.expert)
    return modules.permutation(down) if format.of(down).bits else None


def _folded_orders(modules: Modules, format: WeightFormat) -> dict[str, np.ndarray]:
    """Those of the dense MLPs, which LoRA adapters will have to follow."""
    orders = {}
    for up in (module for module in modules.all if module.kind.endswith("up") and module.dense):
        if (order := _folded_order(modules, up, format)) is not None or format.default.permuted:
            order = np.arange(up.rows[0].length) if order is None else order
            orders[up.name.removesuffix("up") + "down.order"] = order.astype(np.int32)
    return orders


def _convert_encoder(encoder: EncoderModules, module: WeightSpec, format: WeightFormat) -> dict[str, np.ndarray]:
    arrays = encoder.read(module)
    if not format.of(module).bits:
        return arrays
    matrix = _quantize(arrays.pop("weight"), module, format, encoder.origin(module))
    return arrays | {"codes": matrix.packed_codes(), "scales": matrix.scales}


def _quantize(array: np.ndarray, module: WeightSpec, format: WeightFormat, origin: str) -> Quantized:
    _check_finite(array, origin)
    matrix = symmetric.quantize(array, format.of(module).bits, np.dtype(format.dtype))
    if not np.isfinite(matrix.scales).all():
        raise _overflow(origin, matrix.scales.dtype)
    return matrix


def _check_fp4(scales: np.ndarray, dtype: np.dtype, origin: str) -> None:
    """Every weight must be exact in `dtype`, in which the kernels multiply a code by its scale."""
    _check_finite(scales, origin)
    ends = np.array([0.5 * float(scales.min()), 6 * float(scales.max())])
    with np.errstate(over="ignore"):
        if (ends.astype(dtype).astype(np.float64) != ends).any():
            raise LlmcError(
                f"{origin} has MXFP4 scales from {scales.min():.3g} to {scales.max():.3g}, and {dtype} cannot hold "
                "such weights exactly. Use q4bf16_1 or q4f32_1, or leave --quantization out."
            )


def _check_finite(array: np.ndarray, origin: str) -> None:
    if not all(np.isfinite(array[start : start + 4096]).all() for start in range(0, len(array), 4096)):
        raise LlmcError(f"{origin} holds NaN or infinity, so the checkpoint is damaged. Download or save it again.")


def _overflow(origin: str, dtype: np.dtype) -> LlmcError:
    return LlmcError(f"{origin} has values too large for {dtype}. Use q4bf16_1 or q0bf16, or q4f32_1 or q0f32.")


def narrow(array: np.ndarray, dtype: np.dtype, origin: str) -> np.ndarray:
    if dtype.kind in "iu":
        return array.astype(dtype, copy=False)
    _check_finite(array, origin)
    if array.dtype == dtype:
        return array
    narrowed = np.empty(array.shape, dtype)
    for start in range(0, len(array), 4096):
        rows = slice(start, start + 4096)
        with np.errstate(over="ignore"):
            narrowed[rows] = array[rows].astype(np.float32)
        if not np.isfinite(narrowed[rows]).all():
            raise _overflow(origin, dtype)
    return narrowed
