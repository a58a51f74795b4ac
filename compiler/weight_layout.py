"""The tensors that a weights file holds."""

import math
from collections.abc import Iterable

import numpy as np

from llmc.weight_format import WeightFormat
from llmc.weight_specs import WeightSpec
from llmc.weights import DTYPES

Layout = dict[str, tuple[np.dtype, tuple[int, ...]]]


def layout(specs: Iterable[WeightSpec], format: WeightFormat) -> Layout:
    tensors: Layout = {}
    for spec in (piece for whole in specs for piece in format.pieces(whole)):
        stack = (spec.experts,) if spec.experts else ()
        if spec.is_matrix:
            (rows, columns), matrix = spec.shape, format.of(spec)
            for last, (dtype, weights) in matrix.parts(format.dtype).items():
                shape = (*stack, rows, matrix.stored_columns(columns) // weights)
                tensors[f"{spec.name}.{last}"] = np.dtype(dtype), shape
            if matrix.permuted:
                tensors[f"{spec.name}.permutation"] = DTYPES["I32"], (*stack, columns)
        else:
            tensors[f"{spec.name}.weight"] = DTYPES["F32"], spec.shape
        if spec.bias:
            tensors[f"{spec.name}.bias"] = DTYPES["F32"], (*stack, spec.shape[0])
    return tensors


def parameter_count(specs: Iterable[WeightSpec]) -> int:
    return sum(spec.size + spec.bias * spec.shape[0] * (spec.experts or 1) for spec in specs)


def stored_bytes(tensors: Layout) -> int:
    return sum(dtype.itemsize * math.prod(shape) for dtype, shape in tensors.values())
