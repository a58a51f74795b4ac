"""What a tree of guesses needs done to the cache and the penalty counts, before and after its step."""

from array import array
from collections.abc import Sequence

from llmc.runtime.messages.step import PAGE_TOKENS, Span


class Edits:
    """Gathers lists of Move and of Recount; see compiler/kernels/common/backend.h."""

    def __init__(self) -> None:
        self.leaves: dict[int, int] = {}  # by seat, the last token of the path that was kept
        self._spare_seats: dict[int, int] = {}
        self._moves, self._recounts = array("i"), array("i")

    def begin(self, spans: Sequence[Span], spare_seats: dict[int, int]) -> None:
        """Give each guess's seat the counts that its sequence would have, had it come that way."""
        self.leaves, self._spare_seats = {}, spare_seats
        for span in spans if spare_seats else ():
            if span.seat in spare_seats and span.sampler.penalized:
                for index, parent in enumerate(span.parents[1:], start=1):
                    self._recounts.extend((self._seat(span, parent), self._seat(span, index), span.tokens[index]))

    def keep(self, span: Span, path: Sequence[int]) -> None:
        self.leaves[span.seat] = path[-1]
        for depth, index in enumerate(path):
            if index != depth:
                self._moves.extend((_slot(span, index), _slot(span, depth)))
        if span.sampler.penalized and path[-1]:
            self._recounts.extend((self._seat(span, path[-1]), span.seat, -1))

    def take(self) -> tuple[bytes, bytes] | None:
        if not (self._moves or self._recounts):
            return None
        lists = self._moves.tobytes(), self._recounts.tobytes()
        del self._moves[:], self._recounts[:]
        return lists

    def _seat(self, span: Span, index: int) -> int:
        return self._spare_seats[span.seat] + index - 1 if index else span.seat


def _slot(span: Span, index: int) -> int:
    page, place = divmod(span.start + index, PAGE_TOKENS)
    return span.pages[page] * PAGE_TOKENS + place
