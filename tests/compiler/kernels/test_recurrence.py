"""The operations of recurrent layers, against float64: outputs, states between steps, snapshots and drafts."""

from typing import NamedTuple

import numpy as np
import pytest
import tvm_ffi

from llmc.abi import CONV_TAPS, PAGE_TOKENS, journal_floats, state_floats
from llmc.compiler.kernels.signatures import GROUP_NORM, RECURRENCE, SHORT_CONV, SIGMOID_GATE
from llmc.compiler.kernels.sizes import RecurrenceSize
from tests.compiler.kernels.harness import assert_same_bits, assert_within, builds, device_for, normed, precision

SLOTS, LAYERS, LAYER = 7, 2, 1


def silu(x):
    return x / (1 + np.exp(-x))


def convolved(x, weight, bias):
    padded = np.pad(x, ((len(weight) - 1, 0), (0, 0)))
    return sum(padded[tap : tap + len(x)] * weight[tap] for tap in range(len(weight))) + (0 if bias is None else bias)


class Recurrent(NamedTuple):
    delta_rule: bool
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int

    @property
    def channels(self):
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def width(self):
        return self.channels + self.heads * self.value_dim + (1 + self.delta_rule) * -(-self.heads // 8) * 8

    def weights(self, rng):
        def normal(*shape):
            return rng.normal(size=shape).astype(np.float32)

        # From heads that remember hundreds of tokens to heads that forget at once.
        a_log = np.linspace(-6, 3, self.heads, dtype=np.float32)
        shared = {"conv_weight": normal(CONV_TAPS, self.channels) / 2, "a_log": a_log, "dt_bias": normal(self.heads)}
        if self.delta_rule:
            return shared | {"norm": {"weight": normal(self.value_dim), "eps": 1e-6}}
        return shared | {"conv_bias": normal(self.channels), "skip": normal(self.heads), "dt_min": 0.1, "dt_max": 2.0}

    def run(self, device, tokens, **arguments):
        out = device.empty((tokens, self.heads * self.value_dim), device.act if self.delta_rule else np.float32)
        scratch = device.backend.recurrence_scratch(RecurrenceSize(tokens, self.heads, self.channels))
        arguments |= {"key_heads": self.key_heads, "delta_rule": self.delta_rule}
        device.run(RECURRENCE, out, scratch=device.empty((scratch + 1,), np.uint8), **arguments)
        return device.get(out)

    def expected(self, text, weights):
        tokens, heads, keys = len(text), self.heads, self.key_heads * self.key_dim
        inputs, z, gates = np.split(text, [self.channels, self.channels + heads * self.value_dim], 1)
        q, k, v = np.split(
            silu(convolved(inputs, weights["conv_weight"], weights.get("conv_bias"))), [keys, 2 * keys], 1
        )
        q, k = (x.reshape(tokens, self.key_heads, -1).repeat(heads // self.key_heads, 1) for x in (q, k))
        v, dt = v.reshape(tokens, heads, -1), np.logaddexp(0, gates[:, :heads] + weights["dt_bias"])
        if self.delta_rule:
            q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
            q, strength = q * self.key_dim**-0.5, 1 / (1 + np.exp(-np.split(gates, 2, 1)[1][:, :heads]))
        else:
            strength = dt = dt.clip(weights["dt_min"], weights["dt_max"])
        state, out = np.zeros((heads, self.key_dim, self.value_dim)), np.empty_like(v)
        for t in range(tokens):
            state *= np.exp(-np.exp(weights["a_log"].astype(np.float64)) * dt[t])[:, None, None]
            update = v[t] - (k[t, :, None] @ state)[:, 0] if self.delta_rule else v[t]
            state += k[t, :, :, None] * (strength[t, :, None] * update)[:, None]
            out[t] = (q[t, :, None] @ state)[:, 0]
        out = (
            normed(out, weights["norm"]["weight"], None, 1e-6)
            if self.delta_rule
            else out + weights["skip"][:, None] * v
        )
        return out.reshape(tokens, -1) * silu(z)


class ShortConv(NamedTuple):
    value_dim: int
    taps: int
    heads: int = 1
    key_dim: int = 0

    @property
    def width(self):
        return 3 * self.value_dim

    def weights(self, rng):
        values = rng.normal(size=(self.taps + 1, self.value_dim)).astype(np.float32)
        return {"weight": values[1:], "bias": values[0] if self.taps == CONV_TAPS else None}

    def run(self, device, tokens, **arguments):
        out = device.empty((tokens, self.value_dim), device.act)
        device.run(SHORT_CONV, out, taps=self.taps, **arguments)
        return device.get(out)

    def expected(self, text, weights):
        b, c, x = np.split(text, 3, 1)
        return c * convolved(b * x, weights["weight"], weights["bias"])


MIXERS = {
    "qwen3.5": Recurrent(True, 2, 6, 128, 128),
    "small delta": Recurrent(True, 3, 3, 32, 48),
    "granite": Recurrent(False, 1, 19, 128, 64),
    "odd mamba": Recurrent(False, 2, 4, 64, 80),
    "lfm2": ShortConv(304, 3),
    "four taps": ShortConv(32, 4),
}


class Piece(NamedTuple):
    """Tokens `start` to `end` of a text, in one step."""

    text: int
    start: int
    end: int
    source: int
    target: int
    snapshots: tuple[tuple[int, int], ...] = ()  # (tokens before it, slot)


class Layer:
    """A mixer with its weights, and slots that start full of NaN."""

    def __init__(self, build, name, lengths):
        self.device, self.mixer, rng = device_for(build), MIXERS[name], np.random.default_rng(0)
        self.weights, sizes = self.mixer.weights(rng), (self.mixer.key_dim, self.mixer.value_dim)
        self.texts = [rng.normal(size=(length, self.mixer.width)).astype(self.device.act) for length in lengths]
        self.states = {
            "data": self.device.empty((LAYERS, SLOTS, self.mixer.heads, state_floats(*sizes)), np.float32),
            "journal": self.device.empty((LAYERS, 64, self.mixer.heads, journal_floats(*sizes)), np.float32),
            "layer": LAYER,
            "key_dim": sizes[0],
            "value_dim": sizes[1],
        }

    def step(self, *pieces, padding=0):
        """Runs and checks them, and gives each one's output."""
        rows = [self.texts[piece.text][piece.start : piece.end] for piece in pieces]
        firsts = np.cumsum([0, *map(len, rows)])
        tokens = int(firsts[-1]) + padding
        slots, sequences = np.full(tokens, -1, np.int32), np.zeros((len(pieces) + padding, 4), np.int32)
        for index, piece in enumerate(pieces):
            sequences[index] = firsts[index], piece.end - piece.start, piece.end, 2 * index
            for before, slot in piece.snapshots:
                assert before % PAGE_TOKENS == 0
                slots[firsts[index] + before - 1 - piece.start] = slot
        batch = {"positions": np.zeros(tokens, np.int32), "slots": slots, "tree_masks": np.zeros((tokens, 2), np.int32)}
        batch |= {"sequence": sequences, "pages": np.int32([(piece.source, piece.target) for piece in pieces])}
        projected = np.concatenate([*rows, np.full((padding, self.mixer.width), np.nan, self.device.act)])
        out = self.mixer.run(self.device, tokens, projected=projected, batch=batch, states=self.states, **self.weights)
        outputs = np.split(out, firsts[1:])[:-1]
        for piece, output in zip(pieces, outputs, strict=True):
            self._check(piece, output)
        return outputs

    def replay(self, *replays):
        """Each is (first token, count, source, target)."""
        data, journal, _, key_dim, value_dim = self.states.values()
        self.device.replay_states(data, journal, key_dim, value_dim, tvm_ffi.from_dlpack(np.int32(replays)))

    def _check(self, piece, output):
        text = self.texts[piece.text][: piece.end].astype(np.float64)
        expected = self.mixer.expected(text, self.weights)[piece.start :]
        # Sums cancel, so an error is measured against its token's largest output too. TF32 is as fine as float16.
        largest = np.abs(expected).max(1, keepdims=True)
        inner = 5e-5 if self.device.act == np.float32 else 5e-3
        assert_within(output, expected, precision(output.dtype) * np.abs(expected) + inner * largest, piece)


@pytest.mark.parametrize("name", MIXERS)
@pytest.mark.parametrize("build", builds())
def test_texts_go_on_across_steps_of_every_kind(build, name):
    layer, done = Layer(build, name, (310, 90, 40, 6)), [0] * 4
    for counts, padding in (
        ((1, 0, 0, 0), 0),
        ((150, 2, 0, 0), 0),  # a prompt, and a start that is shorter than the convolution
        ((1, 1, 1, 0), 1),
        ((9, 70, 8, 1), 0),  # on a GPU, both kernels in one step
        ((1, 1, 1, 1), 0),
        ((20, 3, 17, 2), 6),
        ((128, 0, 13, 1), 0),
    ):
        pieces = [Piece(n, done[n], done[n] + c, n if done[n] else -1, n) for n, c in enumerate(counts) if c]
        layer.step(*pieces, padding=padding)
        done = [before + count for before, count in zip(done, counts, strict=True)]
    assert np.isnan(layer.device.get(layer.states["data"])[1 - LAYER]).all()


@pytest.mark.parametrize("name", MIXERS)
@pytest.mark.parametrize("build", builds(("float16",)))
def test_a_snapshot_resumes_its_text_any_number_of_times(build, name):
    layer = Layer(build, name, (150,))
    layer.step(Piece(0, 0, 15, -1, 0))
    layer.step(Piece(0, 15, 111, 0, 0, ((16, 3), (96, 4))))
    layer.step(Piece(0, 111, 112, 0, 0, ((112, 5),)))
    layer.step(Piece(0, 112, 130, 0, 0, ((128, 6),)))
    for _ in range(2):
        layer.step(Piece(0, 16, 90, 3, 0), Piece(0, 96, 97, 4, 1), Piece(0, 96, 120, 4, 2))
        layer.step(Piece(0, 112, 114, 5, 0), Piece(0, 128, 150, 6, 1), Piece(0, 120, 121, 2, 2))


@pytest.mark.parametrize("name", MIXERS)
@pytest.mark.parametrize("build", builds(("float16",)))
def test_only_the_accepted_draft_tokens_reach_the_state(build, name):
    layer = Layer(build, name, (40, 40, 40, 40))
    layer.step(Piece(0, 0, 15, -1, 0), Piece(1, 0, 20, -1, 1, ((16, 5),)), Piece(2, 0, 3, -1, 2))
    drafts = Piece(0, 15, 27, 0, -1, ((16, 4),)), Piece(1, 16, 20, 5, -1), Piece(2, 3, 4, 2, 2), Piece(3, 0, 5, -1, -1)
    layer.step(*drafts, padding=2)
    layer.replay((0, 7, 0, 0), (12, 1, 5, 1), (17, 2, -1, 3))
    layer.step(*(Piece(n, start, start + 3, n, n) for n, start in enumerate((22, 17, 4, 2))), Piece(0, 16, 18, 4, 6))


@pytest.mark.parametrize("name", MIXERS)
@pytest.mark.parametrize("build", builds(("float16",), gpu=False))
def test_the_cpu_gives_the_same_bits_however_a_text_is_cut(build, name):
    layer = Layer(build, name, (80, 9))
    (whole,) = layer.step(Piece(0, 0, 80, -1, 0))
    parts = [layer.step(Piece(1, 0, 9, -1, 2), Piece(0, 0, 1, -1, 1))[1], *layer.step(Piece(0, 1, 38, 1, 1))]
    parts.append(layer.step(Piece(0, 38, 50, 1, -1))[0][:5])
    layer.replay((0, 5, 1, 1))
    assert_same_bits(np.concatenate([*parts, *layer.step(Piece(0, 43, 80, 1, 1))]), whole)


@pytest.mark.parametrize("build", builds())
def test_gates_and_group_norms(build):
    device, rng = device_for(build), np.random.default_rng(0)

    def check(op, expected, **arguments):
        out = device.empty(expected.shape, device.act)
        device.run(op, out, **arguments)
        assert_within(device.get(out), expected, precision(device.act) * np.abs(expected) + 1e-6)

    for tokens, groups, width in ((1, 1, 3072), (37, 3, 80)):
        x, gate = rng.normal(0, 3, (2, tokens, groups * width + 8)).astype(device.act)
        check(SIGMOID_GATE, x.astype(np.float64) / (1 + np.exp(-gate.astype(np.float64))), x=x, gate=gate)
        x, weight = rng.normal(size=(tokens, groups * width)).astype(np.float32), rng.normal(size=(groups, width))
        shared = {"x": x, "norm": {"weight": weight.astype(np.float32), "eps": 0.01}}
        expected = normed(x.reshape(tokens, groups, width), weight, None, 0.01).reshape(x.shape)
        check(GROUP_NORM, expected, groups=groups, group_width=width, **shared)
        squares = rng.uniform(1, 9, (tokens, 12)).astype(np.float32)  # of three ranks; this one shares with the next
        expected = x * weight.ravel() / np.sqrt(squares[:, :8].sum(1, keepdims=True) / 50 + 0.01)
        check(GROUP_NORM, expected, groups=1, group_width=50, squares=squares, ranks=3, sharers=2, **shared)
