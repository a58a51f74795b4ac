"""Random matrices in the stored format, packed on a device, with the float64 weights that they stand for."""

from typing import NamedTuple

import numpy as np

from tests.compiler.kernels.harness import Array, Device

FORMATS = {"q4": (4, False), "q4-zeros": (4, True), "q8": (8, False), "q8-zeros": (8, True), "plain": (0, False)}
E2M1 = np.array(
    [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]
)  # the kind "fp4", which only experts have


class Matrix(NamedTuple):
    packed: Array
    weights: np.ndarray  # [rows, columns], padded to 32 and 64
    bits: int
    zeros: bool
    fp4: bool

    @property
    def arguments(self) -> dict:
        rows, columns = self.weights.shape
        form = {"bits": self.bits, "zeros": self.zeros, "fp4": self.fp4}
        return {"data": self.packed, "rows": rows, "columns": columns} | form


def random_matrix(
    device: Device, rng: np.random.Generator, kind: str, rows: int, width: int, code: int | None = None
) -> Matrix:
    """Columns beyond `width` hold 0. With `code`, all the others have that code."""
    fp4 = kind == "fp4"
    bits, has_zeros = FORMATS["q4" if fp4 else kind]
    rows, columns = -(-rows // 32) * 32, -(-width // 64) * 64
    scales = zeros = None
    if bits:
        groups = (rows, columns // 32)
        scales = (rng.uniform(0.5, 2, groups) * rng.choice([-1, 1], groups) / 2**bits / 8).astype(device.stored)
        scales[0, 0], scales[1, 0] = 0, 3e-6  # float16 holds the second as a subnormal
        if fp4:  # as in MXFP4
            scales = (2.0 ** rng.integers(-7, -4, groups)).astype(device.stored)
            scales[0, 0], scales[1, 0] = 0, 2.0**-18
        offsets = np.full(groups, 0.0 if fp4 else 2.0 ** (bits - 1))
        if has_zeros:
            offsets = rng.uniform(0, 2**bits - 1, groups)
            offsets[:, width // 32 :] = offsets[:, width // 32 :].round()  # so that a code can stand for 0
            zeros = offsets.astype(device.stored)
            offsets = zeros.astype(np.float64)
        offsets = offsets.repeat(32, 1)
        codes = rng.integers(0, 2**bits, (rows, columns), np.uint8)
        if code is not None:
            codes[:] = code
        codes[:, width:] = offsets[:, width:]
        weights = (E2M1[codes] if fp4 else codes - offsets) * scales.astype(np.float64).repeat(32, 1)
        values = codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    else:
        values = rng.normal(0, 0.05, (rows, columns)).astype(device.stored)
        values[:, width:] = 0
        weights = values.astype(np.float64)
    size = sum(array.nbytes for array in (values, scales, zeros) if array is not None)
    packed = device.empty((rows // 32, size // (rows // 32)), np.uint8)
    device.pack(values, scales, zeros, columns, bits, packed)
    return Matrix(packed, weights, bits, has_zeros, fp4)
