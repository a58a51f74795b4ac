"""What a library reads from the weights file: checking that it is there, or making it up."""

from typing import Protocol

import numpy as np

from llmc.errors import LlmcError
from llmc.metadata import Metadata, Parameter
from llmc.weights import DTYPES

_NUMPY_DTYPES = {dtype.name: dtype for dtype in DTYPES.values()}


class Source(Protocol):
    def __getitem__(self, name: str) -> np.ndarray: ...

    def release(self) -> None: ...


def _stored_tensors(metadata: Metadata) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The dtype and shape of everything that the library reads from the weights file."""
    tensors: dict[str, tuple[str, tuple[int, ...]]] = {}
    for parameter in metadata.parameters:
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
    """Stands in for a weights file. Tensors overlap in a small pool, and keep activations of order one."""

    def __init__(self, metadata: Metadata) -> None:
        self._tensors = _stored_tensors(metadata)
        self._matrices = {parameter.name: parameter for parameter in metadata.parameters if parameter.kind == "matrix"}
        self._pools: dict[tuple[str, str, str, int], np.ndarray] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        dtype, shape = self._tensors[name]
        owner, _, part = name.rpartition(".")
        if part == "permutation":
            return np.broadcast_to(np.arange(shape[-1], dtype=dtype), shape)
        if part == "bias" or owner not in self._matrices:
            return np.full(shape, part != "bias", dtype)
        return np.broadcast_to(self._matrix(self._matrices[owner], part, dtype, shape[-2:]), shape)

    def _matrix(self, matrix: Parameter, part: str, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
        key = (part, dtype, matrix.format.element, matrix.stored_shape[1])
        step = 37  # elements from one row's start to the next
        if len(self._pools.get(key, ())) < (size := shape[0] * step + shape[1]):
            self._pools[key] = self._random(part, matrix, size).astype(_NUMPY_DTYPES[dtype])
        pool = self._pools[key]
        return np.lib.stride_tricks.as_strided(pool, shape, (step * pool.itemsize, pool.itemsize), writeable=False)

    @staticmethod
    def _random(part: str, matrix: Parameter, size: int) -> np.ndarray:
        random = np.random.default_rng(size)
        if part == "codes":
            return random.integers(0, 256, size, np.uint8)
        if part == "zeros":
            return random.integers(7, 9, size)
        code_spread = 2**matrix.format.bits / 12**0.5 if part == "scales" else 1
        return random.standard_normal(size, np.float32) / (code_spread * matrix.stored_shape[1] ** 0.5)

    def release(self) -> None:
        """Nothing is mapped."""
