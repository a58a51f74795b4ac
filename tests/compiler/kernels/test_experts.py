"""experts() against float64, with the dequantized weights."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from llmc.compiler.kernels.signatures import EXPERTS
from llmc.compiler.kernels.sizes import ExpertsSize
from tests.compiler.kernels.harness import (
    THREADS,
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

EPS = 1e-5
KINDS = [*FORMATS, "fp4"]
TOKEN_COUNTS = (1, 2, 3, 16, 17, 64, 200)
CHECKED_TOKENS = 256  # of a larger batch, so many are compared with the reference, and the rest with their twins
MARGIN = 1e-5  # scores that are closer, and not equal, may be ranked either way
FLOAT16 = builds(("float16",))
CUDA = [Build("cuda", dtype).parameter() for dtype in ("float16", "bfloat16")]


@dataclass(frozen=True)
class Router:
    experts: int = 8
    top_k: int = 2
    sigmoid: bool = False
    normalized: bool = True
    biased: bool = False
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    own_scales: bool = False


@dataclass(frozen=True)
class Options:
    router: Router = Router()
    hidden: int = 128
    inner: int = 64
    up: str = "q4"
    down: str = ""  # like `up` if empty
    layer_norm: bool = False
    permuted: bool = False
    biases: bool = False
    activation: str = "silu"
    gated: bool = True
    limit: float = 0.0
    shared: str = ""  # "plain" or "gated"
    fused: bool = False  # the shared expert follows the others in their matrices
    residual: bool = False


ROUTERS = [
    Router(3, 1, normalized=False),
    Router(3, 3),
    Router(8, 2, normalized=False),
    Router(8, 2),
    Router(16, 1, sigmoid=True, normalized=False),
    Router(32, 8),
    Router(128, 8, own_scales=True),
    Router(33, 5, biased=True, scale=0.5),
    Router(60, 4, normalized=False, scale=2.0),
    Router(64, 6, sigmoid=True, biased=True, scale=2.5),
    Router(12, 3, sigmoid=True, groups=4, top_groups=1),
    Router(160, 6, normalized=False, groups=8, top_groups=3),
    Router(256, 8, sigmoid=True, biased=True, groups=8, top_groups=4, scale=2.5),
    Router(96, 7, sigmoid=True, biased=True, groups=32, top_groups=5),
    Router(512, 10),
    Router(100, 32, sigmoid=True),
]
VARIANTS = [
    Options(residual=True),
    Options(hidden=96, inner=96, biases=True, limit=0.7, residual=True),
    Options(hidden=200, inner=48, permuted=True, shared="plain"),
    Options(hidden=72, inner=96, gated=False, activation="gelu_tanh", biases=True, layer_norm=True),
    Options(hidden=320, inner=160, activation="gelu", shared="gated", residual=True),
    Options(hidden=8, inner=16, permuted=True, biases=True),
]
EVERYTHING = Options(Router(12, 4, biased=True), 136, 80, biases=True, shared="gated", residual=True)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def best(scores: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's best indices, the lower of equals first, and whether rounding could change that set."""
    order = np.argsort(-scores, 1, kind="stable")
    ranked = np.take_along_axis(scores, order, 1)
    distance = np.abs(ranked - ranked[:, count - 1, None])
    close = (distance > 0) & (distance <= MARGIN * np.abs(ranked[:, count - 1, None]))
    return order[:, :count], close.any(1)


def halves(rows: np.ndarray) -> np.ndarray:
    """The gate rows and the up rows."""
    return rows.reshape(len(rows), -1, 2, 16).transpose(2, 0, 1, 3).reshape(2, len(rows), -1)


