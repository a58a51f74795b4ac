"""attention() against float64 softmaxes, over several steps of a paged cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pytest
import tvm_ffi

from llmc.compiler.kernels.signatures import ATTENTION
from llmc.compiler.kernels.sizes import AttentionSize
from llmc.targets import cpu_archs
from tests.compiler.kernels.harness import (
    THREADS,
    TOKEN_COUNTS,
    Build,
    Device,
    assert_same_bits,
    assert_within,
    builds,
    device_for,
    normed,
    precision,
)

EPS = 1e-6
OTHER_HEADS = [
    Build(arch, dtype, head_dim).parameter()
    for arch in [*cpu_archs(), "cuda"]
    for dtype, head_dim in (("float32", 32), ("float16", 80), ("bfloat16", 128), ("float16", 256))
]
OTHER_CUDA_HEADS = [case for case in OTHER_HEADS if case.values[0].arch == "cuda"]
TREE = (-1, 0, 0, 1, 1, 2, -1, 6, 3, 8, 8, 5, 9, 12, 7, 13, 4, 15, 17, 2)  # each token's parent


@dataclass(frozen=True)
class Options:
    heads: int = 6
    kv_heads: int = 2
    rotated: float = 1.0  # the share of a head that RoPE turns
    norms: bool = False
    softcap: float = 0.0
    window: int = 0
    sinks: bool = False


@dataclass
class Text:
    """A sequence: its pages, and the reference's keys and values, each [kv_heads, head_dim]."""

    pages: list[int] = field(default_factory=list)
    keys: list[np.ndarray] = field(default_factory=list)
    values: list[np.ndarray] = field(default_factory=list)


class Piece(NamedTuple):
    text: Text
    qkv: np.ndarray
    parents: Sequence[int] = ()


def lineage(parents: Sequence[int], token: int) -> list[int]:
    return [] if token < 0 else [*lineage(parents, parents[token]), token]


