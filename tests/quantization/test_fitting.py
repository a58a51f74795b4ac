"""The quantizers on their own, against plain rounding."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from llmc.quantization import calibrated, symmetric
from llmc.quantization.quantized import pack_codes, unpack_codes
from llmc.weight_format import INTEGER_BITS, MatrixFormat

seeded = settings(max_examples=25, deadline=None, derandomize=True)
FORMATS = [MatrixFormat.of_bits(4, zeros=True), *map(MatrixFormat.of_bits, (3, 5, 8))]
each_format = pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.element)


def heavy_tailed(seed, rows, columns):
    return np.random.default_rng(seed).standard_t(4, (rows, columns)).astype(np.float32)


@seeded
@given(st.integers(0, 999), st.integers(1, 9), st.integers(1, 5), st.sampled_from([1e-20, 1e-3, 1.0, 1e15]))
def test_the_search_never_loses_to_q4_0s_scale_in_any_group(seed, rows, groups, size):
    matrix = heavy_tailed(seed, rows, groups * 32) * np.float32(size)
    exact = matrix.reshape(-1, 32).astype(np.float64)
    scale = np.take_along_axis(exact, abs(exact).argmax(1, keepdims=True), 1) / -8
    plain = (exact / scale).round().clip(-8, 7) * scale
    ours = symmetric.quantize(matrix, 4, np.dtype("float32")).dequantized().reshape(-1, 32)
    assert (np.linalg.norm(ours - exact, axis=1) <= 1.0001 * np.linalg.norm(plain - exact, axis=1)).all()


@seeded
@given(st.integers(0, 999), st.integers(1, 100))
def test_eight_bits_are_within_a_step_at_any_width(seed, columns):
    matrix = heavy_tailed(seed, 5, columns)
    assert (
        abs(symmetric.quantize(matrix, 8, np.dtype("float16")).dequantized() - matrix).max() <= abs(matrix).max() / 127
    )


def test_each_further_bit_halves_the_error():
    matrix = heavy_tailed(0, 64, 256)
    errors = [
        np.linalg.norm(symmetric.quantize(matrix, n, np.dtype("float16")).dequantized() - matrix) for n in range(3, 7)
    ]
    np.testing.assert_allclose(np.divide(errors[1:], errors[:-1]), 0.5, atol=0.03)


@pytest.mark.parametrize("bits", INTEGER_BITS)
def test_codes_are_a_stream_of_bits(bits):
    codes = np.random.default_rng(0).integers(2**bits, size=(3, 64), dtype=np.uint8)
    stream = np.unpackbits(codes[..., None], axis=2, count=bits, bitorder="little").reshape(3, -1)
    packed = np.packbits(stream, axis=1, bitorder="little")
    np.testing.assert_array_equal(pack_codes(codes, bits), packed)
    np.testing.assert_array_equal(unpack_codes(packed, bits), codes)


@each_format
@pytest.mark.parametrize("columns", [96, 200])
def test_calibration_halves_the_error_in_outputs_for_inputs_it_has_not_seen(columns, format):
    random, matrix = np.random.default_rng(0), heavy_tailed(1, 48, columns)
    mixing = random.normal(size=(columns, columns)) / np.arange(1, columns + 1)[:, None]
    seen, unseen = (random.normal(size=(2, 1000, columns)) @ mixing).astype(np.float32)
    moments = torch.zeros(columns, columns)
    calibrated.add_moments(moments, seen)
    informed, blind = (
        np.linalg.norm(unseen @ (calibrated.quantize(matrix, each, format).dequantized() - matrix).T)
        for each in (moments, torch.eye(columns))
    )
    assert informed < blind / 2


@each_format
@pytest.mark.parametrize("moments", [np.zeros((64, 64)), np.ones((64, 64)), np.diag([1e30] + [0] * 63)])
def test_inputs_that_never_vary_still_give_a_close_matrix(moments, format):
    matrix = heavy_tailed(2, 16, 64)
    matrix[0], matrix[1], matrix[2] = 0, 1e-30, 0.5
    ours = calibrated.quantize(matrix, torch.tensor(moments).float(), format).dequantized()
    assert np.linalg.norm(ours - matrix) < 0.2 * 2 ** (4 - format.bits) * np.linalg.norm(matrix)
