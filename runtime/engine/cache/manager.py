"""Gives sequences their pages in every cache group, and takes them back.

The first pool is that of the layers that see the whole context. Each further one belongs to a sliding window, and a
sequence gives back its pages there as the window leaves them behind. A whole page is published under a digest of the
text up to its end, and can be reused until its memory is needed. Recurrent states need no pages: a sequence has
the slot of its seq_index, and snapshots.py makes prefixes reusable.
"""

from array import array
from collections.abc import Iterable

from llmc.runtime.engine.cache.pages import PagePool, extend_digests
from llmc.runtime.engine.cache.snapshots import Snapshots
from llmc.runtime.engine.sequence import Sequence
from llmc.runtime.messages.step import PAGE_TOKENS, EngineLimits, Span, pages_for, window_span

# Pages before a prompt's end at which the next prompt may leave it: the same document, with another question.
QUESTION_PAGES = 16


class Retention:
    """A pool, and which of a sequence's pages its layers need to keep."""

    def __init__(self, pages: int, window: int = 0, reusable: bool = True, whole_prompts: bool = False) -> None:
        self.pool, self.window, self.reusable = PagePool(pages), window, reusable
        self._chunked = bool(window) and not whole_prompts

    def first_needed(self, whole_pages: int) -> int:
        """The first entry of a page table that the tokens after so many pages can still see."""
        return max(0, whole_pages * PAGE_TOKENS - self.window + 1) // PAGE_TOKENS if self.window else 0

    def to_start(self, tokens: int, cached_pages: int = 0) -> int:
        """How long a page table must be on admission. It covers the prompt, or one window if that can be cut."""
        whole = pages_for(tokens)
        return min(whole, self.first_needed(cached_pages) + window_span(self.window)) if self._chunked else whole


