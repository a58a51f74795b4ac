"""Gives sequences their pages in every cache group, and takes them back.

The first pool is that of the layers that see the whole context. Each further one belongs to a sliding window, and a
sequence gives back its pages there as the window leaves them behind. A whole page is published under a digest of the
text up to its end, and can be reused until its memory is needed.
"""

from array import array
from collections.abc import Iterable

from llmc.runtime.engine.cache.pages import PagePool, extend_digests
from llmc.runtime.engine.sequence import Sequence
from llmc.runtime.messages.step import PAGE_TOKENS, EngineLimits, pages_for, window_span


class Group:
    """A pool, and which of a sequence's pages its layers need."""

    def __init__(self, pages: int, window: int = 0, reusable: bool = True) -> None:
        self.pool, self.window, self.reusable = PagePool(pages), window, reusable

    def first_needed(self, whole_pages: int) -> int:
        """The first entry of a page table that the tokens after so many pages can still see."""
        return max(0, whole_pages * PAGE_TOKENS - self.window + 1) // PAGE_TOKENS if self.window else 0

    def to_start(self, tokens: int, cached_pages: int = 0) -> int:
        """How far a table must reach on admission: to the prompt's end, or in a window to what decoding holds."""
        whole = pages_for(tokens)
        return min(whole, self.first_needed(cached_pages) + window_span(self.window)) if self.window else whole


class CacheManager:
    """A running sequence holds the entries of each table from `first_needed(sequence.committed)` on."""

    def __init__(self, limits: EngineLimits, *, prefix_cache: bool) -> None:
        self._prefix_cache = prefix_cache
        self._groups = [Group(limits.pages, reusable=prefix_cache and limits.has_full_layers)]
        self._groups += [Group(pool.pages, pool.window, prefix_cache) for pool in limits.window_pools]
        self._reusable = [group for group in self._groups if group.reusable]

    @property
    def pages_held(self) -> int:
        """Of the first pool, which has a page for every 16 tokens of the running sequences."""
        return self._groups[0].pool.size - self._groups[0].pool.available

    def match(self, sequence: Sequence) -> int:
        """The longest prefix, in tokens, from which every group can resume."""
        if not self._prefix_cache:
            return 0
        extend_digests(sequence.digests, sequence.tokens)
        digests, count = sequence.digests, sequence.reusable_tokens // PAGE_TOKENS
        if (full := self._groups[0]).reusable:
            count = next((index for index in range(count) if full.pool.find(digests[index]) is None), count)
        while count:
            # A window needs only the last pages. If one is gone, no prefix that reaches past it will do.
            gaps = (
                index
                for group in self._groups[1:]
                for index in reversed(range(group.first_needed(count), count))
                if group.pool.find(digests[index]) is None
            )
            if (gap := next(gaps, None)) is None:
                break
            count = gap
        return count * PAGE_TOKENS

    def may_match(self, sequence: Sequence, tokens: int) -> bool:
        """Whether `match` can reach so many tokens, at a cost that does not grow with the prompt once it is hashed."""
        if tokens <= 0 or not self._prefix_cache:
            return tokens <= 0
        extend_digests(sequence.digests, sequence.tokens)
        needed, most = pages_for(tokens), sequence.reusable_tokens // PAGE_TOKENS
        # A window may have let that page go, and then a later one must serve.
        return any(self._reusable[0].pool.find(digest) is not None for digest in sequence.digests[needed - 1 : most])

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
        sequence.hold(tables, cached)
        return True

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

    def commit(self, sequence: Sequence) -> None:
        """Publish its whole pages, and free those behind a window. Not between scheduling a step and submitting it.

        Steps run in order, so for the next one, the pages of those that are submitted are as good as written.
        """
        before, whole = sequence.committed, min(sequence.computed, len(sequence.tokens)) // PAGE_TOKENS
        if whole <= before:
            return
        if self._prefix_cache:
            extend_digests(sequence.digests, sequence.tokens)
        for group, table in zip(self._groups, sequence.tables, strict=True):
            for index in range(before, whole) if group.reusable else ():
                group.pool.publish(table[index], sequence.digests[index])
            group.pool.release(table[group.first_needed(before) : group.first_needed(whole)])
        sequence.committed = whole

    def release(self, sequence: Sequence) -> None:
        self.commit(sequence)
        for group, table in zip(self._groups, sequence.tables, strict=True):
            group.pool.release(table[group.first_needed(sequence.committed) :])
        sequence.hold([], 0)

    def audit(self, running: Iterable[Sequence]) -> None:
        """Check every pool's books against the tables of all running sequences."""
        sequences = list(running)
        for number, group in enumerate(self._groups):
            group.pool.audit(one.tables[number][group.first_needed(one.committed) :] for one in sequences)

    def _reach(self, sequence: Sequence, spare: int) -> int:
        """The most tokens that it could have room for."""
        groups = zip(self._groups, sequence.tables, strict=True)
        return min(len(table) + max(0, group.pool.available - spare) for group, table in groups) * PAGE_TOKENS
