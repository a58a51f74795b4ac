"""GPTQ checkpoints, as AutoGPTQ and GPTQModel pack them: inputs along the words of `qweight`."""

from dataclasses import dataclass

import numpy as np

from llmc.errors import LlmcError
from llmc.quantization.importer import Parts, regroup, unpack
from llmc.quantization.quantized import Quantized
from llmc.weight_format import WeightFormat


def group_order(group_of_input: np.ndarray, group_size: int) -> np.ndarray | None:
    """The inputs sorted by their groups, or None if they already are."""
    order = np.argsort(group_of_input, kind="stable")
    if not np.array_equal(group_of_input[order], np.arange(len(order)) // group_size):
        raise LlmcError(
            f"a g_idx tensor does not put {group_size} inputs in each group. Check the config's group_size."
        )
    return None if np.array_equal(order, np.arange(len(order))) else order


@dataclass(frozen=True)
class Gptq:
    format: WeightFormat
    group_size: int | None  # None: a row is one group
    version: int  # 1 stores each zero less one
    borrows: bool = False  # GPTQModel subtracts those ones from whole words, so a zero of 0 borrows from the next

    codes_name = "qweight"
    optional = ("g_idx",)

    def shapes(self, rows: int, columns: int, table: bool) -> dict[str, tuple[int, ...]]:
        bits, groups = self.format.bits, -(-columns // (self.group_size or columns))
        return {
            "qweight": (-(-columns * bits // 32), rows),
            "qzeros": (groups, -(-rows * bits // 32)),
            "scales": (groups, rows),
        }

    def permutation(self, parts: Parts) -> np.ndarray | None:
        return group_order(parts["g_idx"].read(), self.group_size) if "g_idx" in parts and self.group_size else None

    def has_zeros(self, parts: Parts) -> bool:
        return bool((self._zeros(parts) != 1 << (self.format.bits - 1)).any())

    def read(self, parts: Parts, rows: int, columns: int, table: bool) -> Quantized:
        size, order = self.group_size or columns, self.permutation(parts)
        codes = unpack(parts["qweight"].read().T, self.format.bits)[:, :columns]
        group = self.format.default.group
        scales, zeros = (regroup(part, size, columns, group) for part in (parts["scales"].read().T, self._zeros(parts)))
        return Quantized(
            self.format.bits, codes if order is None else codes[:, order], scales, zeros, order, group=group
        )

    def _zeros(self, parts: Parts) -> np.ndarray:
        """[rows, groups]"""
        words, top = parts["qzeros"].read(), (1 << self.format.bits) - 1
        if self.version == 1 and self.borrows:
            words = words.view(np.uint32) + np.uint32(0xFFFFFFFF // top)
        zeros = unpack(words, self.format.bits)[:, : parts["scales"].shape[1]]
        if self.version == 1 and not self.borrows:
            zeros = (zeros + np.uint8(1)) & np.uint8(top)
        return zeros.T.astype(np.float32)
