"""MXFP4, as gpt-oss has its experts: E2M1 codes, two to a byte, and a power of two for each 32."""

from dataclasses import dataclass

import numpy as np

from llmc.abi import GROUP
from llmc.quantization.importer import Parts, unpack
from llmc.quantization.quantized import Quantized, group_count
from llmc.weight_format import FLOAT, FP4, WeightFormat

_EXPONENT_BIAS, _NOT_A_NUMBER = 127, 255


def power_scales(exponents: np.ndarray, blocks: np.ndarray, size_bits: int = 0x77) -> np.ndarray:
    """`blocks` has the bytes of each exponent's codes along one more axis. `size_bits` masks off a byte's signs."""
    scales = np.ldexp(np.float32(1), exponents.clip(max=_NOT_A_NUMBER - 1).astype(np.int32) - _EXPONENT_BIAS)
    # A group of zeros may have any exponent, and packers give it one that float16 lacks.
    scales[~(blocks & size_bits).any(-1)] = 1
    scales[exponents == _NOT_A_NUMBER] = np.nan
    return scales


@dataclass(frozen=True)
class Mxfp4:
    codes_name = "blocks"
    optional = ()

    @property
    def format(self) -> WeightFormat:
        """bfloat16 has the exponents of the scales, and is what the checkpoint's other tensors are in."""
        return WeightFormat(name="mxfp4", dtype="bfloat16", default=FLOAT, matrices={"layers.*.experts.*": FP4})

    def shapes(self, rows: int, columns: int, table: bool) -> dict[str, tuple[int, ...]]:
        return {"blocks": (rows, group_count(columns), GROUP // 2), "scales": (rows, group_count(columns))}

    def permutation(self, parts: Parts) -> None:
        return None

    def has_zeros(self, parts: Parts) -> bool:
        return False

    def read(self, parts: Parts, rows: int, columns: int, table: bool) -> Quantized:
        blocks = parts["blocks"].read()
        scales = power_scales(parts["scales"].read().view(np.uint8), blocks)
        return Quantized(4, unpack(blocks.reshape(rows, -1), 4)[:, :columns], scales, coding="fp4")
