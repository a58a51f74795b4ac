"""head_linear() against float64 products with the dequantized weights."""

import numpy as np
import pytest

from llmc.compiler.kernels.signatures import HEAD_LINEAR
from llmc.compiler.kernels.sizes import LinearSize
from tests.compiler.kernels.harness import Build, Device, assert_same_bits, assert_within, builds, device_for, precision
from tests.compiler.kernels.matrices import Matrix, random_matrix
from tests.compiler.kernels.test_linear import whole_inputs


def run(device: Device, matrix: Matrix, x: np.ndarray, passed: int) -> np.ndarray:
    """`x` is [tokens, heads, dims], as is the result. With `passed`, something is appended too."""
    appended = np.arange(len(x) * 40).reshape(-1, 40).astype(device.act) if passed else None
    (tokens, heads, _), (rows, columns) = x.shape, matrix.weights.shape
    size = LinearSize(tokens, rows, columns, x[0].size, matrix.bits)
    with device.temporaries():
        scratch = device.empty((device.backend.head_linear_scratch(size, heads),), np.uint8)
        out = device.empty((tokens, rows + heads * passed + 40 * bool(passed)), device.act)
        given = {"heads": heads, "weight": matrix.arguments, "passed": passed, "appended": appended, "scratch": scratch}
        device.run(HEAD_LINEAR, out, x=x.reshape(tokens, -1), **given)
        device.get(scratch)
        result, rest = np.split(device.get(out), [rows + heads * passed], axis=1)
    assert not passed or np.array_equal(rest, appended)
    return result.reshape(tokens, heads, -1)


@pytest.mark.parametrize("kind", ["q4", "q4-zeros", "q8", "plain"])
@pytest.mark.parametrize("build", builds())
def test_each_head_meets_its_own_matrix(build: Build, kind: str) -> None:
    device, rng = device_for(build), np.random.default_rng(0)
    for heads, rows, inputs, passed in ((1, 32, 32, 8), (3, 96, 160, 0), (5, 512, 192, 64), (7, 128, 512, 0)):
        matrix = random_matrix(device, rng, kind, heads * rows, inputs)
        weights = matrix.weights[:, :inputs].reshape(heads, rows, inputs).swapaxes(1, 2)
        for tokens in (1, 9, 64, 65, 150):
            x = whole_inputs(rng, tokens * heads, inputs + passed).reshape(tokens, heads, -1)
            by_head, out = x[..., :inputs].swapaxes(0, 1), run(device, matrix, x.astype(device.act), passed)
            expected, spread = (by_head @ weights).swapaxes(0, 1), np.sqrt(by_head**2 @ weights**2).swapaxes(0, 1)
            allowed = precision(device.act) * (3 * spread + 2 * np.abs(expected)) + 1e-6  # as in test_linear.py
            assert_within(out[..., :rows], expected, allowed, (heads, tokens))
            np.testing.assert_array_equal(out[..., rows:], x[..., inputs:])


@pytest.mark.parametrize("kind", ["q4", "plain"])
@pytest.mark.parametrize("build", builds(("float16",), gpu=False))
def test_a_token_has_the_same_bits_in_any_batch(build: Build, kind: str) -> None:
    device, rng = device_for(build), np.random.default_rng(0)
    matrix, x = random_matrix(device, rng, kind, 3 * 64, 96), rng.normal(size=(70, 3, 104)).astype(np.float32)
    whole = run(device, matrix, x, 8)
    for part in (slice(0, 1), slice(5, 18), slice(69, 70)):
        assert_same_bits(run(device, matrix, x[part], 8), whole[part])
