"""AWQ checkpoints in AutoAWQ's GEMM packing: outputs along the words of `qweight`, interleaved."""

from dataclasses import dataclass

import numpy as np

from llmc.quantization.importer import Parts, regroup, unpack
from llmc.quantization.quantized import Quantized
from llmc.weight_format import WeightFormat

_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]  # a word holds outputs 0, 2, 4, 6, 1, 3, 5, 7, lowest bits first


def _outputs_first(words: np.ndarray) -> np.ndarray:
    """[n, outputs / 8] to [outputs, n]"""
    return unpack(words, 4).reshape(len(words), -1, 8)[:, :, _NIBBLE_OF_OUTPUT].reshape(len(words), -1).T


@dataclass(frozen=True)
class Awq:
    format: WeightFormat
    group_size: int | None  # None: a row is one group

    codes_name = "qweight"
    optional = ()

    def shapes(self, rows: int, columns: int, table: bool) -> dict[str, tuple[int, ...]]:
        groups = -(-columns // (self.group_size or columns))
        return {"qweight": (columns, rows // 8), "qzeros": (groups, rows // 8), "scales": (groups, rows)}

    def permutation(self, parts: Parts) -> None:
        return None

    def has_zeros(self, parts: Parts) -> bool:
        return True

    def read(self, parts: Parts, rows: int, columns: int, table: bool) -> Quantized:
        size, group = self.group_size or columns, self.format.default.group
        scales = regroup(parts["scales"].read().T, size, columns, group)
        zeros = regroup(_outputs_first(parts["qzeros"].read()), size, columns, group).astype(np.float32)
        return Quantized(4, _outputs_first(parts["qweight"].read()), scales, zeros, group=group)
