"""Makes a rank's parameters from its slices of the stored weights, a block at a time."""

from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from llmc.abi import CODINGS, COLUMN_TILE, STRIP_ROWS
from llmc.errors import LlmcError
from llmc.metadata import ALIGNMENT, PADDING, Metadata, Parameter, Run, round_up, split_length
from llmc.runtime.deploy.weight_sources import Source
from llmc.runtime.worker.library import Arena, Library, Tensor
from llmc.weight_format import MatrixFormat

BLOCK_BYTES = 4 << 20


def stored_indices(runs: Iterable[Run], length: int = 0, gated: bool = False) -> np.ndarray:
    """The stored index for each place, or PADDING; padded to `length`."""
    parts = [np.full(n, PADDING) if start == PADDING else np.arange(start, start + n) for start, n in runs]
    indices = np.concatenate(parts)
    if gated:
        indices = indices.reshape(2, -1, STRIP_ROWS // 2).transpose(1, 0, 2).reshape(-1)
    return np.pad(indices, (0, max(0, length - len(indices))), constant_values=PADDING)


def _vector(parameter: Parameter, source: Source, rank: int) -> np.ndarray:
    """A layer's experts have one each, along a first axis."""
    if parameter.kind == "constant":
        return np.array(parameter.values, parameter.dtype)
    length = parameter.shape[0] // (parameter.experts or 1)
    indices = stored_indices(parameter.rows[rank % len(parameter.rows)], length, parameter.gated)
    if parameter.kind == "vector":
        stored = source[parameter.name][..., indices].astype(np.float64) * parameter.factor
        return np.where(indices == PADDING, 0, stored).astype(parameter.dtype)
    inputs = stored_indices(parameter.inputs)
    places = np.zeros(inputs.max() + 1, np.int32)
    places[inputs[inputs != PADDING]] = np.flatnonzero(inputs != PADDING)
    order = source[parameter.name] if parameter.stored_shape else np.arange(len(places))
    if order.min() < 0 or order.max() >= len(places):
        raise LlmcError(f"the weights' {parameter.name} is damaged. Run `llmc convert_weight` again.")
    return places[order[..., indices]]  # padding columns hold zeros, so any input serves them


def _block(
    stored: np.ndarray, rows: np.ndarray, columns: Iterable[Run], width: int, weights: Fraction, format: MatrixFormat
) -> np.ndarray:
    """`rows` of a stored tensor, with its `columns` side by side. Padding is zero, which as a scale gives weight 0."""
    block, place, real = np.zeros((len(rows), width // weights), stored.dtype), 0, np.flatnonzero(rows != PADDING)
    for start, length in columns:
        if start != PADDING:
            count = format.stored_columns(length) // weights
            first = start // weights
            block[real, place // weights : place // weights + count] = stored[rows[real], first : first + count]
        place += length
    return block


def _load_matrix(library: Library, matrix: Parameter, source: Source, rank: int, to: Tensor, staging: Tensor) -> None:
    count, format = matrix.experts or 1, matrix.format
    parts = format.parts(library.metadata.dtype)
    strips, strip_bytes = matrix.shape[0] // count, matrix.shape[1]
    rows = stored_indices(matrix.rows[rank % len(matrix.rows)], strips * STRIP_ROWS, matrix.gated)
    columns, width = matrix.columns[rank % len(matrix.columns)], round_up(split_length(matrix.columns), COLUMN_TILE)
    tensors = [source[f"{matrix.name}.{part}"] for part in parts]
    stacks = tensors if matrix.experts else [tensor[None] for tensor in tensors]
    per_block = max(1, min(BLOCK_BYTES, staging.shape[0] - 3 * ALIGNMENT) // strip_bytes)

    def place(expert: int, first: int, length: int) -> Tensor:
        return library.part(to, (expert * strips + first) * strip_bytes, (length, strip_bytes), "uint8")

    for expert in range(count):
        if expert and not any(stack.strides[0] for stack in stacks):  # they are all alike, as random ones are
            library.copy(to, place(expert, 0, strips), strips * strip_bytes)
            continue
        for first in range(0, strips, per_block):
            length, arena, staged = min(per_block, strips - first), Arena(library, staging), [None, None, None]
            block_rows = rows[first * STRIP_ROWS : (first + length) * STRIP_ROWS]
            for index, (stack, (_, weights)) in enumerate(zip(stacks, parts.values(), strict=True)):
                block = _block(stack[expert], block_rows, columns, width, weights, format)
                staged[index] = arena.take((block.nbytes,))
                library.write(block, staged[index])
            library.pack(
                *staged, width, format.bits, CODINGS.index(format.coding), format.group, place(expert, first, length)
            )
    if matrix.experts:
        library.finish()  # kernels may read weights without waiting for the copies before them


def _make_int8_copy(library: Library, matrix: Parameter, packed: Tensor, copy: Tensor, staging: Tensor) -> None:
    format, width = matrix.format, round_up(split_length(matrix.columns), COLUMN_TILE)
    coding = CODINGS.index(format.coding)
    library.make_int8_copy(packed, width, format.bits, format.zeros, coding, format.group, staging, copy)


def load_parameters(library: Library, metadata: Metadata, source: Source, rank: int, staging: Tensor) -> list[Tensor]:
    arena, tensors = Arena(library, library.allocate(metadata.weight_bytes, False)), []
    for index, parameter in enumerate(metadata.parameters):
        tensors.append(arena.take(parameter.shape, parameter.dtype))
        if parameter.kind == "matrix":
            offset = 0
            for matrix in parameter.as_stored():
                to = library.part(tensors[-1], offset, matrix.shape, matrix.dtype)
                _load_matrix(library, matrix, source, rank, to, staging)
                offset += matrix.nbytes
            source.release()
        elif parameter.kind == "int8_copy":
            _make_int8_copy(library, metadata.parameters[index - 1], tensors[-2], tensors[-1], staging)
        else:
            library.write(_vector(parameter, source, rank), tensors[-1])
    return tensors
