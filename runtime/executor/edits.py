"""What a tree of draft tokens needs done to the cache and the penalty counts, before and after its step."""

from array import array
from collections.abc import Sequence

from llmc.abi import MOVE, RECOUNT
from llmc.runtime.messages.step import PAGE_TOKENS, Span


class Edits:
    """Gathers a list of RECOUNT records, and one of MOVE records for each page table."""

    def __init__(self, tables: int) -> None:
        self.leaves: dict[int, int] = {}  # by seq_index, the last token of the path that was kept
        self._spare_indices: dict[int, int] = {}
        self._recounts, self._moves = bytearray(), [bytearray() for _ in range(tables)]

    def begin(self, spans: Sequence[Span], spare_indices: dict[int, int]) -> None:
        """Give each draft token's seq_index the counts that its sequence would have, had it come that way."""
        self.leaves, self._spare_indices = {}, spare_indices
        for span in spans if spare_indices else ():
            if span.seq_index in spare_indices and span.sampling.penalized:
                for index, parent in enumerate(span.parents[1:], start=1):
                    source, target = self._seq_index(span, parent), self._seq_index(span, index)
                    self._recounts += RECOUNT.pack(source=source, target=target, token=span.tokens[index])

    def keep(self, span: Span, path: Sequence[int]) -> None:
        """Close the accepted tokens up in the cache, and give the sequence the counts of the last."""
        self.leaves[span.seq_index] = path[-1]
        for moves, pages in zip(self._moves, (span.pages, *span.window_pages), strict=True):
            for depth, index in enumerate(path):
                if index != depth:
                    moves += MOVE.pack(source=_slot(pages, span.start + index), target=_slot(pages, span.start + depth))
        if span.sampling.penalized and path[-1]:
            self._recounts += RECOUNT.pack(source=self._seq_index(span, path[-1]), target=span.seq_index, token=-1)

    def take(self) -> list[bytes] | None:
        """The recounts, and then each table's moves."""
        if not (self._recounts or self._moves[0]):
            return None
        lists = [bytes(records) for records in (self._recounts, *self._moves)]
        for records in (self._recounts, *self._moves):
            records.clear()
        return lists

    def _seq_index(self, span: Span, index: int) -> int:
        return self._spare_indices[span.seq_index] + index - 1 if index else span.seq_index


def _slot(pages: "array[int]", index: int) -> int:
    return pages[index // PAGE_TOKENS] * PAGE_TOKENS + index % PAGE_TOKENS