class Layer:
    """The second of two layers of a cache whose pages are handed out in a random order."""

    def __init__(self, device: Device, options: Options, pages: int = 128) -> None:
        self.device, self.options, self.dim = device, options, device.build.head_dim
        self.rng = np.random.default_rng(0)
        self.cached_dim = -(-self.dim // 32) * 32
        self.cache = device.put(np.zeros((2, pages, options.kv_heads, 2, 16 * self.cached_dim), device.stored))
        self.free = self.rng.permutation(pages).tolist()
        self.norms = tuple(self.rng.uniform(1, 2, (2, self.dim)).astype(np.float32)) if options.norms else (None, None)
        self.pairs = int(self.dim * options.rotated) // 2
        # From sinks that take next to nothing, to those that take most of a long context's weight.
        self.sinks = (
            self.rng.permutation(np.linspace(-2, 9, options.heads, dtype=np.float32)) if options.sinks else None
        )

    def random(self, tokens: int) -> np.ndarray:
        """Scores get a spread of about 2, so that neither one key nor the mean of all would pass."""
        shape = (tokens, self.options.heads + 2 * self.options.kv_heads, self.dim)
        return self.rng.normal(0, 1.4, shape).astype(self.device.act)

    def step(self, *pieces: Piece, padding: int = 0, check: bool = True) -> np.ndarray:
        device, options = self.device, self.options
        positions, slots, hidden, sequences, pages = [], [], [], [], []
        for text, qkv, parents in pieces:
            start, end = len(text.keys), len(text.keys) + len(qkv)
            text.pages += [self.free.pop() for _ in range(-(-end // 16) - len(text.pages))]
            sequences.append((len(slots), len(qkv), end, len(pages)))
            pages += text.pages
            slots += [text.pages[index // 16] * 16 + index % 16 for index in range(start, end)]
            paths = [lineage(parents, token) for token in range(len(parents))]
            positions += [start + len(path) - 1 for path in paths] or range(start, end)
            hidden += [sum(1 << j for j in range(path[-1]) if j not in path) for path in paths] or [0] * len(qkv)
        real = len(slots)
        sequences += [(real, 0, 0, 0)] * padding
        qkv = np.concatenate([*(piece.qkv for piece in pieces), self.random(padding)])
        positions = np.array(positions + [0] * padding, np.int32)
        angles = positions[:, None] * 100.0 ** -np.linspace(0, 1, self.pairs)
        rope = np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32)

        context = max(length for _, _, length, _ in sequences)
        size = AttentionSize(len(qkv), len(sequences), options.heads, options.kv_heads, self.cached_dim, context)
        scratch = device.empty((device.backend.attention_scratch(size, device.build.dtype),), np.uint8)
        out = device.empty((len(qkv), options.heads, self.dim), device.act)
        masks = np.array(hidden + [0] * padding, np.uint64)
        batch = {"positions": positions, "slots": np.int32(slots + [-1] * padding), "tree_masks": masks}
        device.run(
            ATTENTION,
            out,
            qkv=qkv,
            heads=options.heads,
            head_dim=self.dim,
            query_norm={"weight": self.norms[0], "eps": EPS},
            key_norm={"weight": self.norms[1], "eps": EPS},
            rope=rope if self.pairs else None,
            batch=batch | {"sequence": np.int32(sequences), "pages": np.int32(pages)},
            cache=self.cache,
            layer=1,
            scale=self.dim**-0.5,
            softcap=options.softcap,
            window=options.window,
            sinks=self.sinks,
            scratch=scratch,
        )
        device.get(scratch)
        result = device.get(out)[:real]

        for piece, (first, count, _, _) in zip(pieces, sequences, strict=False):
            rows = slice(first, first + count)
            queries = self._remember(piece, rope[rows])
            if check:
                expected, spread = self._attend(piece.text, queries, positions[rows], masks[rows])
                # Rounded keys move a score by about the precision times its size, and the output by that times spread.
                allowed = 4 * precision(device.stored) * spread + precision(device.act) * np.abs(expected) + 1e-5
                assert_within(result[rows], expected, allowed, (options, sequences))
        return result

    def _remember(self, piece: Piece, rope: np.ndarray) -> np.ndarray:
        """Adds the piece's keys and values to its text, and returns its queries."""
        queries, keys, values = np.split(piece.qkv, [self.options.heads, -self.options.kv_heads], 1)
        turned = []
        with np.errstate(invalid="ignore"):
            for x, weight in zip((queries, keys), self.norms, strict=True):
                a, b, rest = np.split(normed(x, weight, None, EPS), [self.pairs, 2 * self.pairs], -1)
                cos, sin = rope[:, None, 0], rope[:, None, 1]
                turned.append(np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1))
        piece.text.keys += list(turned[1])
        piece.text.values += list(values.astype(np.float64))
        return turned[0]

    def _attend(
        self, text: Text, queries: np.ndarray, positions: np.ndarray, hidden: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The weighted means of the values and of their sizes, each [tokens, heads, head_dim]."""
        options, start = self.options, len(text.keys) - len(queries)
        group = options.heads // options.kv_heads
        keys, values = (np.stack(rows, 1).repeat(group, 0) for rows in (text.keys, text.values))
        scores = queries.transpose(1, 0, 2) @ keys.transpose(0, 2, 1) * self.dim**-0.5
        if options.softcap:
            scores = options.softcap * np.tanh(scores / options.softcap)
        index = np.arange(len(text.keys))
        seen = index <= index[start:, None]
        if options.window:
            seen &= index > positions[:, None] - options.window
        tree = np.arange(min(len(queries), 64), dtype=np.uint64)
        seen[:, start : start + len(tree)] &= (hidden[:, None] >> tree & 1) == 0
        scores = np.where(seen, scores, -np.inf)
        sinks = self.sinks[:, None, None] if options.sinks else -np.inf
        largest = np.maximum(scores.max(-1, keepdims=True), sinks)
        weights = np.exp(scores - largest)
        weights /= weights.sum(-1, keepdims=True) + np.exp(sinks - largest)
        return (weights @ values).transpose(1, 0, 2), (weights @ np.abs(values)).transpose(1, 0, 2)


def converse(layer: Layer) -> None:
    """Prefill, chunked prefill, decode and mixed batches, across the edges of pages."""
    texts = [Text() for _ in range(3)]
    for counts in ((150, 0, 0), (1, 15, 1), (1, 1, 1), (125, 1, 33), (1, 2, 1), (1, 0, 0)):
        pieces = [Piece(text, layer.random(count)) for text, count in zip(texts, counts, strict=True) if count]
        layer.step(*pieces, padding=sum(counts) % 3)


@pytest.mark.parametrize("build", builds() + OTHER_HEADS)
def test_prefill_decode_and_mixed_batches(build: Build) -> None:
    for options in (Options(), Options(2, 2, rotated=0.25, norms=True), Options(4, 1, softcap=3, window=37)):
        layer = Layer(device_for(build), options)
        converse(layer)
        assert not layer.device.get(layer.cache)[0].view(np.uint8).any(), "another layer's cache was written"


@pytest.mark.parametrize(
    "options",
    [
        Options(9, 3, rotated=0),
        Options(7, 1, rotated=0.1),
        Options(71, 1),
        Options(16, 2, softcap=50),
        Options(window=1),
        Options(window=128),
        Options(5, 1, window=140),
    ],
    ids=str,
)
@pytest.mark.parametrize("build", builds(("float16",)))
def test_groups_and_windows(build: Build, options: Options) -> None:
    converse(Layer(device_for(build), options))


@pytest.mark.parametrize(
    "options", [Options(8, 1, sinks=True), Options(sinks=True, window=128)], ids=["full", "window"]
)
@pytest.mark.parametrize("build", builds() + OTHER_CUDA_HEADS)
def test_sinks(build: Build, options: Options) -> None:
    """A sink counts once, in prompts, in trees, and in contexts that are split, of few sequences and of many."""
    layer, texts = Layer(device_for(build), options, pages=200), [Text() for _ in range(40)]
    converse(layer)
    layer.step(Piece(texts[0], layer.random(1200)), check=False)
    for count in (1, 2, 40):
        layer.step(*(Piece(text, layer.random(1)) for text in texts[:count]))
    layer.step(Piece(texts[0], layer.random(len(TREE)), TREE))


@pytest.mark.parametrize("build", builds(("float16",)))
def test_sinks_far_from_the_scores(build: Build) -> None:
    layer = Layer(device_for(build), Options(4, 2, sinks=True))
    layer.sinks[:] = -200, 200, -30, 30
    converse(layer)


@pytest.mark.parametrize("build", builds(("float16",)))
def test_token_counts_as_one_sequence_and_as_many(build: Build) -> None:
    for tokens in TOKEN_COUNTS:
        layer = Layer(device_for(build), Options(4, 2), pages=tokens + 40)
        layer.step(Piece(Text(), layer.random(tokens)))
        texts = [Text() for _ in range(tokens)]
        layer.step(*(Piece(text, layer.random(1 + index % 3)) for index, text in enumerate(texts)), check=False)
        layer.step(*(Piece(text, layer.random(1)) for text in texts))


@pytest.mark.parametrize("window", [0, 1000])
@pytest.mark.parametrize("build", builds(("float16",)))
def test_long_context(build: Build, window: int) -> None:
    layer, text, short = Layer(device_for(build), Options(3, 1, window=window), pages=300), Text(), Text()
    layer.step(Piece(text, layer.random(4094)), check=False)
    for _ in range(3):
        layer.step(Piece(short, layer.random(1)), Piece(text, layer.random(1)))
    layer.step(Piece(text, layer.random(20)))


@pytest.mark.parametrize(
    "options",
    [Options(4, 1), Options(1, 1, window=300), Options(3, 1, rotated=0.5, norms=True, softcap=5, window=500)],
    ids=["plain", "window", "everything"],
)
@pytest.mark.parametrize("build", [case for case in builds() + OTHER_HEADS if case.marks])
def test_prompt_chunks_that_wrap_the_pipeline_behind_many_sequences(build: Build, options: Options) -> None:
    """A chunk sees more tiles of keys than there are stages, and a warp searches 32 sequences at a time for it."""
    layer, texts = Layer(device_for(build), options, pages=200), [Text() for _ in range(42)]
    for first, second in ((700, 65), (129, 300), (450, 128)):
        counts = [1] * 35 + [first] + [1] * 5 + [second]
        layer.step(*(Piece(text, layer.random(count)) for text, count in zip(texts, counts, strict=True)))


@pytest.mark.parametrize("count", [3, 40])
@pytest.mark.parametrize("build", builds(("float16",)) + OTHER_CUDA_HEADS)
def test_sequences_of_very_different_lengths(build: Build, count: int) -> None:
    """CUDA has a kernel for few sequences and one for many. These have from one split to over 16."""
    layer, texts = Layer(device_for(build), Options(8, 2), pages=400), [Text() for _ in range(count)]
    for index, text in enumerate(texts):
        layer.step(Piece(text, layer.random(2200 // (index + 1) ** 2 + 1)), check=False)
    layer.step(*(Piece(text, layer.random(1)) for text in texts))
    layer.step(*(Piece(text, layer.random(9 if index == 0 else 2)) for index, text in enumerate(texts)))


@pytest.mark.parametrize("window", [0, 70])
@pytest.mark.parametrize("build", builds())
def test_trees(build: Build, window: int) -> None:
    layer = Layer(device_for(build), Options(window=window))
    bushy = [int(layer.rng.integers(max(-1, token - 9), token)) for token in range(64)]
    for cached in (0, 15, 120, 250):
        texts = [Text() for _ in range(3)]
        if cached:
            layer.step(*(Piece(text, layer.random(cached)) for text in texts), check=False)
        trees = [Piece(text, layer.random(len(tree)), tree) for text, tree in zip(texts, (TREE, bushy), strict=False)]
        layer.step(trees[0], Piece(texts[2], layer.random(1)), trees[1])


@pytest.mark.parametrize("options", [Options(8, 2), Options(2, 2, rotated=0.25, norms=True, window=21)], ids=str)
@pytest.mark.parametrize("build", builds(("float16",)) + OTHER_CUDA_HEADS)
def test_a_few_tokens_of_a_sequence_that_is_alone(build: Build, options: Options) -> None:
    """On CUDA the blocks that attend write these themselves, across the edges of pages and of splits."""
    layer, text = Layer(device_for(build), options), Text()
    for count in (2, 16, 15, 13, 16, 5, 8, 16, 50, 3):
        layer.step(Piece(text, layer.random(count)))
    layer.step(Piece(text, layer.random(len(TREE)), TREE))


@pytest.mark.parametrize("build", builds(("float16",)) + [case for case in OTHER_HEADS if case.marks])
def test_moved_tokens_are_attended_to_in_their_new_places(build: Build) -> None:
    """move_tokens() has to know the layout of a page too."""
    layer, text = Layer(device_for(build), Options(window=20)), Text()
    layer.step(Piece(text, layer.random(48)), check=False)
    moves = [(int(source), 32 + index) for index, source in enumerate(layer.rng.permutation(32)[:16])]
    slots = np.int32([[text.pages[index // 16] * 16 + index % 16 for index in move] for move in moves])
    layer.device.move_tokens(layer.cache, tvm_ffi.from_dlpack(slots))
    for source, target in moves:
        text.keys[target], text.values[target] = text.keys[source], text.values[source]
    layer.step(Piece(text, layer.random(1)))


@pytest.mark.parametrize("build", builds() + OTHER_HEADS)
def test_a_reused_page_holds_no_poison(build: Build) -> None:
    layer = Layer(device_for(build), Options(), pages=24)
    poisoned, beside = Text(), Text()
    poison = layer.random(320)
    poison[::2], poison[1::2] = np.nan, np.inf
    out = layer.step(Piece(poisoned, poison), Piece(beside, layer.random(5)), check=False)
    assert np.isnan(out[:320].astype(np.float32)).all() and np.isfinite(out[320:].astype(np.float32)).all()
    layer.free = poisoned.pages
    text = Text()
    for count in (1, 1, 17, 1, 120, 1):
        layer.step(Piece(text, layer.random(count)), Piece(beside, layer.random(1)))


@pytest.mark.parametrize(
    "options", [Options(), Options(1, 1, softcap=5, window=150, sinks=True)], ids=["grouped", "window"]
)
@pytest.mark.parametrize("build", builds(gpu=False))
def test_bits_depend_on_neither_chunks_nor_batch_nor_threads(build: Build, options: Options) -> None:
    layer = Layer(device_for(build), options, pages=200)
    qkv = layer.random(420)
    whole = layer.step(Piece(Text(), qkv))
    for threads, cuts in ((1, (127, 128, 129, 419)), (16, (1, 2, 7, 300, 301, 302, 305, 384, 385)), (THREADS, (211,))):
        layer.device.open(0, threads)
        text, other = Text(), Text()
        steps = [(Piece(other, layer.random(3)), Piece(text, chunk)) for chunk in np.split(qkv, cuts)]
        assert_same_bits(np.concatenate([layer.step(*pieces, check=False)[3:] for pieces in steps]), whole)


@pytest.mark.parametrize("build", builds(gpu=False))
def test_a_path_in_a_tree_has_the_bits_of_plain_text(build: Build) -> None:
    layer = Layer(device_for(build), Options(window=200))
    prompt, qkv = layer.random(250), layer.random(len(TREE))
    text = Text()
    layer.step(Piece(text, prompt), check=False)
    tree = layer.step(Piece(text, qkv, TREE))
    for leaf in (14, 18, 19):
        path = lineage(TREE, leaf)
        plain = layer.step(Piece(Text(), np.concatenate([prompt, qkv[path]])), check=False)
        assert_same_bits(tree[path], plain[len(prompt) :])
