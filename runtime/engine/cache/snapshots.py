"""Copies of recurrent states, from which a prompt that starts the same way can resume.

A state cannot be cut back to a prefix as pages can, so a prefix is reusable only where a snapshot was taken. Snapshots
lie on page borders, and are published under the digest of the page before them.
"""

from collections.abc import Iterable

from llmc.runtime.engine.cache.pages import PagePool
from llmc.runtime.engine.sequence import Sequence
from llmc.runtime.messages.step import NO_SNAPSHOT, PAGE_TOKENS, Snapshot, Span

# A chat's next prompt may lack the last few tokens of this one: templates drop the `<think>` that opened an answer.
UNSTABLE_TOKENS = 8
INTERVAL = 256  # tokens. A step that passes a multiple takes a snapshot at the last one.


class Snapshots:
    """A sequence holds a snapshot from when it is chosen until the step that reads or writes it is submitted."""

    def __init__(self, count: int) -> None:
        self._pool = PagePool(count)

    @staticmethod
    def prompt_end(sequence: Sequence) -> int:
        """Where its prompt's last snapshot goes."""
        return max(0, sequence.prompt_length - UNSTABLE_TOKENS) // PAGE_TOKENS * PAGE_TOKENS

    @staticmethod
    def drafts_end(sequence: Sequence) -> int:
        """Draft tokens stop short of the next border, since a step's snapshots are placed before it gets them."""
        return (sequence.computed // INTERVAL + 1) * INTERVAL - 1

    def latest(self, sequence: Sequence, pages: int) -> int:
        """The longest prefix of up to so many pages that has one."""
        while pages and self._pool.find(sequence.digests[pages - 1]) is None:
            pages -= 1
        return pages

    def admit(self, sequence: Sequence, cached_pages: int) -> None:
        if cached_pages and (number := self._pool.find(sequence.digests[cached_pages - 1])) is not None:
            self._pool.share([number])
            sequence.restore = number

    def place(self, sequence: Sequence, span: Span) -> None:
        """Tell a span that is sure to run which snapshot to start from, and which to take."""
        if sequence.restore != NO_SNAPSHOT:
            span.restore, sequence.restore = sequence.restore, NO_SNAPSHOT
            sequence.snapshots.append((Snapshot(span.start, span.restore), True))
        start, end = span.start, span.start + len(span.tokens)
        if start >= sequence.prompt_length and start // INTERVAL == end // INTERVAL:
            return
        # The likely places for another prompt to leave this text: near its end, and where an earlier one did.
        prompt_end = self.prompt_end(sequence)
        likely = (prompt_end, min(sequence.shared_pages * PAGE_TOKENS, prompt_end))
        taken = []
        for tokens in dict.fromkeys((*likely, end // INTERVAL * INTERVAL)):
            if start < tokens <= end and self._pool.available and not self._exists(sequence, tokens):
                taken.append(Snapshot(tokens, self._pool.take()))
                sequence.snapshots.append((taken[-1], tokens in likely))
        span.snapshots = taken

    def commit(self, sequence: Sequence) -> None:
        """Publish those whose text is known. An overlapped step runs a token ahead of it."""
        if not sequence.snapshots:
            return
        held, sequence.snapshots = sequence.snapshots, []
        for snapshot, likely in held:
            if snapshot.tokens > len(sequence.tokens):
                sequence.snapshots.append((snapshot, likely))
                continue
            digest = sequence.digests[snapshot.tokens // PAGE_TOKENS - 1]
            self._pool.publish(snapshot.number, digest)
            self._pool.release([snapshot.number])
            self._pool.protect([digest] * likely)

    def release(self, sequence: Sequence) -> None:
        self._pool.release(self._held_by(sequence))
        sequence.restore, sequence.snapshots = NO_SNAPSHOT, []

    def audit(self, running: Iterable[Sequence]) -> None:
        self._pool.audit(map(self._held_by, running))

    def _exists(self, sequence: Sequence, tokens: int) -> bool:
        page = tokens // PAGE_TOKENS - 1
        return page < len(sequence.digests) and self._pool.find(sequence.digests[page]) is not None

    @staticmethod
    def _held_by(sequence: Sequence) -> list[int]:
        numbers = [sequence.restore, *(snapshot.number for snapshot, _ in sequence.snapshots)]
        return [number for number in numbers if number != NO_SNAPSHOT]
