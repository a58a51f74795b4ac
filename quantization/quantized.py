"""The one quantized representation, onto which every scheme and every imported format maps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import ml_dtypes
import numpy as np

from llmc.abi import GROUP
from llmc.weight_format import MatrixFormat

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
# An FP8 code stands for its E4M3 float divided by this. So scales are large enough to be normal numbers in float16.
FP8_DIVISOR = 256
# What each code stands for, by coding.
CODE_VALUES = {
    "fp4": E2M1,
    "nl4": np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32),
    "fp8": np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32) / FP8_DIVISOR,
}


def group_count(columns: int, group: int = GROUP) -> int:
    """In a row that is padded as it is stored."""
    return -(-columns // GROUP) * GROUP // group


def pad_columns(matrix: np.ndarray, value: int = 0) -> np.ndarray:
    """Widen to a multiple of GROUP."""
    missing = -matrix.shape[1] % GROUP
    return np.pad(matrix, ((0, 0), (0, missing)), constant_values=value) if missing else matrix


def pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Each row as a stream of bits, the lowest first. Its length must be a multiple of 8."""
    if bits == 8:
        return codes
    if bits == 4:
        return codes[:, 0::2] | (codes[:, 1::2] << 4)
    words = np.ascontiguousarray(codes)
    for size in (1, 2, 4):  # neighbours of so many bytes close up
        words = words.view(f"<u{2 * size}")
        words = words & (256**size - 1) | words >> 8 * size << bits * size
    return words.view(np.uint8).reshape(len(codes), -1, 8)[..., :bits].reshape(len(codes), -1)


def unpack_codes(packed: np.ndarray, bits: int) -> np.ndarray:
    """Undoes pack_codes."""
    words = np.zeros((len(packed), packed.shape[1] // bits, 8), np.uint8)
    words[..., :bits] = packed.reshape(len(packed), -1, bits)
    for size in (4, 2, 1):  # the halves of each word move apart, into so many bytes each
        words = words.view(f"<u{2 * size}")
        words = words & (2 ** (bits * size) - 1) | words >> bits * size << 8 * size
    return words.view(np.uint8).reshape(len(packed), -1)


@dataclass(frozen=True)
class Quantized:
    """A matrix whose weights are (code - zero) * scale, or with another coding, CODE_VALUES[coding][code] * scale."""

    bits: int
    codes: np.ndarray  # uint8 [rows, columns], one code to a byte
    scales: np.ndarray  # [rows, groups]
    zeros: np.ndarray | None = None  # [rows, groups]; 2 ** (bits - 1) if absent
    permutation: np.ndarray | None = None  # [columns]: column j takes input permutation[j]
    coding: str = "integer"
    group: int = GROUP

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def format(self) -> MatrixFormat:
        """The least that holds it."""
        if self.coding != "integer":
            return MatrixFormat.model_validate({"element": self.coding, "group": self.group})
        zeros = self.zeros is not None and bool((self.zeros != self.middle).any())
        return MatrixFormat.of_bits(self.bits, zeros, self.permutation is not None, self.group)

    @staticmethod
    def can_stack(parts: Sequence["Quantized"]) -> bool:
        """Whether they share a permutation, and some quantized format holds them all."""
        alike = all(np.array_equal(part.permutation, parts[0].permutation) for part in parts)  # type: ignore[arg-type]
        return alike and MatrixFormat.holding(part.format for part in parts).bits > 0

    @classmethod
    def stack(cls, parts: Sequence[Self]) -> Self:
        """Join along rows."""
        if len(parts) == 1:
            return parts[0]
        format = MatrixFormat.holding(part.format for part in parts)
        parts = [part.widened(format) for part in parts]
        codes, scales = np.concatenate([p.codes for p in parts]), np.concatenate([p.scales for p in parts])
        zeros = np.concatenate([p.all_zeros() for p in parts]) if format.zeros else None
        return replace(parts[0], codes=codes, scales=scales, zeros=zeros)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        zeros = None if self.zeros is None else self.zeros[rows]
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], zeros=zeros)

    def with_columns(self, order: np.ndarray) -> Self:
        """`order` must keep the columns of each group together."""
        groups = order[:: self.group] // self.group
        zeros = None if self.zeros is None else self.zeros[:, groups]
        return replace(self, codes=self.codes[:, order], scales=self.scales[:, groups], zeros=zeros)

    def widened(self, format: MatrixFormat) -> Self:
        """The same weights with the codes and groups of `format`, which must hold them."""
        codes, scales, zeros, middle = self.codes, self.scales, self.zeros, 1 << (format.bits - 1)
        if self.coding != format.coding:  # its values, doubled if some are halves, are integers
            factor = 2 if self.coding == "fp4" else 1
            codes, scales = (CODE_VALUES[self.coding] * factor + middle).astype(np.uint8)[codes], scales / factor
        elif zeros is None and self.bits != format.bits:
            codes = codes + np.uint8(middle - self.middle)
        elif zeros is not None and not format.zeros:  # they are all the middle code
            codes, zeros = codes + np.uint8(middle - self.middle), None
        if (copies := self.group // format.group) > 1:
            scales, zeros = scales.repeat(copies, 1), None if zeros is None else zeros.repeat(copies, 1)
        return type(self)(format.bits, codes, scales, zeros, self.permutation, format.coding, format.group)

    def all_zeros(self) -> np.ndarray:
        return np.full(self.scales.shape, self.middle, np.float32) if self.zeros is None else self.zeros

    def packed_codes(self) -> np.ndarray:
        """As llmc/weights.py says that they are stored."""
        return pack_codes(pad_columns(self.codes, self.middle), self.bits)

    def dequantized(self) -> np.ndarray:
        """float32 [rows, columns], the columns in the order of the inputs."""
        rows, columns = self.codes.shape
        codes = pad_columns(self.codes).reshape(rows, -1, self.group)
        if self.coding == "integer":
            groups = codes - self.all_zeros().astype(np.float32)[..., None]
        else:
            groups = CODE_VALUES[self.coding][codes]
        groups *= self.scales.astype(np.float32)[..., None]
        weights = groups.reshape(rows, -1)[:, :columns]
        return weights if self.permutation is None else weights[:, np.argsort(self.permutation)]
