"""A request's progress inside the scheduler."""

import contextlib
import functools
import math
from array import array
from collections import abc

from llmc.runtime.messages.request import EngineRequest, GrammarMatcher, RequestError
from llmc.runtime.messages.step import NO_SNAPSHOT, PAGE_TOKENS, Snapshot, Span

NO_INDEX = -1


class Sequence:
    """`computed` and `pending` count work that is submitted, which runs up to a step ahead of `tokens`."""

    def __init__(self, request: EngineRequest, longest: int, matcher: GrammarMatcher | None, arrival: int) -> None:
        self.arrival = arrival  # counts the requests before it
        self.request = request
        self.matcher = matcher
        self.prompt_length = len(request.prompt)
        self.limit = min(self.prompt_length + request.max_tokens, longest)  # it ends when it has this many tokens
        if request.pooled:  # its vector takes the place of one sample, which needs no room
            self.limit = self.prompt_length + 1
        self.scored = self.prompt_length - 1 if request.scored is None else request.scored  # submitted, like `computed`
        self.pending = 0  # samples that have not come back
        self.digests: list[bytes] = []
        self.shared_pages = 0  # how far its text is known to be an earlier sequence's too
        self.started = False
        self.ended = False

        # Lost on preemption:
        self.seq_index = NO_INDEX
        self.owes_history = False
        self.restore = NO_SNAPSHOT  # the snapshot that its first span starts from
        # Those of its submitted spans, and whether each is likely to be used.
        self.snapshots: list[tuple[Snapshot, bool]] = []
        self.hold([], 0)

    # These two are made on first use, so that the choices in a long queue share their request's prompt and bias.
    @functools.cached_property
    def tokens(self) -> "array[int]":
        return array("i", self.request.prompt) + array("i", self.request.output)

    @functools.cached_property
    def _early_bias(self) -> tuple[tuple[int, float], ...]:
        return tuple((dict(self.request.bias) | dict.fromkeys(self.request.stop_tokens, -math.inf)).items())

    def hold(self, tables: "list[array[int]]", cached_pages: int) -> None:
        """The cache manager gives it a page table for each pool, or takes them away."""
        self.tables = tables
        self.pages, *self.window_pages = tables or [array("i")]
        self.capacity = min(map(len, tables), default=0) * PAGE_TOKENS  # tokens that every table has room for
        self.computed = cached_pages * PAGE_TOKENS  # tokens in the cache
        self.committed = cached_pages  # pages that the cache manager has dealt with as whole

    def span(self, tokens: abc.Sequence[int]) -> Span:
        """For running `tokens` next."""
        sampling, slot = self.request.sampling, self.request.adapter.slot
        return Span(self.seq_index, tokens, self.computed, self.pages, sampling, self.window_pages, adapter=slot)

    def next_digest(self, cached_tokens: int) -> bytes | None:
        """Of the page after so many tokens, if the prefix cache could supply it."""
        page = cached_tokens // PAGE_TOKENS
        return self.digests[page] if page < min(len(self.digests), self.reusable_tokens // PAGE_TOKENS) else None

    @property
    def scores_owed(self) -> bool:
        return self.scored < self.prompt_length - 1

    @property
    def reusable_tokens(self) -> int:
        """How many tokens may come from the prefix cache: the others are run for their logits."""
        return self.scored if self.scores_owed else len(self.tokens) - 1

    @property
    def room_for_drafts(self) -> int:
        """A sample follows every draft token, and must be within the limit and have the same bias as the first."""
        unbanned = self.prompt_length + self.request.min_tokens
        return (min(unbanned, self.limit) if len(self.tokens) < unbanned else self.limit) - len(self.tokens) - 1

    def sample_in(self, span: Span) -> None:
        """Make `span`, which reaches the last token, sample the next."""
        span.sample = True
        if pooled := self.request.pooled:
            span.pooled = pooled
        early = len(self.tokens) + self.pending - self.prompt_length < self.request.min_tokens
        if self.matcher:
            span.mask = self.matcher.mask()
        span.bias = self._early_bias if early and not self._only_stops(span.mask) else self.request.bias
        if self.owes_history:
            span.history = self.tokens[: self.prompt_length], self.tokens[self.prompt_length :]
            self.owes_history = False
        self.pending += 1

    def _only_stops(self, mask: bytes | None) -> bool:
        """Whether the grammar allows nothing else. Then it outranks `min_tokens`."""
        if mask is None:
            return False
        stops = sum(mask[token // 8] >> token % 8 & 1 for token in self.request.stop_tokens if token < 8 * len(mask))
        return stops > 0 and stops == int.from_bytes(mask, "little").bit_count()

    def draft_in(self, span: Span, draft_tokens: abc.Iterable[tuple[int, int]]) -> None:
        """Add (token, parent) to a span that decodes, but for those that the grammar forbids or ends with."""
        tokens, parents, places = list(span.tokens), [-1], {0: 0}
        states = [(self.matcher, span.mask)] if self.matcher and span.mask else []
        for number, (token, parent) in enumerate(draft_tokens, start=1):
            if parent not in places:
                continue
            if states:
                if not (state := _follow(*states[places[parent]], token)):
                    continue
                states.append(state)
            places[number] = len(tokens)
            tokens.append(token)
            parents.append(places[parent])
        if len(tokens) > 1:
            span.tokens, span.parents, span.draft_masks = tokens, parents, [mask for _, mask in states[1:]]


def _follow(matcher: GrammarMatcher, mask: bytes, token: int) -> tuple[GrammarMatcher, bytes] | None:
    # If the grammar cannot go on, that is an error only once the token is really sampled.
    with contextlib.suppress(RequestError):
        if mask[token // 8] >> token % 8 & 1 and (further := matcher.after(token)):
            return further, further.mask()
    return None
