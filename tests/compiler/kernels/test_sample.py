"""sample() against a reference that sorts, in float64, with the same noise."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pytest

from llmc.compiler.kernels.signatures import SAMPLE
from llmc.compiler.kernels.sizes import SampleSize
from tests.compiler.kernels.harness import Build, Device, builds, device_for

BUILDS = builds(("float16",))
IN_PROMPT = 1 << 31
UNWRITTEN = -1
SAMPLED = np.dtype([("token", "i4"), ("logprob", "f4"), ("top", [("token", "i4"), ("logprob", "f4")], 20)])


@dataclass(frozen=True)
class Row:
    samples: bool = True  # in the seat of its own number
    target: int = -1
    key: tuple[int, int] = (1, 2)
    position: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence: float = 0.0
    frequency: float = 0.0
    repetition: float = 1.0
    bias: tuple[tuple[int, float], ...] = ()
    allowed: tuple[int, ...] | None = None
    top_logprobs: int = -1


class Result(NamedTuple):
    samples: np.ndarray
    counts: np.ndarray
    last_tokens: np.ndarray


def run(
    device: Device,
    logits: np.ndarray,
    rows: list[Row],
    usable: int | None = None,
    softcap: float = 0.0,
    counts: np.ndarray | None = None,
) -> Result:
    vocab = logits.shape[1]
    stride = -(-vocab // 32) * 32
    padding = ((0, 0), (0, stride - vocab))
    words, extras = np.zeros((len(rows), 16), np.int32), [0]
    for seq_index, row in enumerate(rows):
        bias_start = len(extras)
        extras += [word for token, amount in row.bias for word in (token, np.float32(amount).view(np.int32))]
        mask_start = -1 if row.allowed is None else len(extras)
        if row.allowed is not None:
            extras += list(np.packbits(np.isin(np.arange(stride), row.allowed), bitorder="little").view(np.int32))
        words[seq_index, :7] = (seq_index if row.samples else -1, row.target, *row.key, row.position, 0, row.top_k)
        floats = (row.temperature, row.top_p, row.min_p, row.presence, row.frequency, row.repetition)
        words.view(np.float32)[seq_index, [5, 7, 8, 9, 10, 11]] = floats
        words[seq_index, 12:] = (bias_start, len(row.bias), mask_start, row.top_logprobs)
    seen = device.put(np.pad(np.zeros(logits.shape, np.uint32) if counts is None else counts, padding))
    last_tokens, out = device.empty((len(rows),), np.int32), device.empty((len(rows), 42), np.int32)
    scratch = device.empty((device.backend.sample_scratch(SampleSize(len(rows), stride)),), np.uint8)
    padded = np.pad(logits.astype(np.float32), padding, constant_values=np.nan)
    device.run(
        SAMPLE,
        out,
        logits=padded,
        vocab=vocab,
        usable=usable or vocab,
        softcap=softcap,
        row=words,
        extras=np.int32(extras),
        counts=seen,
        last_tokens=last_tokens,
        scratch=scratch,
    )
    device.get(scratch)
    return Result(device.get(out).view(SAMPLED)[:, 0], device.get(seen)[:, :vocab], device.get(last_tokens))


def mix(x: np.ndarray) -> np.ndarray:
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def gumbel(row: Row, vocab: int) -> np.ndarray:
    first = mix(np.uint32([row.key[0]]) + mix(np.uint32([row.position]) + np.uint32(0x9E3779B9)))
    second = mix(np.uint32([row.key[1]]) ^ first)
    bits = mix(mix(np.arange(vocab, dtype=np.uint32) ^ first) + second) >> 1
    return -np.log(-np.log1p(-(bits + 0.5) / 2**31))


def reference(logits: np.ndarray, row: Row, counts: np.ndarray | None = None) -> int:
    x = logits.astype(np.float64)
    if counts is not None:
        x = np.where(counts > 0, np.where(x > 0, x / row.repetition, x * row.repetition), x)
        times = counts % IN_PROMPT
        x -= (times > 0) * row.presence + times * row.frequency
    for token, amount in row.bias:
        x[token] += amount
    if row.allowed is not None:
        x[~np.isin(np.arange(len(x)), row.allowed)] = -np.inf
    if not row.temperature:
        return int(x.argmax())
    x = (x - x.max()) / row.temperature
    if 0 < row.top_k < len(x):
        x[x < np.sort(x)[-row.top_k]] = -np.inf
    order = np.sort(x)[::-1]
    shares = np.concatenate([[0], np.cumsum(np.exp(order))])
    likelier = shares[np.searchsorted(-order, -x)] / shares[-1]
    kept = (x == 0) | (((likelier < row.top_p) | (row.top_p == 1)) & (np.exp(x) >= row.min_p))
    return int(np.where(kept, x + gumbel(row, len(x)), -np.inf).argmax())


def varied(row: Row, count: int) -> list[Row]:
    return [replace(row, key=(index * 7919, index % 3), position=index // 2) for index in range(count)]


@pytest.mark.parametrize("build", BUILDS)
def test_greedy_takes_the_first_of_the_largest_usable_logits(build: Build) -> None:
    rng = np.random.default_rng(0)
    for vocab, usable in ((1, 1), (33, 31), (1000, 1000), (49157, 49000)):
        logits = rng.integers(-300, -200, (17, vocab)).astype(np.float32)
        logits[::2, usable:] = 50
        logits[1, usable - 1] = 9
        result = run(device_for(build), logits, [Row()] * 17, usable)
        assert result.samples["token"].tolist() == result.last_tokens.tolist() == logits[:, :usable].argmax(1).tolist()
        assert (result.samples.view(np.int32).reshape(17, 42)[:, 1:] == UNWRITTEN).all()
        assert not result.counts.any()


@pytest.mark.parametrize(
    "row",
    [
        Row(temperature=1),
        Row(temperature=1e-40),
        Row(temperature=50),
        Row(temperature=2, top_k=1),
        Row(temperature=2, top_k=7),
        Row(temperature=3, top_k=900),
        Row(temperature=1, top_k=10**6),
        Row(temperature=0.8, top_p=0.95),
        Row(temperature=2, top_p=0.3),
        Row(temperature=2, top_p=0),
        Row(temperature=1.5, min_p=0.1),
        Row(temperature=1.5, min_p=1),
        Row(temperature=3, top_k=40, top_p=0.6, min_p=0.3),
    ],
    ids=lambda row: f"t{row.temperature}-k{row.top_k}-p{row.top_p}-m{row.min_p}",
)
@pytest.mark.parametrize("build", BUILDS)
def test_filters(build: Build, row: Row) -> None:
    rng = np.random.default_rng(1)
    for count, vocab, usable in ((64, 1003, 990), (5, 50001, 50001)):
        logits = rng.normal(-1, 2.5, (count, vocab)).astype(np.float32)
        logits[::2] = logits[::2].round()  # many ties
        logits[:, 5::11] = -np.inf
        rows = varied(row, count)
        tokens = run(device_for(build), logits, rows, usable).samples["token"]
        assert tokens.tolist() == [reference(x[:usable], row) for x, row in zip(logits, rows, strict=True)]


@pytest.mark.parametrize("build", BUILDS)
def test_draws_follow_the_distribution(build: Build) -> None:
    shares, count = np.array([0.02, 0.5, 0.08, 0.25, 0.15]), 8000
    rows = varied(Row(temperature=1, top_p=0.91), count)
    tokens = run(device_for(build), np.log(np.tile(shares, (count, 1))), rows).samples["token"]
    expected = count * np.array([0, 0.5, 0.08, 0.25, 0.15]) / 0.98
    assert (np.abs(np.bincount(tokens, minlength=5) - expected) <= 4 * np.sqrt(expected)).all()


@pytest.mark.parametrize("temperature", [0, 0.9])
@pytest.mark.parametrize("build", BUILDS)
def test_penalties_bias_and_mask(build: Build, temperature: float) -> None:
    rng, vocab = np.random.default_rng(2), 301
    kinds = [
        Row(presence=1.5),
        Row(frequency=-0.7),
        Row(repetition=1.8),
        Row(bias=((300, 6), (0, 5.5), (17, -np.inf))),
        Row(allowed=(0, 31, 32, 47, 48, 300)),
        Row(presence=0.5, frequency=0.25, repetition=0.7, bias=((8, 4), (9, 99)), allowed=tuple(range(0, vocab, 4))),
        Row(),
    ]
    rows = [row for kind in kinds for row in varied(replace(kind, temperature=temperature, top_k=50), 12)]
    logits = rng.normal(0, 2, (len(rows), vocab)).astype(np.float32)
    logits[::3] -= 20  # the repetition penalty multiplies these
    counts = rng.choice(np.uint32([0, 0, 1, 3, IN_PROMPT, IN_PROMPT + 2]), logits.shape)
    result = run(device_for(build), logits, rows, counts=counts)
    expected = [reference(*case) for case in zip(logits, rows, counts, strict=True)]
    assert result.samples["token"].tolist() == expected
    for seq_index, row in enumerate(rows):
        counts[seq_index, expected[seq_index]] += bool(row.presence or row.frequency or row.repetition != 1)
    np.testing.assert_array_equal(result.counts, counts)


@pytest.mark.parametrize("softcap", [0, 6])
@pytest.mark.parametrize("build", BUILDS)
def test_logprobs_are_the_models_own(build: Build, softcap: float) -> None:
    rng, vocab, usable = np.random.default_rng(3), 20011, 20000
    rows = [
        Row(top_logprobs=0),
        Row(top_logprobs=20, temperature=2, bias=((77, 100),)),
        Row(top_logprobs=5, temperature=0.7, top_k=3, repetition=2),
        Row(samples=False, target=20005, top_logprobs=1),
        Row(samples=False, target=0, top_logprobs=20),
        Row(samples=False, top_logprobs=3),
    ]
    logits = (rng.normal(0, 3, (len(rows), vocab)) * 2).round() / 2
    logits[:, -1] = 15
    capped = softcap * np.tanh(logits / softcap) if softcap else logits
    logprobs = capped - np.log(np.exp(capped).sum(1, keepdims=True))
    result = run(device_for(build), logits, rows, usable, softcap)
    for row, sampled, x, expected in zip(rows[:-1], result.samples, capped, logprobs, strict=False):
        assert sampled["token"] == (reference(x[:usable], row) if row.samples else row.target)
        assert sampled["logprob"] == pytest.approx(expected[sampled["token"]], abs=1e-5)
        likeliest = np.argsort(-expected[:usable], kind="stable")[: row.top_logprobs]
        assert sampled["top"]["token"][: row.top_logprobs].tolist() == likeliest.tolist()
        np.testing.assert_allclose(sampled["top"]["logprob"][: row.top_logprobs], expected[likeliest], atol=1e-5)
    assert result.last_tokens.tolist() == [*result.samples["token"][:3], UNWRITTEN, UNWRITTEN, UNWRITTEN]


@pytest.mark.parametrize("row", [Row(), Row(temperature=1, top_k=5, top_p=0.5, presence=1, top_logprobs=3)])
@pytest.mark.parametrize("build", BUILDS)
def test_nothing_is_drawn_from_unsound_or_banned_logits(build: Build, row: Row) -> None:
    logits = np.random.default_rng(4).normal(size=(7, 100)).astype(np.float32)
    logits[0, 99], logits[1, 3], logits[2], logits[3] = np.nan, np.inf, -np.inf, np.nan
    rows = [row] * 4 + [replace(row, allowed=()), replace(row, allowed=(4,), bias=((4, -np.inf),)), row]
    result = run(device_for(build), logits, rows)
    sound = reference(logits[6], row)
    assert result.samples["token"].tolist() == [-1] * 6 + [sound]
    assert result.last_tokens.tolist() == [0] * 6 + [sound]
    assert not result.counts[:6].any()


@pytest.mark.parametrize("build", BUILDS)
def test_a_target_beyond_the_vocabulary_is_not_looked_up(build: Build) -> None:
    """The ids that stand for an image's content are such targets."""
    rows = [Row(samples=False, target=target, top_logprobs=0) for target in (99, 100, 2**31 - 1)]
    assert run(device_for(build), np.zeros((3, 100), np.float32), rows).samples["token"].tolist() == [99, -1, -1]
