"""linear() against float64 products with the dequantized weights."""

from dataclasses import dataclass

import numpy as np
import pytest

from llmc.compiler.kernels.signatures import LINEAR
from llmc.compiler.kernels.sizes import LinearSize
from tests.compiler.kernels.harness import (
    THREADS,
    TOKEN_COUNTS,
    Build,
    Device,
    activate,
    assert_same_bits,
    assert_within,
    builds,
    device_for,
    normed,
    precision,
)
from tests.compiler.kernels.matrices import FORMATS, random_matrix

IDENTITY, SILU, GELU, EXACT_GELU = "", "silu", "gelu_tanh", "gelu"
EPS = 1e-5


@dataclass(frozen=True)
class Options:
    norm: str = ""  # "rms" or "layer"
    permuted: bool = False
    bias: bool = False
    activation: str = IDENTITY
    gated: bool = False
    residual: bool = False
    float_out: bool = False


PLAIN = Options(float_out=True)
VARIANTS = [
    Options(),
    Options(norm="rms", bias=True),
    Options(norm="layer", bias=True, activation=GELU),
    Options(norm="rms", activation=SILU, gated=True),
    Options(norm="layer", permuted=True, bias=True, activation=GELU, gated=True),
    Options(activation=SILU),
    Options(norm="rms", activation="relu2"),
    Options(bias=True, activation=EXACT_GELU),
    Options(permuted=True, bias=True, residual=True, float_out=True),
    Options(norm="rms", float_out=True),
]


