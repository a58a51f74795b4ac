"""linear() with 8-bit activations, against float64 products with the dequantized weights."""

import numpy as np
import pytest

from llmc.abi import CODINGS, MAX_INT8_COLUMNS, ROTATED_COLUMNS
from llmc.compiler.kernels.sizes import int8_bytes
from tests.compiler.kernels.harness import Build, assert_same_bits, device_for
from tests.compiler.kernels.matrices import FORMATS
from tests.compiler.kernels.test_formats import SAMPLED
from tests.compiler.kernels.test_linear import GELU, PLAIN, VARIANTS, Layer, Options

pytestmark = pytest.mark.hopper
# Rounding normal values to 127 steps of a largest one at 4 deviations leaves an error of 0.9%, on each of two sides.
USUAL_ERROR = 0.015


@pytest.fixture(params=[Build("cuda", dtype).parameter() for dtype in ("float16", "bfloat16")])
def device(request):
    return device_for(request.param)


class Int8Layer(Layer):
    def __init__(self, device, kind, outputs, width, options=PLAIN, scratch_strips=3):
        super().__init__(device, kind, outputs, width, options)
        (rows, columns), format = self.matrix.weights.shape, self.matrix.format
        self.int8_copy = device.empty((int8_bytes(rows, columns),), np.uint8)
        scratch = device.empty((scratch_strips * 32 * columns * 2,), np.uint8)
        stored = format.bits, format.zeros, CODINGS.index(format.coding), format.group
        device.make_int8_copy(self.matrix.packed, columns, *stored, scratch, self.int8_copy)
        device.get(scratch), device.get(self.int8_copy)

    def variance(self, seen, exact_inputs):
        """A rotated chunk is about normal, so its largest value is taken to be at 4 deviations."""

        def noise_and_energy(rows):
            squares = np.pad(rows**2, ((0, 0), (0, -rows.shape[1] % ROTATED_COLUMNS)))
            # With fewer columns than a chunk, the transform repeats its results, and so their errors.
            strongest = squares.reshape(len(rows), -1, ROTATED_COLUMNS).sum(2).max(1) / min(self.width, ROTATED_COLUMNS)
            return strongest * (4 / 127) ** 2 / 12, squares.sum(1)

        (x_noise, x_energy), (w_noise, w_energy) = noise_and_energy(seen), noise_and_energy(self.matrix.weights)
        return super().variance(seen, exact_inputs) + np.outer(x_noise, w_energy) + np.outer(x_energy, w_noise)

    def error(self, x):
        expected = x.astype(np.float64) @ self.matrix.weights[: self.outputs, : self.width].T
        return np.linalg.norm(self.run(x) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    "options", [*VARIANTS, Options(activation=GELU, gated=True), Options(residual=True, float_out=True)]
)
def test_every_prologue_and_epilogue(device, options):
    for tokens, outputs, width in ((65, 48, 72), (200, 1008, 584), (1100, 4112, 256)):
        layer = Int8Layer(device.clear(), "q4-zeros", outputs, width, options)
        layer.check(*layer.inputs(tokens))


@pytest.mark.parametrize("options", [PLAIN, Options(), Options(activation=GELU, gated=True, bias=True)])
def test_the_term_of_an_adapter_is_added(device, options):
    layer = Int8Layer(device, "q4", 1008, 320, options)
    layer.added = layer.rng.normal(0, 1, (300, len(layer.matrix.weights))).astype(device.act)
    layer.check(*layer.inputs(300))


def test_every_schedule(device):
    """These sizes take tiles of each height, clusters of both kinds, blocks with no tile, and split-K."""
    rng = np.random.default_rng(0)
    sizes = [(128 * tiles - int(rng.integers(64)), 4096, 512) for tiles in range(1, 10)]
    sizes += [
        (int(rng.integers(65, 700)), 8 * int(rng.integers(1, 900)), 8 * int(rng.integers(8, 200))) for _ in range(8)
    ]
    sizes += [(128, 28672, 256), (2048, 6144, 256), (100, 512, 14336), (130, 1024, 8200), (70, 64, MAX_INT8_COLUMNS)]
    for tokens, outputs, width in sizes:
        layer = Int8Layer(device.clear(), "q4", outputs, width, scratch_strips=int(rng.integers(1, 40)))
        x, _ = layer.inputs(tokens)
        layer.check(x)
        assert layer.error(x) < USUAL_ERROR, (tokens, outputs, width)


@pytest.mark.gpu
@pytest.mark.parametrize("format", [*SAMPLED, FORMATS["q8"], FORMATS["q8-zeros"]], ids=lambda format: format.element)
def test_any_format_can_be_copied(format):
    device = device_for(Build("cuda", "float16", formats=SAMPLED if format in SAMPLED else ()))
    layer = Int8Layer(device, format, 256, 1024)
    assert layer.error(layer.inputs(128)[0]) < USUAL_ERROR


def test_outliers_and_like_values_cost_no_precision(device):
    layer = Int8Layer(device, "q4", 256, 1024)
    x = layer.rng.normal(0, 1, (128, 1024))
    x[np.arange(128)[:, None], layer.rng.integers(0, 1024, (128, 4))] = 60  # plain rounding would err by 4% here
    for inputs in (x, np.abs(x) + 5, x * 1e-3, x * 1e3):
        assert layer.error(inputs.astype(device.act)) < USUAL_ERROR


def test_tokens_do_not_affect_each_other(device):
    layer = Int8Layer(device, "q4", 256, 512)
    x, _ = layer.inputs(100)
    before = layer.run(x)
    x[3], x[40, 7], x[99, 300] = 0, np.nan, np.inf
    after, others = layer.run(x), np.setdiff1d(np.arange(100), [3, 40, 99])
    assert not after[3].any()
    assert not np.isfinite(after[[40, 99]]).any()
    assert_same_bits(after[others], before[others])


def test_small_steps_keep_their_16_bits(device):
    with_copy, without = Int8Layer(device, "q4", 256, 512), Layer(device, "q4", 256, 512)
    for tokens in (1, 16, 64):
        x, _ = without.inputs(tokens)
        assert_same_bits(with_copy.run(x), without.run(x))
