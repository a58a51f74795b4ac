"""What the scheduler asks of the model in one step, and what comes back. Integers only."""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from llmc.abi import MAX_DRAFTING_SEQUENCES as MAX_DRAFTING_SEQUENCES
from llmc.abi import MAX_TOP_LOGPROBS as MAX_TOP_LOGPROBS
from llmc.abi import PAGE_TOKENS as PAGE_TOKENS

MAX_TREE_TOKENS = 64  # in one draft tree, and in all of a step that has draft tokens
ADAPTIVE_DRAFT_TOKENS = 15  # the most for one sequence, unless the user fixes the number
DRAFT_LAG = 4  # so many tokens that a draft model has not read go into the step that makes its first draft token
TILE_SLOTS = 32  # tiles whose embeddings a vision model keeps on the device
NO_SNAPSHOT = NO_ADAPTER = -1
PENDING = -1  # stands for the sequence's last sampled token, which the device holds and the host has not yet read


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How one sequence's tokens are sampled. The noise depends on (seed, choice, position, token) and nothing else.

    In order: repetition penalty (over prompt and output), presence and frequency penalties (over the output), bias,
    mask, temperature, top-k, top-p (of the top-k's mass), min-p.
    """

    seed: int = 0
    choice: int = 0
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    top_logprobs: int | None = None  # None: no logprobs at all; 0: only the chosen token's

    @property
    def penalized(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


@dataclass(frozen=True, slots=True)
class Tile:
    """A square of an image, whose embeddings take the places from `start` up to `end` in a prompt."""

    start: int
    end: int
    digest: bytes
    last: bool  # of its image
    pixels: bytes = field(repr=False)  # uint8 [side, side, 3]

    def content_ids(self) -> "array[int]":
        """For its places, so that prompts start alike only if their images do. They lie beyond any vocabulary."""
        words = array("I", hashlib.shake_128(self.digest).digest(4 * (self.end - self.start)))
        return array("i", [word >> 2 | 1 << 30 for word in words])


class PlacedTile(NamedTuple):
    tile: Tile
    slot: int  # where its embeddings are
    fresh: bool  # they are not there yet: it is encoded before the step


class Snapshot(NamedTuple):
    """A copy of a sequence's recurrent states."""

    tokens: int  # that they have read: a whole number of pages
    number: int  # below EngineLimits.snapshots


class Pooled(NamedTuple):
    """Asks for a text's pooled hidden state, in place of a sample."""

    first: int = -1  # the first token that counts, or -1 for the last alone
    second_text: int = 2**31  # where a pair's second text starts ...
    type_shift: int = 0  # ... whose positions are so much higher, as that is how a token's type is given


LAST_TOKEN = Pooled()


@dataclass(slots=True)
class Span:
    """One sequence's share of a step: `tokens` go into the cache at positions `start` and up."""

    seq_index: int  # below max_num_sequence; names the sequence's state on the device (last token, counts, states)
    tokens: Sequence[int]  # real ids, or the single token PENDING
    start: int
    pages: "array[int]"  # the page table, of typecode "i"; covers at least start + len(tokens) tokens
    sampling: SamplingParams
    # The same for each of EngineLimits.window_pools. Entries behind the window are in range, but stale.
    window_pages: Sequence["array[int]"] = ()
    sample: bool = False  # sample a token after the last one
    targets: Sequence[int] = ()  # score targets[i] as the token after tokens[i]; one fewer than `tokens` if sampling
    bias: Sequence[tuple[int, float]] = ()  # (token, amount), each token once; -inf bans it
    mask: bytes | None = None  # bit t (little-endian) allows token t; ceil(tokenizer_size / 32) words of 4 bytes
    # (prompt, output so far). A penalized sequence gives it when it first samples under a seq_index; from there the
    # device keeps the counts.
    history: tuple[Sequence[int], Sequence[int]] | None = None
    # Makes the tokens after the first a tree of draft tokens: each token's parent in `tokens`, -1 for the first. The
    # span then samples after every token, as if the text had come that way.
    parents: Sequence[int] = ()
    draft_masks: Sequence[bytes] = ()  # if there is a `mask`, the one that holds after each draft token
    tiles: Sequence[PlacedTile] = ()  # those that `tokens` overlap; the ids in their places are not read
    # Recurrent states start from zeros at position 0, and otherwise from where the seq_index's last span left them.
    restore: int = NO_SNAPSHOT  # or from this snapshot
    snapshots: Sequence[Snapshot] = ()  # to be taken on the way; none is past the first token of a draft tree
    adapter: int = NO_ADAPTER  # the slot of its LoRA adapter
    pooled: Pooled = LAST_TOKEN  # only for a model that pools

    @property
    def sample_count(self) -> int:
        """How many of the step's results are its own."""
        return len(self.targets) + (self.sample and (len(self.parents) or 1))


class SampledToken(NamedTuple):
    """A sampled or scored token. Logprobs are the model's own, before penalties, bias and temperature."""

    token: int  # -1 if nothing could be sampled: the logits were not finite, or every token was banned
    logprob: float = 0.0
    top: tuple[tuple[int, float], ...] = ()  # (token, logprob), the likeliest first


def window_span(window: int) -> int:
    """The most pages that a decoding sequence holds in a window's pool: the window, and a partial page at each end."""
    return pages_for(window - 1) + 2


class WindowPool(NamedTuple):
    """The pages of the layers that have one size of sliding window."""

    window: int
    pages: int  # at least window_span(window), or else as many as the longest sequence has


class EngineLimits(NamedTuple):
    pages: int  # of the layers that see the whole context. A sequence holds one for every 16 of its tokens.
    max_num_sequence: int  # spans in a step
    prefill_chunk_size: int  # tokens in a step, over all its spans; at least max_num_sequence
    context_window_size: int  # tokens in a sequence
    tile_slots: int = 0
    window_pools: tuple[WindowPool, ...] = ()
    has_full_layers: bool = True  # if not, `pages` take no memory of the model's, and only count tokens
    has_state: bool = False  # there are recurrent layers. Then a draft tree must be a chain.
    snapshots: int = 0  # their slots follow those of the sequences
    memory_bound: bool = False  # `pages` is all that fitted, and no setting chose it
    lora_slots: int = 0
    pooled: bool = False  # a span's sample is the bytes of a float32 vector
    whole_prompts: bool = False  # no prompt is cut into chunks, or taken from the prefix cache
    shared_kv: bool = False  # the last layers read the caches of earlier ones, and skip the tokens that give no result

    @property
    def tables(self) -> int:
        """How many page tables a step has."""
        return 1 + len(self.window_pools) + self.has_state

    def source_slot(self, span: Span) -> int:
        """Of the recurrent states that it starts from; -1 stands for zeros."""
        if span.restore != NO_SNAPSHOT:
            return self.max_num_sequence + span.restore
        return span.seq_index if span.start else -1

    def window_pages_for(self, pages: Sequence[int]) -> list["array[int]"]:
        """Span.window_pages for a lone sequence that runs with no scheduler: consecutive `pages` reuse each pool."""
        return [array("i", (page % pool.pages for page in pages)) for pool in self.window_pools]


class Model(Protocol):
    """Runs steps in the order given."""

    limits: EngineLimits
    overlap_scheduling: bool  # whether it pays to submit a step before collecting the one before, but no more

    def submit(self, spans: Sequence[Span]) -> None:
        """Start a step. The spans are read before this returns."""

    def collect(self) -> list[SampledToken]:
        """Wait for the oldest uncollected step. Span by span, it gives each target's score, and then the samples."""

    def keep(self, span: Span, path: Sequence[int]) -> None:
        """Before the next step: go on as if the last had run, and sampled after, only these tokens of a draft tree."""
