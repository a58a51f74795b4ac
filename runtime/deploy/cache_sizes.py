"""How many pages each pool of the KV cache gets, and how many snapshots of recurrent states there are."""

import bisect
import math
from collections.abc import Callable

from llmc.metadata import Metadata
from llmc.runtime.messages.step import PAGE_TOKENS, EngineLimits, WindowPool, pages_for, window_span

MOST_PAGES = 2**31 // PAGE_TOKENS  # slots are int32
LEAST_SNAPSHOTS, SNAPSHOTS_PER_SEQUENCE = 16, 4  # if there is room
SNAPSHOT_SHARE = 0.25  # of the cache's memory, where pages could use it all


class CacheSizes:
    """Fills in the pools of EngineLimits. The first is sized in tokens, and each window's from the batch."""

    def __init__(self, metadata: Metadata, limits: EngineLimits, draft: Metadata | None = None) -> None:
        self.windows = [group for group in metadata.cache_groups if group.kind == "window"]
        full = [group for group in metadata.cache_groups if group.kind == "full"]
        # A draft model keeps all its layers under the page numbers of the first pool.
        self.page_bytes = sum(group.page_bytes for group in (*full, *(draft.cache_groups if draft else ())))
        self.state_bytes = sum(group.page_bytes for group in metadata.state_groups)  # of a sequence, or a snapshot
        self._limits = limits._replace(
            has_full_layers=bool(full), has_state=bool(self.state_bytes), shared_kv=metadata.shared_kv
        )
        self._context, self._chunk = pages_for(limits.context_window_size), pages_for(limits.prefill_chunk_size)

    def nbytes(self, limits: EngineLimits) -> int:
        pools = zip(self.windows, limits.window_pools, strict=True)
        windows = sum(pool.pages * group.page_bytes for group, pool in pools)
        return limits.pages * self.page_bytes + windows + limits.snapshots * self.state_bytes

    def snapshots_within(self, nbytes: float) -> int:
        wanted = max(LEAST_SNAPSHOTS, SNAPSHOTS_PER_SEQUENCE * self._limits.max_num_sequence)
        return min(wanted, int(max(0, nbytes) // self.state_bytes)) if self.state_bytes else 0

    def holding(self, pages: int) -> EngineLimits:
        """Room for so many pages' worth of tokens, however the batch's sequences share them."""
        usable = MOST_PAGES if self.page_bytes else min(MOST_PAGES, self._limits.max_num_sequence * self._context)
        return self._sized(min(pages, usable), lambda _: pages)

    def exactly(self, pages: int, nbytes: int) -> EngineLimits:
        """With so many pages in the first pool that takes memory. If they cannot fit, it is more than `nbytes`."""
        limits = self.within(pages, nbytes)
        fits = limits.pages == pages if self.page_bytes else self.nbytes(self.holding(pages)) <= nbytes
        return limits if fits else self.holding(pages)

    def most_exactly(self, nbytes: int) -> int:
        """The most pages for which `exactly` fits."""
        return self._largest(MOST_PAGES, self._balanced if self.page_bytes else self.holding, nbytes)

    def within(self, wanted: int, nbytes: int) -> EngineLimits:
        """`holding(wanted)` if that fits in `nbytes`, and otherwise what does, but at least a page."""
        if self.nbytes(limits := self.holding(wanted)) <= nbytes:
            return self.topped_up(limits, nbytes)
        limits = self.topped_up(self._balanced(max(1, self._largest(limits.pages, self._balanced, nbytes))), nbytes)
        if not self.page_bytes:  # the first pool takes no memory, and needs to count only what the windows can hold
            whole = self.sequences_held(limits, self._limits.context_window_size)
            limits = limits._replace(pages=min(limits.pages, (whole + 1) * self._context))
        return limits

    def topped_up(self, limits: EngineLimits, nbytes: int) -> EngineLimits:
        """What is left of `nbytes` goes to the windows' pools, for prefix reuse, up to the first pool's length."""

        def with_at_least(pages: int) -> EngineLimits:
            pools = tuple(pool._replace(pages=max(pool.pages, pages)) for pool in limits.window_pools)
            return limits._replace(window_pools=pools)

        return with_at_least(self._largest(limits.pages, with_at_least, nbytes))

    @staticmethod
    def sequences_held(limits: EngineLimits, tokens: int) -> int:
        """How many sequences of this length the cache holds at once."""
        pages = pages_for(tokens)
        in_windows = (pool.pages // min(window_span(pool.window), pages) for pool in limits.window_pools)
        return min([limits.pages // pages, *in_windows])

    def _balanced(self, pages: int) -> EngineLimits:
        """For when a large batch's windows would take all the memory, and leave none for long sequences.

        The pools fill up together when sequences are as long as the geometric mean of the window and the context. That
        loses about as much with the shortest sequences as with the longest.
        """

        def share(window: int) -> int:
            ratio = math.sqrt(pages_for(window) / self._context) if self.page_bytes else 0
            return max(int(pages * ratio), window_span(window) + self._chunk)

        return self._sized(pages, share)

    def _sized(self, pages: int, most: Callable[[int], int]) -> EngineLimits:
        """`most` limits the pool of a window. A batch needs no more than a window for each sequence, and one chunk."""
        sequences = self._limits.max_num_sequence
        pools = tuple(
            WindowPool(
                group.window, min(pages, most(group.window), sequences * window_span(group.window) + self._chunk)
            )
            for group in self.windows
        )
        return self._limits._replace(pages=pages, window_pools=pools)

    def _largest(self, most: int, sized: Callable[[int], EngineLimits], nbytes: int) -> int:
        """The largest count from 0 to `most` that fits."""
        return bisect.bisect_right(range(1, most + 1), nbytes, key=lambda count: self.nbytes(sized(count)))
