"""The one quantized representation, onto which every scheme and every imported format maps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from llmc.abi import GROUP

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)  # by FP4 code


def group_count(columns: int) -> int:
    return -(-columns // GROUP)


def pad_columns(matrix: np.ndarray, value: int = 0) -> np.ndarray:
    """Widen to a whole number of groups."""
    missing = -matrix.shape[1] % GROUP
    return np.pad(matrix, ((0, 0), (0, missing)), constant_values=value) if missing else matrix


@dataclass(frozen=True)
class Quantized:
    """A matrix whose weights are (code - zero) * scale, or with `fp4`, E2M1[code] * scale."""

    bits: int
    codes: np.ndarray  # uint8 [rows, columns], one code to a byte
    scales: np.ndarray  # [rows, groups]
    zeros: np.ndarray | None = None  # [rows, groups]; 2 ** (bits - 1) if absent
    permutation: np.ndarray | None = None  # [columns]: column j takes input permutation[j]
    fp4: bool = False

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    @classmethod
    def stack(cls, parts: Sequence[Self]) -> Self:
        """Join along rows. The parts must share a permutation."""
        first = parts[0]
        if len(parts) == 1:
            return first
        codes, scales = np.concatenate([p.codes for p in parts]), np.concatenate([p.scales for p in parts])
        zeros = np.concatenate([p.all_zeros() for p in parts]) if any(p.zeros is not None for p in parts) else None
        return cls(first.bits, codes, scales, zeros, first.permutation, first.fp4)

    def __getitem__(self, rows: np.ndarray) -> Self:
        zeros = None if self.zeros is None else self.zeros[rows]
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], zeros=zeros)

    def all_zeros(self) -> np.ndarray:
        return np.full(self.scales.shape, self.middle, np.float32) if self.zeros is None else self.zeros

    def packed_codes(self) -> np.ndarray:
        """As stored: whole groups, and 4-bit codes two to a byte, the low nibble first."""
        codes = pad_columns(self.codes, self.middle)
        return codes if self.bits == 8 else codes[:, 0::2] | (codes[:, 1::2] << 4)

    def dequantized(self) -> np.ndarray:
        """float32 [rows, columns], the columns in the order of the inputs."""
        rows, columns = self.codes.shape
        codes = pad_columns(self.codes).reshape(rows, -1, GROUP)
        groups = E2M1[codes] if self.fp4 else codes - self.all_zeros().astype(np.float32)[..., None]
        groups *= self.scales.astype(np.float32)[..., None]
        weights = groups.reshape(rows, -1)[:, :columns]
        return weights if self.permutation is None else weights[:, np.argsort(self.permutation)]
