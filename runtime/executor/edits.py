"""What a tree of guesses needs done to the cache and the penalty counts, before and after its step."""

from array import array
from collections.abc import Sequence

from llmc.runtime.messages.step import PAGE_TOKENS, Span


class Edits:
    """Gathers lists of Move and of Recount; see compiler/kernels/common/backend.h."""

    def __init__(self) -> None:
        self.leaves: dict[int, int] = {}  # by seat, the last token of the path that was kept
        self._spare_indices: dict[int, int] = {}
        self._moves, self._recounts = array("i"), array("i")

    def begin(self, spans: Sequence[Span], spare_indices: dict[int, int]) -> None:
        """Give each guess's seat the counts that its sequence would have, had it come that way."""
        self.leaves, self._spare_indices = {}, spare_indices
        for span in spans if spare_indices else ():
            if span.seq_index in spare_indices and span.sampling.penalized:
                for index, parent in enumerate(span.parents[1:], start=1):
                    self._recounts.extend(
                        (self._seq_index(span, parent), self._seq_index(span, index), span.tokens[index])
                    )

    def keep(self, span: Span, path: Sequence[int]) -> None:
        self.leaves[span.seq_index] = path[-1]
        for depth, index in enumerate(path):
            if index != depth:
                self._moves.extend((_slot(span, index), _slot(span, depth)))
        if span.sampling.penalized and path[-1]:
            self._recounts.extend((self._seq_index(span, path[-1]), span.seq_index, -1))

    def take(self) -> tuple[bytes, bytes] | None:
        if not (self._moves or self._recounts):
            return None
        lists = self._moves.tobytes(), self._recounts.tobytes()
        del self._moves[:], self._recounts[:]
        return lists

    def _seq_index(self, span: Span, index: int) -> int:
        return self._spare_indices[span.seq_index] + index - 1 if index else span.seq_index


def _slot(span: Span, index: int) -> int:
    page, place = divmod(span.start + index, PAGE_TOKENS)
    return span.pages[page] * PAGE_TOKENS + place
