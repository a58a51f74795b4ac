"""compressed-tensors checkpoints in the `pack-quantized` format: signed weights stored with the middle code added."""

from dataclasses import dataclass

import numpy as np

from llmc.quantization.gptq import group_order
from llmc.quantization.importer import Parts, regroup, unpack
from llmc.quantization.quantized import Quantized
from llmc.weight_format import WeightFormat


@dataclass(frozen=True)
class CompressedTensors:
    format: WeightFormat
    group_size: int | None  # None: a row is one group
    symmetric: bool

    codes_name = "weight_packed"
    optional = ("weight_shape", "weight_g_idx", "weight_zero_point")

    def shapes(self, rows: int, columns: int, table: bool) -> dict[str, tuple[int, ...]]:
        per_word, groups = 32 // self.format.bits, -(-columns // (self.group_size or columns))
        shapes: dict[str, tuple[int, ...]] = {"weight_packed": (rows, -(-columns // per_word))}
        shapes["weight_scale"] = (rows, groups)
        if not self.symmetric:
            shapes["weight_zero_point"] = (-(-rows // per_word), groups)
        return shapes

    def permutation(self, parts: Parts) -> np.ndarray | None:
        if "weight_g_idx" not in parts or not self.group_size:
            return None
        groups = parts["weight_g_idx"].read()
        return None if (groups < 0).all() else group_order(groups, self.group_size)  # -1: never filled in

    def has_zeros(self, parts: Parts) -> bool:
        return not self.symmetric

    def read(self, parts: Parts, rows: int, columns: int, table: bool) -> Quantized:
        bits, size, order = self.format.bits, self.group_size or columns, self.permutation(parts)
        codes = unpack(parts["weight_packed"].read(), bits)[:, :columns]
        zeros, group = None, self.format.default.group
        if not self.symmetric:  # packed along the rows
            zeros = regroup(unpack(parts["weight_zero_point"].read().T, bits).T[:rows], size, columns, group)
        scales = regroup(parts["weight_scale"].read(), size, columns, group)
        return Quantized(bits, codes if order is None else codes[:, order], scales, zeros, order, group=group)
