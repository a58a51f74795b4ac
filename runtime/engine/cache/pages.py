"""One pool of pages: who holds them, and which can be reused for a prompt that starts the same way."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

from llmc.runtime.messages.step import PAGE_TOKENS


def extend_digests(digests: list[bytes], tokens: "array[int]", root: bytes = b"") -> None:
    """Add a digest for each whole page of `tokens` that lacks one. Each covers its page and all the pages before."""
    for start in range(len(digests) * PAGE_TOKENS, len(tokens) - PAGE_TOKENS + 1, PAGE_TOKENS):
        before = digests[-1] if digests else root
        digests.append(hashlib.sha256(before + tokens[start : start + PAGE_TOKENS].tobytes()).digest())


class PagePool:
    """A page is held by one or more sequences, or idle (held by none, but still findable by digest), or blank.

    Idle pages are evicted in the order in which they were released, but protected ones last: a segmented LRU.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = array("i", bytes(4 * size))
        self._blank = array("i", range(size - 1, -1, -1))  # a stack, so memory is touched only as the cache fills
        self._idle: OrderedDict[int, None] = OrderedDict()  # the next to be evicted comes first
        self._protected: OrderedDict[int, None] = OrderedDict()  # likewise; these are idle too
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle) + len(self._protected)

    def take(self) -> int:
        """Hold a page to write in. There must be one available."""
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = (self._idle or self._protected).popitem(last=False)
            del self._page_of[self._digest_of.pop(page)]
        self._holders[page] = 1
        return page

    def find(self, digest: bytes) -> int | None:
        """The page that was published under `digest`."""
        return self._page_of.get(digest)

    def first_missing(self, digests: Sequence[bytes], start: int, end: int) -> int:
        """The first index from `start` whose digest has no page, or else `end`."""
        for index in range(start, end):
            if digests[index] not in self._page_of:
                return index
        return end

    def count_idle(self, pages: Iterable[int]) -> int:
        """By how much sharing `pages` would lower `available`."""
        return sum(not self._holders[page] for page in pages)

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._idle.pop(page, None)
            self._protected.pop(page, None)

    def publish(self, page: int, digest: bytes) -> None:
        """Offer a whole page, which is never written again, for reuse. The first with a given digest wins."""
        if digest not in self._page_of:
            self._page_of[digest] = page
            self._digest_of[page] = digest

    def protect(self, digests: Iterable[bytes]) -> None:
        """Evict these pages, where they are idle, after the others. The oldest lose that once half the pool has it."""
        for digest in digests:
            if (page := self._page_of.get(digest)) is not None and not self._holders[page]:
                self._idle.pop(page, None)
                self._protected.pop(page, None)
                self._protected[page] = None
        while len(self._protected) > self.size // 2:
            self._idle[self._protected.popitem(last=False)[0]] = None

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._digest_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def audit(self, tables: Iterable[Iterable[int]]) -> None:
        """Check the books against the page tables of all running sequences."""
        held = Counter(page for table in tables for page in table)
        assert list(self._holders) == [held[page] for page in range(self.size)], "a reference count is wrong"
        idle = [*self._idle, *self._protected]
        assert sorted([*held, *idle, *self._blank]) == list(range(self.size)), "a page is lost or in two states"
        assert self._page_of == {digest: page for page, digest in self._digest_of.items()}, "the indexes disagree"
        assert all(page in self._digest_of for page in idle), "an idle page cannot be found"
        assert not any(page in self._digest_of for page in self._blank), "a blank page can be found"
