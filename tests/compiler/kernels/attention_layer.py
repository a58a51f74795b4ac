"""A layer that calls attention() over a paged cache, and checks each step against float64 softmaxes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import ml_dtypes
import numpy as np

from llmc.compiler.kernels.signatures import ATTENTION
from llmc.compiler.kernels.sizes import AttentionSize
from tests.compiler.kernels.harness import (
    Device,
    assert_same_bits,
    assert_within,
    normed,
    precision,
)

EPS = 1e-6
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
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
    kv_source: str = "projected"  # a latent build always has "keys"
    value_norm: bool = False
    reread: bool = False  # each step is followed by a call that has only the queries, and reads what the first cached


@dataclass
class Text:
    """A sequence: its pages, and the reference's keys and values, each [2, kv_heads, dims]: see Layer._cached."""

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
        self.shape = shape = device.build.head_shape
        self.value_dim, self.kv_source = shape.latent_dim or self.dim, "keys" if shape.latent_dim else options.kv_source
        page_shape = shape.page_shape(options.kv_heads)
        self.cache = device.put(np.zeros((2, pages, *page_shape), E4M3 if shape.fp8 else device.stored))
        self.free = self.rng.permutation(pages).tolist()
        self.norms = tuple(self.rng.uniform(1, 2, (2, self.dim)).astype(np.float32)) if options.norms else (None, None)
        if shape.latent_dim and options.norms:
            self.norms = None, self.norms[1][: shape.latent_dim]
        self.pairs = int((self.dim - shape.latent_dim) * options.rotated) // 2
        # From sinks that take next to nothing, to those that take most of a long context's weight.
        self.sinks = (
            self.rng.permutation(np.linspace(-2, 9, options.heads, dtype=np.float32)) if options.sinks else None
        )

    def random(self, tokens: int) -> np.ndarray:
        """Scores get a spread of about 2, so that neither one key nor the mean of all would pass."""
        heads = self.options.heads + (1 if self.kv_source == "keys" else 2) * self.options.kv_heads
        return self.rng.normal(0, 1.4, (tokens, heads, self.dim)).astype(self.device.act)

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
        size = AttentionSize(len(qkv), len(sequences), options.heads, options.kv_heads, self.shape.cached_dim, context)
        masks = np.array(hidden + [0] * padding, np.uint64)
        batch = {"positions": positions, "slots": np.int32(slots + [-1] * padding), "tree_masks": masks}
        arguments = {
            "heads": options.heads,
            **self.shape._asdict(),
            "query_norm": {"weight": self.norms[0], "eps": EPS},
            "rope": rope if self.pairs else None,
            "batch": batch | {"sequence": np.int32(sequences), "pages": np.int32(pages)},
            "cache": self.cache,
            "layer": 1,
            "scale": self.dim**-0.5,
            "softcap": options.softcap,
            "window": options.window,
            "sinks": self.sinks,
        }

        def run(**more: object) -> np.ndarray:
            with device.temporaries():
                scratch = device.empty((device.backend.attention_scratch(size, device.build.dtype),), np.uint8)
                out = device.empty((len(qkv), options.heads, self.value_dim), device.act)
                device.run(ATTENTION, out, scratch=scratch, **arguments, **more)
                device.get(scratch)  # checks the bytes that follow it
                return device.get(out)[:real]

        key_norm = {"weight": self.norms[1], "eps": EPS}
        results = [run(qkv=qkv, kv_source=self.kv_source, key_norm=key_norm, value_norm=options.value_norm)]
        if options.reread:
            before = device.get(self.cache)
            results.append(run(qkv=qkv[:, : options.heads], kv_source="cached"))
            assert_same_bits(device.get(self.cache), before)

        for piece, (first, count, _, _) in zip(pieces, sequences, strict=False):
            rows = slice(first, first + count)
            queries = self._remember(piece, rope[rows])
            if check:
                expected, spread, doubt = self._attend(piece.text, queries, positions[rows], masks[rows])
                # Rounded keys move a score by about the precision times its size, and the output by that times spread.
                allowed = 4 * precision(device.stored) * spread + precision(device.act) * np.abs(expected) + 1e-5
                for result in results:
                    assert_within(result[rows], expected, allowed + doubt, (options, sequences))
        return results[0]

    def _remember(self, piece: Piece, rope: np.ndarray) -> np.ndarray:
        """Adds the piece's keys and values to its text, and returns its queries."""
        heads, kv_heads, latent = self.options.heads, self.options.kv_heads, self.shape.latent_dim
        queries, keys = piece.qkv[:, :heads], piece.qkv[:, heads : heads + kv_heads]
        values = piece.qkv[:, -kv_heads:].astype(np.float64)
        turned = []
        with np.errstate(invalid="ignore"):
            for x, weight in zip((queries, keys), self.norms, strict=True):
                x = np.concatenate([normed(x[..., : self.value_dim], weight, None, EPS), x[..., self.value_dim :]], -1)
                still, a, b, rest = np.split(x, [latent, latent + self.pairs, latent + 2 * self.pairs], -1)
                cos, sin = rope[:, None, 0], rope[:, None, 1]
                turned.append(np.concatenate([still, a * cos - b * sin, b * cos + a * sin, rest], -1))
            if self.options.value_norm:
                values = normed(values, np.ones(self.dim), None, EPS)
            piece.text.keys += list(self._cached(turned[1]))
            piece.text.values += list(self._cached(turned[1][..., :latent] if latent else values))
        return turned[0]

    def _cached(self, x: np.ndarray) -> np.ndarray:
        """What an FP8 cache makes of `x`, and beside it the doubt: float32 may round the other way near a tie."""
        if not self.shape.fp8:
            return np.stack([x, np.zeros_like(x)], 1)
        error = np.where(x == x.astype(self.device.act), 0, 2e-6 * (1 + np.abs(x)))  # none in what was only copied
        low, own, high = (np.clip(x + side * error, -448, 448).astype(E4M3).astype(np.float64) for side in (-1, 0, 1))
        return np.stack([own, high - low], 1)

    def _attend(
        self, text: Text, queries: np.ndarray, positions: np.ndarray, hidden: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | float]:
        """The weighted means of the values and of their sizes, each [tokens, heads, dims], and what doubts allow."""
        options, start = self.options, len(text.keys) - len(queries)
        (keys, key_doubts), (values, value_doubts) = (
            np.stack(rows, 2)[:, :, None] for rows in (text.keys, text.values)
        )
        queries = queries.transpose(1, 0, 2).reshape(options.kv_heads, -1, len(queries), self.dim) * self.dim**-0.5
        scores = queries @ keys.swapaxes(2, 3)
        if options.softcap:
            scores = options.softcap * np.tanh(scores / options.softcap)
        index = np.arange(len(text.keys))
        seen = index <= index[start:, None]
        if options.window:
            seen &= index > positions[:, None] - options.window
        tree = np.arange(min(len(hidden), 64), dtype=np.uint64)
        seen[:, start : start + len(tree)] &= (hidden[:, None] >> tree & 1) == 0
        scores = np.where(seen, scores, -np.inf)
        sinks = self.sinks.reshape(options.kv_heads, -1, 1, 1) if options.sinks else -np.inf
        largest = np.maximum(scores.max(-1, keepdims=True), sinks)
        weights = np.exp(scores - largest)
        weights /= weights.sum(-1, keepdims=True) + np.exp(sinks - largest)

        def by_token(x: np.ndarray) -> np.ndarray:
            return x.reshape(options.heads, -1, self.value_dim).transpose(1, 0, 2)

        mean, spread, doubt = weights @ values, weights @ np.abs(values), 0.0
        if self.shape.fp8:
            shifts = weights * np.expm1(np.abs(queries) @ key_doubts.swapaxes(2, 3))
            doubt = by_token(weights @ value_doubts + shifts @ np.abs(values) + shifts.sum(-1, keepdims=True) * spread)
        return by_token(mean), by_token(spread), doubt


def converse(layer: Layer) -> None:
    """Prefill, chunked prefill, decode and mixed batches, across the edges of pages."""
    texts = [Text() for _ in range(3)]
    for counts in ((150, 0, 0), (1, 15, 1), (1, 1, 1), (125, 1, 33), (1, 2, 1), (1, 0, 0)):
        pieces = [Piece(text, layer.random(count)) for text, count in zip(texts, counts, strict=True) if count]
        layer.step(*pieces, padding=sum(counts) % 3)
