"""linear() with LoRA adapters, against float64."""

from array import array

import numpy as np
import pytest

from llmc.abi import LORA_LINE, MAX_LORA_SLOTS
from llmc.adapters import Factors
from llmc.compiler.kernels.signatures import LINEAR
from llmc.compiler.kernels.sizes import LinearSize, LoraSize
from llmc.metadata import PADDING, round_up
from llmc.runtime.messages.lora_groups import pack_lora_groups
from llmc.runtime.messages.step import SamplingParams, Span
from llmc.runtime.worker.adapters import lay_out
from tests.compiler.kernels.harness import (
    activate,
    assert_same_bits,
    assert_within,
    builds,
    device_for,
    normed,
    precision,
)
from tests.compiler.kernels.matrices import random_matrix

SLOTS, EPS = 3, 1e-5


class Adapted:
    """A matrix with an adapter in each slot. `segment` is that of each row."""

    def __init__(self, device, kind, width, segment, rank, norm="", gated=False):
        self.device, self.width, self.rank, self.gated = device, width, rank, gated
        self.rng = rng = np.random.default_rng([width, rank])
        self.matrix, self.segments = random_matrix(device, rng, kind, len(segment), width), int(segment.max()) + 1
        self.norm = {"weight": rng.uniform(0.5, 1.5, width).astype(np.float32), "eps": EPS} if norm else {}
        self.norm |= {"bias": rng.normal(0, 0.3, width).astype(np.float32)} if norm == "layer" else {}
        self.rows, self.outputs = len(self.matrix.weights), len(segment) // (1 + gated)
        places = [_padded(len(segment), 32), _padded(width, 64)]
        self.changes, blocks = [], []
        for own_rank in (rank, 3, rank - 8):
            a = rng.normal(0, width**-0.5, (self.segments, own_rank, width)).astype(device.stored)
            b = rng.normal(0, 2 * own_rank**-0.5, (len(segment), own_rank)).astype(device.stored)
            self.changes.append((a.astype(np.float64), b.astype(np.float64), segment))
            block = lay_out(Factors(a, b, segment), *places, self.segments, rank, "cpu" if device.is_cpu else "cuda")
            lines = -(-len(block) // LORA_LINE)
            blocks.append(b"\xff" * LORA_LINE + block.ljust(lines * LORA_LINE, b"\0") + b"\xff" * 5 * LORA_LINE)
        self.slots = device.put(np.frombuffer(b"".join(blocks), np.uint8).reshape(SLOTS, -1, LORA_LINE))

    def inputs(self, tokens):
        """Before a norm, some are beyond float16's range."""
        sizes = self.rng.choice([0.01, 1, 1e5] if self.norm else [0.3, 1], (tokens, 1))
        x = self.rng.normal(0.3, 1, (tokens, self.width)) * sizes
        return x.astype(np.float32 if self.norm else self.device.act)

    def run(self, x, adapters):
        device, dtype, tokens = self.device, self.device.build.dtype, len(x)
        spans = [Span(0, [0], 0, array("i"), SamplingParams(), adapter=int(slot)) for slot in adapters]
        groups = np.array(pack_lora_groups(spans, tokens, SLOTS), np.int32)
        size = LinearSize(tokens, *self.matrix.weights.shape, self.width, self.matrix.bits)
        extra = device.backend.lora_scratch(LoraSize(tokens, self.rows, self.width, self.segments * self.rank), dtype)
        lora = {"line": 1, "next_lines": 5, "rank": self.rank, "segments": self.segments}
        with device.temporaries():
            scratch = device.empty((device.backend.linear_scratch(size, dtype) + extra,), np.uint8)
            out = device.empty((tokens, self.outputs), device.act if self.gated else np.float32)
            device.run(
                LINEAR,
                out,
                x=x,
                norm=self.norm,
                weight=self.matrix.arguments,
                lora=lora | {"weights": self.slots, "groups": groups},
                activation="silu" if self.gated else None,
                gated=self.gated,
                residual=None if self.gated else np.ones(out.shape, np.float32),
                float_out=not self.gated,
                scratch=scratch,
            )
            return device.get(out)

    def check(self, tokens):
        x, adapters = self.inputs(tokens), self.rng.integers(-1 if tokens > 1 else 0, SLOTS, tokens)
        seen = normed(x, self.norm.get("weight"), self.norm.get("bias"), EPS)
        expected = (seen @ self.matrix.weights[:, : self.width].T)[:, : self.outputs * (1 + self.gated)]
        for slot, (a, b, segment) in enumerate(self.changes):
            own = adapters == slot
            for number in range(self.segments):
                expected[np.ix_(own, segment == number)] += seen[own] @ a[number].T @ b[segment == number].T
        allowed = 8 * precision(self.device.act) * expected.std(1, keepdims=True)
        if self.gated:
            gate, up = expected.reshape(tokens, -1, 2, 16).transpose(2, 0, 1, 3).reshape(2, tokens, -1)
            expected, allowed = activate(gate, "silu") * up, 1.2 * allowed * (np.abs(gate) + np.abs(up) + allowed)
        else:
            expected += 1
        assert_within(self.run(x, adapters), expected, allowed, (tokens, self.width, self.rank))


def _padded(length, multiple):
    return np.pad(np.arange(length), (0, round_up(length, multiple) - length), constant_values=PADDING)


def _segments(*lengths):
    return np.repeat(np.arange(len(lengths), dtype=np.uint8), lengths)


def _alternating(rows):
    return (np.arange(rows) // 16 % 2).astype(np.uint8)


@pytest.mark.parametrize("build", builds())
def test_each_token_gets_its_own_adapter(build):
    device = device_for(build)
    for layer in (
        Adapted(device, "plain", 72, _segments(40, 8, 24), 16, "rms"),
        Adapted(device, "plain", 2120, _segments(1064), 48),
        Adapted(device, "plain", 1096, _alternating(96), 32, "layer", gated=True),
    ):
        for tokens in (1, 5, 16, 37, 130):
            layer.check(tokens)


@pytest.mark.parametrize("build", [one for one in builds(("float16",)) if one.values[0].arch == "cuda"])
def test_every_product_of_a_gpu_takes_the_term(build):
    """Sizes that reach the TMA kernels, and split-K at its limit."""
    device = device_for(build)
    for layer in (
        Adapted(device, "q4", 2048, _segments(1024, 256, 256), 16, "rms"),
        Adapted(device, "q4", 2048, _alternating(2560), 16, "rms", gated=True),
        Adapted(device, "q4", 17408, _segments(256), 16),
        Adapted(device, "q4", 256, _segments(32, 32, 32, 32), 256),
    ):
        for tokens in (2, 16, 48, 300, 1100):
            layer.check(tokens)


@pytest.mark.parametrize("build", builds(("float16",), gpu=False))
def test_a_token_has_the_same_bits_beside_any_others(build):
    layer = Adapted(device_for(build), "q4", 136, _segments(40, 8, 24), 16, "rms")
    x, adapters = layer.inputs(45), layer.rng.integers(-1, SLOTS, 45)
    alone = [layer.run(x[token : token + 1], adapters[token : token + 1]) for token in range(len(x))]
    assert_same_bits(layer.run(x, adapters), np.concatenate(alone))


def test_groups_hold_every_token_once():
    rng = np.random.default_rng(0)
    for _ in range(200):
        slots, counts = int(rng.choice([1, 3, MAX_LORA_SLOTS])), rng.choice([1, 1, 16, 17, 40], rng.integers(1, 30))
        adapters, padding = rng.integers(-1, slots, len(counts)), int(rng.integers(3))
        spans = [
            Span(0, [0] * count, 0, array("i"), SamplingParams(), adapter=int(slot))
            for count, slot in zip(counts, adapters, strict=True)
        ]
        wanted = [*np.repeat(adapters, counts), *[-1] * padding]
        groups = np.array(pack_lora_groups(spans, len(wanted), slots)).reshape(-1, 17)
        found = sorted((token, slot) for slot, *tokens in groups for token in tokens if token >= 0)
        assert found == list(enumerate(wanted))
        assert sorted(groups[:, 1] < 0) == list(groups[:, 1] < 0)
