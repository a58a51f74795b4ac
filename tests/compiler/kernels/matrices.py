"""Random matrices in the stored format, packed on a device, with the float64 weights that they stand for."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from llmc.abi import CODINGS
from llmc.weight_format import FLOAT, FP4, MatrixFormat
from tests.compiler.kernels.harness import Array, Device

# Those that a build has unless it names others. Its experts can be "fp4" too.
FORMATS = {
    "q4": MatrixFormat.of_bits(4),
    "q4-zeros": MatrixFormat.of_bits(4, zeros=True),
    "q8": MatrixFormat.of_bits(8),
    "q8-zeros": MatrixFormat.of_bits(8, zeros=True),
    "plain": FLOAT,
}
VALUES = {
    "fp4": np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]),
    "nl4": np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113.0]),
    "fp8": np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float64) / 256,
}


class Matrix(NamedTuple):
    packed: Array
    weights: np.ndarray  # [rows, columns], padded to 32 and 64
    format: MatrixFormat

    @property
    def bits(self) -> int:
        return self.format.bits

    @property
    def fp8(self) -> bool:
        return self.format.element == "fp8"

    @property
    def arguments(self) -> dict:
        rows, columns = self.weights.shape
        return {"data": self.packed, "rows": rows, "columns": columns} | self.format.arguments


def random_matrix(
    device: Device, rng: np.random.Generator, kind: str | MatrixFormat, rows: int, width: int, code: int | None = None
) -> Matrix:
    """Columns beyond `width` hold 0, as the kernels expect. With `code`, all the others have that code."""
    format = (FORMATS | {"fp4": FP4})[kind] if isinstance(kind, str) else kind
    bits, size, table = format.bits, format.group, VALUES.get(format.coding)
    rows, columns = -(-rows // 32) * 32, -(-width // 64) * 64
    scales = zeros = None
    if bits:
        groups, span = (rows, columns // size), 2**bits if table is None else 2 * np.nanmax(table)
        scales = (rng.uniform(0.5, 2, groups) * rng.choice([-1, 1], groups) / span / 8).astype(device.stored)
        scales[0, 0], scales[1, 0] = 0, 3e-6  # float16 holds the second as a subnormal
        if format == FP4:  # as in MXFP4
            scales = (2.0 ** rng.integers(-7, -4, groups)).astype(device.stored)
            scales[0, 0], scales[1, 0] = 0, 2.0**-18
        if format.coding == "nl4":  # no code stands for 0, so real ones have whole groups, and pad with scales of 0
            scales[:, width // size :] = 0
        offsets = np.full(groups, 2.0 ** (bits - 1) if table is None else 0.0)
        if format.zeros:
            offsets = rng.uniform(0, 2**bits - 1, groups)
            offsets[:, width // size :] = offsets[:, width // size :].round()  # so that a code can stand for 0
            zeros = offsets.astype(device.stored)
            offsets = zeros.astype(np.float64)
        offsets = offsets.repeat(size, 1)
        codes = rng.integers(0, 2**bits, (rows, columns), np.uint8)
        if format.coding == "fp8":
            codes[codes % 128 == 127] = 1  # not NaN
        if code is not None:
            codes[:] = code
        codes[:, width:] = offsets[:, width:]
        weights = (codes - offsets if table is None else table[codes]) * scales.astype(np.float64).repeat(size, 1)
        stream = np.unpackbits(codes[..., None], axis=2, count=bits, bitorder="little").reshape(rows, -1)
        values = np.packbits(stream, axis=1, bitorder="little")
    else:
        values = rng.normal(0, 0.05, (rows, columns)).astype(device.stored)
        values[:, width:] = 0
        weights = values.astype(np.float64)
    total = sum(array.nbytes for array in (values, scales, zeros) if array is not None)
    packed = device.empty((rows // 32, total // (rows // 32)), np.uint8)
    device.pack(values, scales, zeros, columns, bits, CODINGS.index(format.coding), size, packed)
    return Matrix(packed, weights, format)
