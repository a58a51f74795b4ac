"""FP8 and FP4 matrices, as safetensors checkpoints hold them: codes, scales, and for NVFP4 one more number."""

import numpy as np

from llmc.abi import GROUP
from llmc.quantization.importer import regroup, unpack
from llmc.quantization.mxfp4 import power_scales
from llmc.quantization.quantized import FP8_DIVISOR, Quantized, pad_columns


def read_fp8(codes: np.ndarray, scales: np.ndarray, block: tuple[int, int]) -> Quantized:
    """`scales` has one for each `block` of rows and columns. As bytes, they are the exponents of MXFP8."""
    codes, (rows, columns) = codes.view(np.uint8), codes.shape
    by_group = regroup(scales.reshape(-(-rows // block[0]), -1), block[1], columns)[np.arange(rows) // block[0]]
    if by_group.dtype == np.uint8:
        by_group = power_scales(by_group, pad_columns(codes).reshape(rows, -1, GROUP), 0x7F)
    with np.errstate(over="ignore"):
        by_group = by_group.astype(np.float32) * np.float32(FP8_DIVISOR)
    by_group[(codes | np.uint8(0x80)).max(1) == 0xFF] = np.nan  # the code for NaN, which the kernels do not know
    return Quantized(8, codes, by_group, coding="fp8")


def read_fp4(packed: np.ndarray, scales: np.ndarray, factor: np.ndarray) -> Quantized:
    """Every scale is multiplied by `factor`. As bytes, they are the exponents of MXFP4."""
    codes = unpack(packed, 4)
    group = codes.shape[1] // scales.shape[1]
    if scales.dtype == np.uint8:
        scales = power_scales(scales, packed.reshape(*scales.shape, -1))
    scales = regroup((scales.astype(np.float64) * factor).astype(np.float32), group, codes.shape[1], group)
    return Quantized(4, codes, scales, coding="fp4", group=group)
