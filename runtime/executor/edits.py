"""What a tree of draft tokens needs done to the cache and the penalty counts, before and after its step."""

from array import array
from collections.abc import Sequence

from llmc.abi import MOVE, RECOUNT, REPLAY
from llmc.runtime.messages.step import PAGE_TOKENS, EngineLimits, Span


class Edits:
    """Gathers lists of RECOUNT and REPLAY records, and one of MOVE records for each table of KV pages."""

    def __init__(self, limits: EngineLimits) -> None:
        self._limits = limits
        self.leaves: dict[int, int] = {}  # by seq_index, the last token of the path that was kept
        self._spare_indices: dict[int, int] = {}
        self._first_tokens: dict[int, int] = {}  # by seq_index, where its span starts in the step
        self._recounts, self._replays = bytearray(), bytearray()
        self._moves = [bytearray() for _ in range(1 + len(limits.window_pools))]

    def begin(self, spans: Sequence[Span], spare_indices: dict[int, int]) -> None:
        """Give each draft token's seq_index the counts that its sequence would have, had it come that way."""
        self.leaves, self._spare_indices = {}, spare_indices
        first = 0
        for span in spans if spare_indices else ():
            self._first_tokens[span.seq_index], first = first, first + len(span.tokens)
            if span.seq_index in spare_indices and span.sampling.penalized:
                for index, parent in enumerate(span.parents[1:], start=1):
                    source, target = self._seq_index(span, parent), self._seq_index(span, index)
                    self._recounts += RECOUNT.pack(source=source, target=target, token=span.tokens[index])

    def keep(self, span: Span, path: Sequence[int]) -> None:
        """Close the accepted tokens up in the cache, apply them to its states, and give it the counts of the last."""
        self.leaves[span.seq_index] = path[-1]
        for moves, pages in zip(self._moves, (span.pages, *span.window_pages), strict=True):
            for depth, index in enumerate(path):
                if index != depth:
                    moves += MOVE.pack(source=_slot(pages, span.start + index), target=_slot(pages, span.start + depth))
        if self._limits.has_state:
            first, source = self._first_tokens[span.seq_index], self._limits.source_slot(span)
            self._replays += REPLAY.pack(first_token=first, count=len(path), source=source, target=span.seq_index)
        if span.sampling.penalized and path[-1]:
            self._recounts += RECOUNT.pack(source=self._seq_index(span, path[-1]), target=span.seq_index, token=-1)

    def take(self) -> list[bytes] | None:
        """The recounts, the replays, and then each table's moves."""
        if not (self._recounts or self._replays or self._moves[0]):
            return None
        lists = [bytes(records) for records in (self._recounts, self._replays, *self._moves)]
        for records in (self._recounts, self._replays, *self._moves):
            records.clear()
        return lists

    def _seq_index(self, span: Span, index: int) -> int:
        return self._spare_indices[span.seq_index] + index - 1 if index else span.seq_index


def _slot(pages: "array[int]", index: int) -> int:
    return pages[index // PAGE_TOKENS] * PAGE_TOKENS + index % PAGE_TOKENS