class Layer:
    """A random layer, on the device and in numpy. Its inputs are a dict of arrays with a row for each token."""

    def __init__(self, device: Device, options: Options, code: int | None = None) -> None:
        self.device, self.options, self.router = device, options, options.router
        self.rng = rng = np.random.default_rng([options.hidden, options.inner, options.router.experts])
        self.matrices = experts = self.router.experts + options.fused
        hidden = options.hidden
        up_rows, down_rows = options.inner * (1 + options.gated), -(-hidden // 32) * 32
        self.up = random_matrix(device, rng, options.up, experts * up_rows, hidden, code)
        self.down = random_matrix(device, rng, options.down or options.up, experts * down_rows, options.inner, code)
        self.norm = {"weight": rng.uniform(0.5, 1.5, hidden).astype(np.float32), "bias": None, "eps": EPS}
        self.permutation = self.up_bias = self.down_bias = self.score_bias = None
        if options.layer_norm:
            self.norm["bias"] = rng.normal(0, 0.3, hidden).astype(np.float32)
        if options.permuted:
            columns = self.up.weights.shape[1]
            self.permutation = np.int32([np.resize(rng.permutation(hidden), columns) for _ in range(experts)])
        if options.biases:
            self.up_bias = rng.normal(0, 0.5, experts * up_rows).astype(np.float32)
            self.down_bias = rng.normal(0, 0.2, experts * down_rows).astype(np.float32)
        experts = self.router.experts
        self.expert_scales = np.linspace(0.5, 2, experts, dtype=np.float32) if self.router.own_scales else None
        if self.router.biased:  # some make a biased score negative
            self.score_bias = rng.normal(0, 0.3 if self.router.sigmoid else 1 / experts, experts).astype(np.float32)

    def inputs(self, tokens: int) -> dict[str, np.ndarray]:
        rng, options, shape = self.rng, self.options, (tokens, self.options.hidden)
        # The router's matrix is padded to whole vectors, with logits that must not win.
        logits = np.full((tokens, (self.router.experts + (options.shared == "gated") + 7) // 8 * 8), 50.0)
        used = self.router.experts + (options.shared == "gated")
        logits[:, :used] = rng.normal(0, 1, (tokens, used))
        inputs = {"x": rng.normal(0.3, 1, shape) * rng.uniform(0.2, 3, (tokens, 1)), "logits": logits}
        terms = {"shared": options.shared and not options.fused, "residual": options.residual}
        inputs |= {name: rng.normal(0, 1, shape) for name, given in terms.items() if given}
        return {name: array.astype(np.float32) for name, array in inputs.items()}

    def run(self, inputs: dict[str, np.ndarray], planned: int | None = None) -> np.ndarray:
        """`planned` is the token count that the scratch memory is sized for."""
        device, options, router, x = self.device, self.options, self.router, inputs["x"]
        shape = (self.up.weights.shape[1], self.down.weights.shape[1], self.up.bits, self.down.bits, options.permuted)
        top_k = router.top_k + options.fused
        size = ExpertsSize(planned or len(x), self.matrices, top_k, *shape, self.up.fp8 or self.down.fp8)
        with device.temporaries():
            scratch = device.empty((device.backend.experts_scratch(size, device.build.dtype),), np.uint8)
            out = device.empty(x.shape, np.float32)
            rule = {name: value for name, value in vars(router).items() if name not in ("biased", "own_scales")}
            rule |= {"expert_scales": self.expert_scales, "experts": self.matrices, "top_k": top_k}
            rule |= {"last_is_shared": options.fused, "shared_gated": options.shared == "gated"}
            device.run(
                EXPERTS,
                out,
                x=x,
                norm=self.norm,
                router=rule | {"logits": inputs["logits"], "score_bias": self.score_bias},
                permutation=self.permutation,
                up=self.up.arguments,
                up_bias=self.up_bias,
                activation=options.activation,
                gated=options.gated,
                limit=options.limit,
                down=self.down.arguments,
                down_bias=self.down_bias,
                shared=inputs.get("shared"),
                residual=inputs.get("residual"),
                scratch=scratch,
            )
            device.get(scratch)
            return device.get(out)

    def route(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The experts and their weights, both [tokens, top_k], and whether each token's choice is in doubt."""
        router = self.router
        logits = logits[:, : router.experts].astype(np.float64)
        scores = sigmoid(logits) if router.sigmoid else np.exp(logits - logits.max(1, keepdims=True))
        if not router.sigmoid:
            scores /= scores.sum(1, keepdims=True)
        biased = scores + (self.score_bias if router.biased else 0)
        grouped = biased.reshape(len(logits), router.groups, -1)
        groups, doubtful_groups = best(np.sort(grouped)[..., -2:].sum(-1), router.top_groups)
        eligible = (groups[..., None] == np.arange(router.groups)).any(1)
        chosen, doubtful = best(np.where(eligible[..., None], grouped, -np.inf).reshape(biased.shape), router.top_k)
        weights = np.take_along_axis(scores, chosen, 1)
        total = weights.sum(1, keepdims=True) if router.normalized else 1
        weights = weights * (self.expert_scales[chosen] if router.own_scales else 1)
        return chosen, weights / total * router.scale, doubtful | doubtful_groups

    def _product(self, name: str, expert: int, x: np.ndarray, variance: np.ndarray | float) -> tuple[np.ndarray, ...]:
        """One expert's product, and its variance: that of `x`, and what rounding the inputs and weights must add."""
        matrix, bias = getattr(self, name), getattr(self, f"{name}_bias")
        rows = len(matrix.weights) // self.matrices
        weights, rounding = matrix.weights[expert * rows : (expert + 1) * rows], precision(self.device.act) / 2
        variance = variance + (rounding * x) ** 2
        if self.device.is_cpu and matrix.bits and not matrix.fp8:
            padded = np.pad(np.abs(x), ((0, 0), (0, -x.shape[1] % 32)))
            variance += (padded.reshape(len(x), -1, 32).max(-1).repeat(32, 1)[:, : x.shape[1]] / 127) ** 2 / 12
        weights = weights[:, : x.shape[1]]
        result = x @ weights.T + (0 if bias is None else bias[expert * rows : (expert + 1) * rows])
        return result, variance @ np.square(weights).T + (rounding * result) ** 2

    def _expert(self, expert: int, x: np.ndarray) -> tuple[np.ndarray, ...]:
        options = self.options
        inner, variance = self._product("up", expert, x[:, self.permutation[expert]] if options.permuted else x, 0.0)
        up, up_variance = np.ones(1), np.zeros(1)
        if options.gated:
            (inner, up), (variance, up_variance) = halves(inner), halves(variance)
        if options.limit:
            gate, up = np.minimum(inner, options.limit), np.clip(up, -options.limit, options.limit) + 1
            gate *= sigmoid(1.702 * gate)
        else:
            gate = activate(inner, options.activation)
        variance = 1.2**2 * variance * (up**2 + up_variance) + gate**2 * up_variance  # no slope is steeper than 1.2
        return tuple(array[:, : options.hidden] for array in self._product("down", expert, gate * up, variance))

    def check(self, inputs: dict[str, np.ndarray], copies: np.ndarray | None = None, alike: int = 1) -> None:
        """Allows six standard deviations. With `copies`, the device gets those rows of the inputs.

        Up to `alike` terms of a product are equal, and so round the same way.
        """
        chosen, weights, doubtful = self.route(inputs["logits"])
        x = normed(inputs["x"], **self.norm)
        gate = np.ones((len(x), 1))
        if self.options.shared == "gated":
            gate = sigmoid(inputs["logits"][:, self.router.experts, None].astype(np.float64))
        if self.options.fused:
            chosen, weights = np.c_[chosen, np.full(len(x), self.router.experts)], np.c_[weights, gate]
        expected, variance, deviation = np.zeros((3, *x.shape))
        for expert in np.unique(chosen):
            tokens, places = np.nonzero(chosen == expert)
            term, term_variance = self._expert(expert, x[tokens])
            expected[tokens] += weights[tokens, places, None] * term
            variance[tokens] += weights[tokens, places, None] ** 2 * term_variance
            deviation[tokens] += np.abs(weights[tokens, places, None] * term)
        for term in (gate * inputs.get("shared", 0), inputs.get("residual", 0)):
            expected, deviation = expected + term, deviation + np.abs(term)
        allowed = 6 * np.sqrt(alike * variance) + precision(np.dtype("float32")) * deviation + 1e-9
        allowed[doubtful] = np.inf
        assert doubtful.sum() <= 1 + len(x) // 20
        rows = slice(None) if copies is None else copies
        actual = self.run({name: array[rows] for name, array in inputs.items()})
        assert_within(actual, expected[rows], allowed[rows], (len(actual), self.options))

    def check_counts(self, counts: tuple[int, ...], favourites: bool = False) -> None:
        """With `favourites`, every token picks the same experts."""
        for tokens in counts:
            inputs = self.inputs(min(tokens, CHECKED_TOKENS))
            if favourites:
                inputs["logits"][:, self.rng.permutation(self.router.experts)[: self.router.top_k]] += 12
            self.check(inputs, self.rng.integers(0, CHECKED_TOKENS, tokens) if tokens > CHECKED_TOKENS else None)


@pytest.mark.parametrize("router", ROUTERS, ids=lambda router: f"{router.top_k}of{router.experts}")
@pytest.mark.parametrize("build", FLOAT16)
def test_routers(build: Build, router: Router) -> None:
    layer = Layer(device_for(build), Options(router, 64, 32, "plain"))
    layer.check_counts((1, 3, 17, 70))
    for tokens in (1, 40):
        below_zero, tied, equal = (layer.inputs(tokens) for _ in range(3))
        below_zero["logits"][:, : router.experts] -= 9
        layer.check(below_zero)
        tied["logits"] = tied["logits"].round()  # which gives -0 too
        layer.check(tied)
        equal["logits"][:] = 0
        layer.check(equal)


@pytest.mark.parametrize(
    ("router", "shared"), [(Router(256, 8), "gated"), (Router(128, 31), "gated"), (ROUTERS[12], "plain")]
)
@pytest.mark.parametrize("build", FLOAT16)
def test_a_shared_expert_among_the_others(build: Build, router: Router, shared: str) -> None:
    Layer(device_for(build), Options(router, shared=shared, fused=True, residual=True)).check_counts(TOKEN_COUNTS)


@pytest.mark.parametrize("build", FLOAT16)
def test_logits_whose_exponentials_overflow(build: Build) -> None:
    layer = Layer(device_for(build), Options(Router(20, 3), 64, 32, "plain"))
    inputs = layer.inputs(20)
    inputs["logits"] += np.linspace(-300, 300, 20, dtype=np.float32)[:, None]
    layer.check(inputs)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("build", builds())
def test_formats_widths_and_options(build: Build, kind: str) -> None:
    for index, options in enumerate(VARIANTS):
        counts = TOKEN_COUNTS if index < 2 or build.arch == "cuda" else (1, 3, 40)
        Layer(device_for(build), replace(options, up=kind)).check_counts(counts)


@pytest.mark.parametrize(
    ("up", "down"), [("q4", "q8"), ("q4-zeros", "plain"), ("plain", "q4"), ("fp4", "q8-zeros"), ("q8", "fp4")]
)
@pytest.mark.parametrize("build", FLOAT16)
def test_up_and_down_in_different_formats(build: Build, up: str, down: str) -> None:
    Layer(device_for(build), replace(EVERYTHING, up=up, down=down)).check_counts(TOKEN_COUNTS)


@pytest.mark.parametrize("kind", ["q4", "fp4", "plain"])
@pytest.mark.parametrize("build", FLOAT16)
def test_every_token_picks_the_same_experts(build: Build, kind: str) -> None:
    """The scratch memory is the planned one, and most experts get no token."""
    for router in (Router(3, 1), Router(40, 4)):
        layer = Layer(device_for(build), Options(router, 96, 48, kind, residual=True))
        layer.check_counts((2, 16, 17, 200, 2100), favourites=True)


@pytest.mark.parametrize("build", FLOAT16)
def test_an_expert_that_no_token_picks_is_not_read(build: Build) -> None:
    layer = Layer(device_for(build), Options(Router(5, 2), biases=True))
    for expert in (0, 3):
        layer.up_bias.reshape(5, -1)[expert] = layer.down_bias.reshape(5, -1)[expert] = np.nan
    for tokens in TOKEN_COUNTS:
        inputs = layer.inputs(tokens)
        inputs["logits"][:, [0, 3]] -= 20
        layer.check(inputs)


@pytest.mark.parametrize("kind", ["q4", "fp4"])
@pytest.mark.parametrize("build", FLOAT16)
def test_long_rows(build: Build, kind: str) -> None:
    for hidden, inner in ((2880, 96), (96, 2880)):
        layer = Layer(device_for(build), Options(Router(3, 2), hidden, inner, kind, biases=True, limit=7.0))
        layer.check_counts((1, 3, 130))


@pytest.mark.parametrize(
    "options",
    [
        Options(Router(10, 8), 2048, 768, residual=True),  # Qwen3-30B-A3B, with fewer experts, as all of these
        Options(Router(10, 8), 2048, 768, "q4-zeros", shared="gated"),
        Options(Router(10, 8), 2048, 512, shared="gated", fused=True, residual=True),  # Qwen3.5-35B-A3B
        Options(Router(12, 8), 1024, 512, residual=True),  # Granite 3.1 1B
        Options(Router(4, 3), 1024, 512, "plain"),
        Options(Router(4, 3), 1024, 512, "q8", permuted=True),
        Options(Router(3, 2), 2880, 2880, "fp4", biases=True, limit=7.0, residual=True),  # gpt-oss
        Options(Router(128, 8), 256, 128, residual=True),
        Options(Router(512, 10), 128, 64, shared="gated"),
    ],
    ids=lambda options: f"{options.router.experts}x{options.hidden}x{options.inner}-{options.up}",
)
@pytest.mark.parametrize("build", CUDA)
def test_real_sizes(build: Build, options: Options) -> None:
    layer = Layer(device_for(build), options)
    layer.check_counts((*TOKEN_COUNTS, 3000))
    layer.check_counts((16, 2048), favourites=True)


@pytest.mark.parametrize(("kind", "code"), [("fp4", 7), ("fp4", 15), ("q4", 15), ("q8", 255)])
@pytest.mark.parametrize("build", FLOAT16)
def test_extreme_codes_do_not_overflow(build: Build, kind: str, code: int) -> None:
    layer = Layer(device_for(build), Options(up=kind, gated=False, activation=""), code)
    layer.norm["weight"][:] = 1
    for tokens in (1, 20):
        inputs = layer.inputs(tokens)
        inputs["x"][:] = layer.rng.choice([-1, 1], (tokens, 1))
        layer.check(inputs, alike=32)


@pytest.mark.parametrize("router", [Router(), ROUTERS[11]], ids=["softmax", "groups"])
@pytest.mark.parametrize("build", FLOAT16)
def test_a_token_that_is_not_finite_spoils_no_other(build: Build, router: Router) -> None:
    layer = Layer(device_for(build), Options(router, 64, 32))
    for tokens in (8, 100):
        inputs = layer.inputs(tokens)
        clean, logits = layer.run(inputs), inputs["logits"]
        inputs["x"][1] = logits[1] = logits[2, ::3] = np.nan
        logits[3], logits[4, 1::2], inputs["x"][5, 7] = -np.inf, np.inf, np.inf
        out, others = layer.run(inputs), [0, *range(6, tokens)]
        assert not np.isfinite(out[[1, 5]]).any()
        assert_same_bits(out[others], clean[others])
        for token in range(1, 6):  # alone too, such a token must take experts that exist
            assert layer.run({name: array[[token]] for name, array in inputs.items()}).shape == (1, 64)


@pytest.mark.parametrize("kind", ["q4", "plain"])
@pytest.mark.parametrize("build", FLOAT16)
def test_scratch_for_many_tokens_serves_fewer(build: Build, kind: str) -> None:
    layer = Layer(device_for(build), replace(EVERYTHING, up=kind))
    for tokens in TOKEN_COUNTS:
        inputs = layer.inputs(tokens)
        assert_same_bits(layer.run(inputs, planned=max(TOKEN_COUNTS)), layer.run(inputs))


@pytest.mark.parametrize("build", builds(("float16",), gpu=False))
def test_too_little_scratch_is_an_error(build: Build) -> None:
    layer = Layer(device_for(build), Options())
    with pytest.raises(RuntimeError, match="scratch"):
        layer.run(layer.inputs(30), planned=1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("build", builds(("float16",), gpu=False))
def test_bits_depend_on_neither_batch_nor_threads(build: Build, kind: str) -> None:
    device = device_for(build)
    layer = Layer(device, replace(EVERYTHING, up=kind, permuted=kind == "q4-zeros"))
    inputs = layer.inputs(200)
    whole = layer.run(inputs)
    for threads in (1, 7, THREADS):
        device.open(0, threads)
        pieces = np.split(np.arange(200), np.cumsum(range(1, 14)))
        outputs = [layer.run({name: array[piece] for name, array in inputs.items()}) for piece in pieces]
        assert_same_bits(np.concatenate(outputs), whole)
