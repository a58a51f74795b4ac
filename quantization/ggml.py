"""The block types of GGUF files, taken apart into codes and scales. No value changes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from llmc.quantization.mxfp4 import power_scales
from llmc.quantization.quantized import Quantized
from llmc.weight_format import FP4, NL4, MatrixFormat

_LARGEST_ZERO = 2.0**14  # float16 must hold it


class Blocks(NamedTuple):
    """Each array has a row for each block. A weight is scale * code - minimum, if there are minimums."""

    codes: np.ndarray
    scales: np.ndarray
    minimums: np.ndarray | None = None


def _half(blocks: np.ndarray, at: int) -> np.ndarray:
    return np.ascontiguousarray(blocks[:, at : at + 2]).view("<f2").astype(np.float32)


def _fields(octets: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each `run` bytes hold the lowest `bits` bits of each of them first, then the next bits of each, and so on."""
    runs = octets.reshape(len(octets), -1, 1, run)
    fields = runs >> np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.bitwise_and(fields, np.uint8(2**bits - 1), out=fields).reshape(len(octets), -1)


def _simple(bits: int, minimum: bool) -> Callable[[np.ndarray], Blocks]:
    """Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL: a scale, perhaps a number to add, perhaps fifth bits, and 16 bytes."""

    def read(blocks: np.ndarray) -> Blocks:
        codes = _fields(blocks[:, -16:], 4, 16)
        if bits == 5:
            codes |= np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little") << 4
        return Blocks(codes, _half(blocks, 0), -_half(blocks, 2) if minimum else None)

    return read


def _q8_0(blocks: np.ndarray) -> Blocks:
    return Blocks(blocks[:, 2:] ^ np.uint8(128), _half(blocks, 0))


def _q2_k(blocks: np.ndarray) -> Blocks:
    both = blocks[:, :16]
    return Blocks(_fields(blocks[:, 16:80], 2, 32), _half(blocks, 80) * (both & 15), _half(blocks, 82) * (both >> 4))


def _q3_k(blocks: np.ndarray) -> Blocks:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    steps = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return Blocks(codes, _half(blocks, 108) * (steps.view(np.int8) - 32))


def _q4_k(blocks: np.ndarray) -> Blocks:
    """Q5_K too. Of the 6-bit steps, the first four are whole, and the others lie in the bits that those leave."""
    codes = _fields(blocks[:, -128:], 4, 32)
    if blocks.shape[1] > 144:
        codes |= _fields(blocks[:, 16:48], 1, 32) << 4
    first, rest = blocks[:, 4:12], _fields(blocks[:, 12:16], 4, 4)
    steps = np.concatenate([part.reshape(-1, 2, 4) for part in (first & 63, rest | first >> 6 << 4)], axis=2)
    return Blocks(codes, _half(blocks, 0) * steps[:, 0], _half(blocks, 2) * steps[:, 1])


def _q6_k(blocks: np.ndarray) -> Blocks:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return Blocks(codes, _half(blocks, 208) * blocks[:, 192:208].view(np.int8))


def _iq4_xs(blocks: np.ndarray) -> Blocks:
    steps = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    return Blocks(_fields(blocks[:, 8:], 4, 16), _half(blocks, 0) * (steps.view(np.int8) - 32))


def _mxfp4(blocks: np.ndarray) -> Blocks:
    return Blocks(_fields(blocks[:, 1:], 4, 16), power_scales(blocks[:, :1], blocks[:, None, 1:]))


class BlockType(NamedTuple):
    format: MatrixFormat
    block_bytes: int
    read: Callable[[np.ndarray], Blocks]


_integers = MatrixFormat.of_bits
BLOCK_TYPES = {
    "Q4_0": BlockType(_integers(4), 18, _simple(4, False)),
    "Q4_1": BlockType(_integers(4, zeros=True), 20, _simple(4, True)),
    "Q5_0": BlockType(_integers(5), 22, _simple(5, False)),
    "Q5_1": BlockType(_integers(5, zeros=True), 24, _simple(5, True)),
    "Q8_0": BlockType(_integers(8), 34, _q8_0),
    "Q2_K": BlockType(_integers(2, zeros=True, group=16), 84, _q2_k),
    "Q3_K": BlockType(_integers(3, group=16), 110, _q3_k),
    "Q4_K": BlockType(_integers(4, zeros=True), 144, _q4_k),
    "Q5_K": BlockType(_integers(5, zeros=True), 176, _q4_k),
    "Q6_K": BlockType(_integers(6, group=16), 210, _q6_k),
    "IQ4_NL": BlockType(NL4, 18, _simple(4, False)),
    "IQ4_XS": BlockType(NL4, 136, _iq4_xs),
    "MXFP4": BlockType(FP4, 17, _mxfp4),
}


def read_blocks(name: str, octets: np.ndarray) -> Quantized:
    """`octets` has a row of bytes for each row of the matrix."""
    kind, zeros = BLOCK_TYPES[name], None
    with np.errstate(invalid="ignore"):  # a damaged scale is reported when it is stored
        codes, scales, minimums = kind.read(octets.reshape(-1, kind.block_bytes))
        if minimums is not None:
            # Where a scale is 0, or as nothing beside its minimum, every weight of the group is -minimum.
            level = np.abs(scales) * _LARGEST_ZERO <= np.abs(minimums)
            codes.reshape(*scales.shape, -1)[level] = 0
            scales = np.where(level, minimums, scales)
            zeros = (minimums / np.where(scales == 0, 1, scales)).reshape(len(octets), -1)
    codes, scales = codes.reshape(len(octets), -1), scales.reshape(len(octets), -1)
    return Quantized(kind.format.bits, codes, scales, zeros, None, kind.format.coding, kind.format.group)