class CacheManager:
    """A running sequence holds the entries of each table from `first_needed(sequence.committed)` on."""

    def __init__(self, limits: EngineLimits, *, prefix_cache: bool) -> None:
        self._prefix_cache = prefix_cache = prefix_cache and bool(limits.snapshots or not limits.has_state)
        self._snapshots = Snapshots(limits.snapshots) if prefix_cache and limits.has_state else None
        self._full = Retention(limits.pages, reusable=prefix_cache and limits.has_full_layers)
        self._windows = [
            Retention(pool.pages, pool.window, prefix_cache, limits.whole_prompts) for pool in limits.window_pools
        ]
        self._groups = [self._full, *self._windows]

    @property
    def pages_held(self) -> int:
        """The share of the fullest pool that is held, as a number of the first pool's pages."""
        pools = [group.pool for group in self._groups]
        return max(-(-(pool.size - pool.available) * pools[0].size // pool.size) for pool in pools)

    def match(self, sequence: Sequence) -> int:
        """The longest prefix, in tokens, from which every group can resume."""
        if not self._prefix_cache:
            return 0
        extend_digests(sequence.digests, sequence.tokens, sequence.request.adapter.identity)
        digests, count = sequence.digests, sequence.reusable_tokens // PAGE_TOKENS
        if self._full.reusable:
            count = sequence.shared_pages = self._full.pool.first_missing(digests, 0, count)
        while True:
            if self._snapshots:
                count = self._snapshots.latest(sequence, count)
            # A window needs only a prefix's last pages. If one is gone, no prefix that reaches past it will do.
            gaps = (group.pool.first_missing(digests, group.first_needed(count), count) for group in self._windows)
            if (gap := min(gaps, default=count)) == count:
                return count * PAGE_TOKENS
            count = gap

    def shareable(self, sequence: Sequence, tokens: int) -> int:
        """How many of its first `tokens` another prompt could gain by waiting for."""
        return min(tokens, Snapshots.prompt_end(sequence)) if self._snapshots else tokens

    def may_match(self, sequence: Sequence, tokens: int) -> bool:
        """False if `match` cannot reach so many tokens. Once the prompt is hashed, its length costs nothing here."""
        if tokens <= 0 or not self._prefix_cache:
            return tokens <= 0
        extend_digests(sequence.digests, sequence.tokens, sequence.request.adapter.identity)
        ends = sequence.digests[pages_for(tokens) - 1 : sequence.reusable_tokens // PAGE_TOKENS]  # of such prefixes
        pools = [group.pool for group in self._groups if group.reusable]
        return all(any(pool.find(digest) is not None for digest in ends) for pool in pools)

    def set_aside(self, sequence: Sequence, spare: list[int]) -> bool:
        """Add what admitting it would take to `spare`, and say whether the pools still have that much."""
        for number, group in enumerate(self._groups):
            spare[number] += group.to_start(len(sequence.tokens)) + 1
        return all(count < group.pool.available for count, group in zip(spare, self._groups, strict=True))

    def spare(self, pages: int) -> list[int]:
        """So many pages in each pool, for `admit` to leave alone."""
        return [pages] * len(self._groups)

    def admit(self, sequence: Sequence, cached_tokens: int, spare: list[int]) -> bool:
        """Give it the pages that `match` found and enough fresh ones to start, in all groups or in none."""
        cached, plans = cached_tokens // PAGE_TOKENS, []
        for group, left in zip(self._groups, spare, strict=True):
            first = group.first_needed(cached)
            digests = sequence.digests[first:cached] if group.reusable else ()
            found = [page for digest in digests if (page := group.pool.find(digest)) is not None]
            fresh = group.to_start(len(sequence.tokens), cached) - first - len(found)
            if fresh + group.pool.count_idle(found) + left > group.pool.available:
                return False
            plans.append((group.pool, first, found, fresh))
        tables = []
        for pool, first, found, fresh in plans:
            pool.share(found)
            tables.append(array("i", [0] * first + found + [pool.take() for _ in range(fresh)]))
        sequence.shared_pages = max(sequence.shared_pages, cached)
        sequence.hold(tables, cached)
        if self._snapshots:
            self._snapshots.admit(sequence, cached)
        return True

    def place(self, sequence: Sequence, span: Span) -> None:
        """Give a span that is sure to run its snapshots."""
        if self._snapshots:
            self._snapshots.place(sequence, span)

    def reserve(self, sequence: Sequence, tokens: int) -> bool:
        """Make room for its first `tokens` tokens, in all groups or in none."""
        if tokens <= sequence.capacity:
            return True
        return self._reach(sequence, 0) >= tokens and self.reserve_some(sequence, tokens, 0) == tokens

    def reserve_some(self, sequence: Sequence, tokens: int, spare: int) -> int:
        """Make room for as many of its first `tokens` as leaves `spare` pages in each pool, and say for how many."""
        if tokens > sequence.capacity:
            tokens = min(tokens, self._reach(sequence, spare))
            for group, table in zip(self._groups, sequence.tables, strict=True):
                table.extend([group.pool.take() for _ in range(pages_for(tokens) - len(table))])
            sequence.capacity = min(map(len, sequence.tables)) * PAGE_TOKENS
        return tokens

    def reserve_drafts(self, sequence: Sequence, tokens: int, spare: int) -> int:
        """As `reserve_some`, where the last of the tokens are drafts."""
        if self._snapshots:
            tokens = min(tokens, Snapshots.drafts_end(sequence))
        return self.reserve_some(sequence, tokens, spare)

    def commit(self, sequence: Sequence) -> None:
        """Publish its whole pages, and free those behind a window. Not between scheduling a step and submitting it.

        Steps run in order, so for the next one, the pages of those that are submitted are as good as written.
        """
        before, whole = sequence.committed, min(sequence.computed, len(sequence.tokens)) // PAGE_TOKENS
        if self._prefix_cache and whole > before:
            extend_digests(sequence.digests, sequence.tokens, sequence.request.adapter.identity)
        if self._snapshots:
            self._snapshots.commit(sequence)
        if whole <= before:
            return
        for group, table in zip(self._groups, sequence.tables, strict=True):
            for index in range(before, whole) if group.reusable else ():
                group.pool.publish(table[index], sequence.digests[index])
        for group, table in zip(self._windows, sequence.window_pages, strict=True):
            start, end = group.first_needed(before), group.first_needed(whole)
            group.pool.release(table[start:end])
            # Another prompt is likely to leave this text where an earlier one did, or near the end of this prompt.
            prompt_end = sequence.prompt_length // PAGE_TOKENS
            for first, last in ((prompt_end - QUESTION_PAGES, prompt_end), (sequence.shared_pages,) * 2):
                self._protect(group, sequence.digests[max(start, group.first_needed(first)) : min(end, last)])
        sequence.committed = whole

    def release(self, sequence: Sequence) -> None:
        self.commit(sequence)
        # Last page first: in the first pool a page is useless without those before it, so it is evicted before them.
        self._full.pool.release(reversed(sequence.pages))
        for group, table in zip(self._windows, sequence.window_pages, strict=True):
            start = group.first_needed(sequence.committed)
            group.pool.release(table[start:])
            self._protect(group, sequence.digests[start : sequence.committed])  # for the conversation's next turn
        if self._snapshots:
            self._snapshots.release(sequence)
        sequence.hold([], 0)

    def audit(self, running: Iterable[Sequence]) -> None:
        """Check every pool's books against the tables of all running sequences."""
        sequences = list(running)
        for number, group in enumerate(self._groups):
            group.pool.audit(one.tables[number][group.first_needed(one.committed) :] for one in sequences)
        if self._snapshots:
            self._snapshots.audit(sequences)

    def _protect(self, group: Retention, digests: list[bytes]) -> None:
        """A pool as large as the first keeps as much as that does, and has no need to choose."""
        if group.pool.size < self._full.pool.size:
            group.pool.protect(digests)

    def _reach(self, sequence: Sequence, spare: int) -> int:
        """The most tokens that it could have room for."""
        groups = zip(self._groups, sequence.tables, strict=True)
        return min(len(table) + max(0, group.pool.available - spare) for group, table in groups) * PAGE_TOKENS