class Layer:
    """A random layer, on the device and in numpy."""

    int8_copy = added = None

    def __init__(
        self, device: Device, kind: str, outputs: int, width: int, options: Options = PLAIN, code: int | None = None
    ) -> None:
        self.device, self.outputs, self.width, self.options = device, outputs, width, options
        self.rng = rng = np.random.default_rng([outputs, width])
        self.matrix = random_matrix(device, rng, kind, outputs * (1 + options.gated), width, code)
        rows, columns = self.matrix.weights.shape
        self.norm_weight = rng.uniform(0.5, 1.5, width).astype(np.float32) if options.norm else None
        self.norm_bias = rng.normal(0, 0.3, width).astype(np.float32) if options.norm == "layer" else None
        self.permutation = np.resize(rng.permutation(width), columns).astype(np.int32) if options.permuted else None
        self.bias = rng.normal(0, 1, rows).astype(np.float32) if options.bias else None
        self.input_dtype = np.dtype("float32") if options.norm else device.act
        self.output_dtype = np.dtype("float32") if options.float_out else device.act

    def inputs(self, tokens: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Each token has a size of its own, and a mean that is not 0."""
        x = self.rng.normal(0.3, 1, (tokens, self.width)) * self.rng.uniform(0.2, 3, (tokens, 1))
        residual = self.rng.normal(0, 1, (tokens, self.outputs)).astype(np.float32) if self.options.residual else None
        return x.astype(self.input_dtype), residual

    def run(
        self, x: np.ndarray, residual: np.ndarray | None = None, planned: int | None = None, **layout: bool
    ) -> np.ndarray:
        """`planned` is the token count that the scratch memory is sized for."""
        device, matrix, options = self.device, self.matrix, self.options
        rows, columns = matrix.weights.shape
        float_out = self.output_dtype == np.float32 and not options.activation
        size = LinearSize(planned or len(x), rows, columns, self.width, matrix.bits, float_out, matrix.fp8)
        size = size._replace(int8_copy=self.int8_copy is not None)
        scratch = device.empty((device.backend.linear_scratch(size, device.build.dtype),), np.uint8)
        out = device.empty((len(x), self.outputs), self.output_dtype)
        device.run(
            LINEAR,
            out,
            x=x,
            norm={"weight": self.norm_weight, "bias": self.norm_bias, "eps": EPS},
            permutation=self.permutation,
            weight=matrix.arguments,
            int8_copy=self.int8_copy,
            bias=self.bias,
            added=self.added,
            activation=options.activation,
            gated=options.gated,
            residual=residual,
            float_out=float_out,
            scratch=scratch,
            **layout,
        )
        device.get(scratch)
        return device.get(out)

    def variance(self, seen: np.ndarray, exact_inputs: bool) -> np.ndarray:
        """Of the noise in each sum, for inputs as the matrix sees them."""
        variance = (precision(self.device.act) * seen / 2) ** 2
        if self.device.is_cpu and self.matrix.bits and not self.matrix.fp8 and not exact_inputs:
            steps = np.abs(seen).reshape(len(seen), -1, 32).max(-1).repeat(32, 1) / 127
            variance += steps**2 / 12
        return variance @ (self.matrix.weights**2).T

    def check(self, x: np.ndarray, residual: np.ndarray | None = None, exact_inputs: bool = False) -> None:
        """Allows six standard deviations of the noise that rounding the inputs and weights must cause."""
        weights, options = self.matrix.weights, self.options
        seen = normed(x, self.norm_weight, self.norm_bias, EPS)
        padding = ((0, 0), (0, weights.shape[1] - self.width))
        seen = seen[:, self.permutation] if options.permuted else np.pad(seen, padding)
        expected = seen @ weights.T + sum(
            term.astype(np.float64) for term in (self.bias, self.added) if term is not None
        )
        allowed = 6 * np.sqrt(self.variance(seen, exact_inputs)) + precision(self.device.act) * np.abs(expected)
        if options.gated:
            gate, up = expected.reshape(len(x), -1, 2, 16).transpose(2, 0, 1, 3).reshape(2, len(x), -1)
            gate_error, up_error = allowed.reshape(len(x), -1, 2, 16).transpose(2, 0, 1, 3).reshape(2, len(x), -1)
            gate = activate(gate, options.activation)
            expected, allowed = gate * up, 1.2 * gate_error * (np.abs(up) + up_error) + np.abs(gate) * up_error
        elif options.activation == "relu2":  # its slope has no bound, and is steeper above a value than below it
            expected, highest = activate(expected, "relu2"), activate(expected + allowed, "relu2")
            allowed = highest - expected
        elif options.activation:
            expected, allowed = activate(expected, options.activation), 1.2 * allowed  # no slope is steeper
        expected = expected[:, : self.outputs] + (0 if residual is None else residual)
        allowed = allowed[:, : self.outputs] + precision(self.output_dtype) * np.abs(expected) + 1e-6
        assert_within(self.run(x, residual), expected, allowed, (x.shape, self.outputs, options))


def whole_inputs(rng: np.random.Generator, tokens: int, width: int, group: int = 32) -> np.ndarray:
    """Inputs that int8 and every float type hold exactly: each group is -127 to 127, times a power of two."""
    groups = rng.integers(-127, 128, (tokens, -(-width // group), group)).astype(np.float64)
    groups[..., 3] = rng.choice([-127, 127], groups.shape[:2])
    groups *= 2.0 ** rng.integers(-8, -4, (*groups.shape[:2], 1))
    return groups.reshape(tokens, -1)[:, :width]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("build", builds())
def test_product_equals_that_of_the_dequantized_weights(build: Build, kind: str) -> None:
    for outputs, width in ((8, 8), (40, 72), (96, 128), (200, 584)):
        layer = Layer(device_for(build), kind, outputs, width)
        for tokens in sorted({*TOKEN_COUNTS, *range(1, 13)}):
            layer.check(whole_inputs(layer.rng, tokens, width).astype(layer.input_dtype), exact_inputs=True)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("build", builds(("float16",)))
def test_large_matrices(build: Build, kind: str) -> None:
    for outputs, width in ((96, 14336), (4104, 320)):
        layer = Layer(device_for(build), kind, outputs, width)
        for tokens in (1, 9, 130) if layer.device.is_cpu else (1, 9, 130, 1030):
            layer.check(whole_inputs(layer.rng, tokens, width).astype(layer.input_dtype), exact_inputs=True)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("build", builds())
def test_norms_permutation_bias_activations_and_residual(build: Build, kind: str) -> None:
    for options in VARIANTS:
        for outputs, width, counts in ((24, 40, (1, 5)), (136, 192, TOKEN_COUNTS)):
            layer = Layer(device_for(build), kind, outputs, width, options)
            for tokens in counts:
                layer.check(*layer.inputs(tokens))


@pytest.mark.parametrize("kind", ["q4", "q4-zeros"])
@pytest.mark.parametrize("build", [Build("cuda", dtype).parameter() for dtype in ("float16", "bfloat16")])
def test_few_tokens_and_wide_matrices(build: Build, kind: str) -> None:
    """Hopper has a kernel for these. They leave warps idle, fill one round, and take several rounds and passes."""
    shapes = ((40, 2040), (200, 2304), (136, 4096), (72, 8448))
    cases = [(options, shape) for options in VARIANTS for shape in shapes]
    cases += [(VARIANTS[3], (4400, 2048)), (VARIANTS[7], (8504, 4352))]
    for options, shape in cases:
        layer = Layer(device_for(build), kind, *shape, options)
        for tokens in (1, 7, 16) if shape[0] > 1000 else (1, 2, 3, 4, 5, 8, 9, 13, 16):
            layer.check(*layer.inputs(tokens))


@pytest.mark.parametrize("kind", ["q4", "q4-zeros", "q8", "q8-zeros"])
@pytest.mark.parametrize("build", [Build("cuda", dtype).parameter() for dtype in ("float16", "bfloat16")])
def test_tiles_splits_and_waves(build: Build, kind: str) -> None:
    """The sizes reach each path of Hopper's persistent GEMM on 132 SMs, with K shorter and longer than its pipeline."""
    cases = [(options, 136, 1096, 150) for options in VARIANTS]  # split-K
    cases += [(options, 8456, 136, 130) for options in VARIANTS if options.activation != EXACT_GELU]
    cases += [(VARIANTS[3], 4232, 1096, 17), (VARIANTS[7], 8456, 200, 32), (VARIANTS[1], 8456, 72, 50)]
    cases += [(VARIANTS[7], 1032, 10600, 520)]
    # Stream-K, with fewer tiles than SMs and with more, into each epilogue.
    cases += [(VARIANTS[number], 4072, 4168, 630) for number in (1, 8, 9)]
    cases += [(VARIANTS[number], 4584, 2120, 500) for number in (3, 4)]
    cases += [(VARIANTS[3], 17000, 136, 20), (VARIANTS[7], 4360, 584, 1000), (VARIANTS[0], 4088, 64, 2040)]  # two waves
    for options, outputs, width, tokens in cases:
        layer = Layer(device_for(build), kind, outputs, width, options)
        layer.check(*layer.inputs(tokens))


@pytest.mark.parametrize("build", builds(("float16", "bfloat16")))
def test_a_private_tensor_between_two_matrices_changes_no_bit(build: Build) -> None:
    """On Hopper it is written by the usual epilogue, the general one, and the one after split-K."""
    for options, inner, width in (
        (VARIANTS[3], 192, 136),
        (VARIANTS[3], 4288, 72),
        (VARIANTS[3], 64, 2120),
        (Options(activation="relu2", gated=True), 128, 72),
    ):
        device = device_for(build)
        up, down = Layer(device, "q4", inner, width, options), Layer(device, "q4", 40, inner)
        for tokens in (2, 33) if device.is_cpu else (2, 16, 32, 33, 100, 333):
            x, _ = up.inputs(tokens)
            with device.temporaries():
                assert_same_bits(down.run(up.run(x, private_out=True), private_x=True), down.run(up.run(x)))


@pytest.mark.parametrize("build", [Build("cuda", "float16").parameter()])
def test_inputs_that_are_copied_a_round_ahead(build: Build) -> None:
    """On Hopper, 5 tokens take two passes over the copies, and 8 leave no room for any."""
    layer = Layer(device_for(build), "q4", 21200, 4352, Options(residual=True, float_out=True))
    for tokens in (2, 5, 8):
        layer.check(*layer.inputs(tokens))


@pytest.mark.parametrize(("kind", "code"), [("q4", 0), ("q4", 15), ("q4-zeros", 15), ("q8", 0), ("q8", 255)])
@pytest.mark.parametrize("build", builds(("float16",)))
@pytest.mark.parametrize("width", [128, 2048])
def test_extreme_codes_do_not_overflow(build: Build, kind: str, code: int, width: int) -> None:
    layer = Layer(device_for(build), kind, 32, width, code=code)
    x = np.array([[1], [-1], [0]]).repeat(width, 1).astype(layer.input_dtype)
    np.testing.assert_allclose(
        layer.run(x),
        x @ layer.matrix.weights.T,
        0,
        precision(layer.device.act) * np.abs(layer.matrix.weights).sum(1).max(),
    )


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("build", builds(("float16",)))
@pytest.mark.parametrize("width", [128, 2048])
def test_a_token_that_is_not_finite_stays_so_and_spoils_no_other(build: Build, kind: str, width: int) -> None:
    layer = Layer(device_for(build), kind, 64, width)
    x, _ = layer.inputs(6)
    clean = layer.run(x)
    x[1, 5], x[3, 100], x[4, 40] = np.nan, np.inf, -np.inf
    out = layer.run(x)
    assert not np.isfinite(out[[1, 3, 4]]).any()
    assert_same_bits(out[[0, 2, 5]], clean[[0, 2, 5]])


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("build", builds(("float16",)))
def test_scratch_for_many_tokens_serves_fewer(build: Build, kind: str) -> None:
    layer = Layer(device_for(build), kind, 72, 200, Options(norm="rms"))
    for tokens in TOKEN_COUNTS:
        x, _ = layer.inputs(tokens)
        assert_same_bits(layer.run(x, planned=max(TOKEN_COUNTS)), layer.run(x))


@pytest.mark.parametrize("build", builds(("float16",), gpu=False))
def test_too_little_scratch_is_an_error(build: Build) -> None:
    layer = Layer(device_for(build), "q4", 32, 512)
    with pytest.raises(RuntimeError, match="scratch"):
        layer.run(layer.inputs(9)[0], planned=1)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("build", builds(gpu=False))
def test_bits_depend_on_neither_batch_nor_threads(build: Build, kind: str) -> None:
    device = device_for(build)
    layer = Layer(device, kind, 104, 328, Options(norm="rms", bias=True, activation=SILU, gated=True))
    x, _ = layer.inputs(100)
    whole = layer.run(x)
    for threads in (1, 7, THREADS):
        device.open(0, threads)
        pieces = np.split(x, np.cumsum(range(1, 14)))
        assert_same_bits(np.concatenate([layer.run(piece) for piece in pieces]), whole)
