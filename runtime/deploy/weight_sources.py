"""What a library reads from the weights file: checking that it is there, or making it up."""

import zlib
from typing import Protocol

import numpy as np

from llmc.errors import LlmcError
from llmc.metadata import Metadata, Parameter
from llmc.quantization.quantized import CODE_VALUES, E2M1
from llmc.weight_format import FP4, FP8, MatrixFormat
from llmc.weights import DTYPES

_NUMPY_DTYPES = {dtype.name: dtype for dtype in DTYPES.values()}


class Source(Protocol):
    def __getitem__(self, name: str) -> np.ndarray: ...

    def release(self) -> None: ...


def _stored_parameters(metadata: Metadata) -> list[Parameter]:
    return [part for parameter in metadata.parameters for part in parameter.as_stored()]


def _stored_tensors(metadata: Metadata) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The dtype and shape of everything that the library reads from the weights file."""
    tensors: dict[str, tuple[str, tuple[int, ...]]] = {}
    for parameter in _stored_parameters(metadata):
        stack = (parameter.experts,) if parameter.experts else ()
        if parameter.kind == "matrix":
            rows, columns = parameter.stored_shape
            width = parameter.format.stored_columns(columns)
            for part, (dtype, weights) in parameter.format.parts(metadata.dtype).items():
                tensors[f"{parameter.name}.{part}"] = (dtype, (*stack, rows, width // weights))
        elif parameter.stored_shape:
            tensors[parameter.name] = (parameter.dtype, (*stack, *parameter.stored_shape))
    return tensors


def check_weights(metadata: Metadata, source: Source) -> None:
    for name, (dtype, shape) in _stored_tensors(metadata).items():
        found = source[name]
        if (found.dtype.name, found.shape) != (dtype, shape):
            raise LlmcError(
                f"the weights' {name} is {found.dtype.name} {list(found.shape)}, but the config asks for {dtype} "
                f"{list(shape)}. Run `llmc convert_weight` and `llmc gen_config` on the same checkpoint."
            )


class RandomWeights:
    """Stands in for a weights file. Tensors overlap in a small pool, and keep activations of order one.

    A deep random model gives all tokens nearly the same state, so they would all choose the same experts, and a step
    would read too few. So in a model with experts the layers differ, and the embedding outweighs what they add to it.
    `python -m benchmarks.routing` checks the result. A layer's experts are all alike, which lets them load quickly.
    """

    def __init__(self, metadata: Metadata) -> None:
        self._tensors = _stored_tensors(metadata)
        self._matrices = {one.name: one for one in _stored_parameters(metadata) if one.kind == "matrix"}
        self._pools: dict[tuple[str, str, str, float, bool], np.ndarray] = {}
        self._routed = any(parameter.experts for parameter in metadata.parameters)
        layers = len(metadata.fingerprint.get("architecture.layers", ()))
        self._embedding_gain = 2 * (layers * metadata.hidden_size) ** 0.5 if self._routed else 1.0

    def __getitem__(self, name: str) -> np.ndarray:
        dtype, shape = self._tensors[name]
        owner, _, part = name.rpartition(".")
        if part == "permutation":
            return np.broadcast_to(np.arange(shape[-1], dtype=dtype), shape)
        if name == "norm.weight" and self._routed and "head" not in self._matrices:
            # The embedding is the head too, and would predict each token again with certainty.
            return np.resize(np.array([1, -1], dtype), shape) / self._embedding_gain
        if part == "bias" or owner not in self._matrices:
            return np.full(shape, part != "bias", dtype)
        return np.broadcast_to(self._matrix(self._matrices[owner], part, dtype, *shape[-2:]), shape)

    def _matrix(self, matrix: Parameter, part: str, dtype: str, rows: int, width: int) -> np.ndarray:
        deviation = (self._embedding_gain if matrix.name == "embed" else 1) / matrix.stored_shape[1] ** 0.5
        # If some of the head's rows were longer, their tokens would win often, and greedy sequences would merge.
        level = self._routed and matrix.name in ("embed", "head")
        key = (part, dtype, matrix.format.element, deviation, level)
        step = 37  # elements from one row's start to the next
        starts = 4096 if self._routed else 1
        if len(self._pools.get(key, ())) < (size := rows * step + width + starts - 1):
            self._pools[key] = self._random(part, matrix.format, deviation, level, size).astype(_NUMPY_DTYPES[dtype])
        pool = self._pools[key][zlib.crc32(matrix.name.encode()) % starts :]
        strides = (step * pool.itemsize, pool.itemsize)
        return np.lib.stride_tricks.as_strided(pool, (rows, width), strides, writeable=False)

    @staticmethod
    def _random(part: str, format: MatrixFormat, deviation: float, level: bool, size: int) -> np.ndarray:
        """`deviation` is the one that the weights are to have. With `level`, all scales are of one size."""
        random = np.random.default_rng(size)
        if part == "codes":
            codes = random.integers(0, 256, size, np.uint8)
            return codes & 0xFE if format == FP8 else codes  # which leaves out its NaNs
        if part == "zeros":
            return random.integers(-1, 1, size) + 2 ** (format.bits - 1)
        if format == FP4:  # its scales are powers of two
            return 2 ** np.round(np.log2(deviation / E2M1.std()) + random.uniform(-1, 1, size))
        values = random.standard_normal(size, np.float32)
        if part == "scales":
            spread = 2**format.bits / 12**0.5 if format.is_integer else np.nanstd(CODE_VALUES[format.coding])
            return (np.sign(values) if level else values) * (deviation / spread)
        return values * deviation

    def release(self) -> None:
        """Nothing is mapped."""
