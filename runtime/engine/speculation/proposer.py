"""What a source of draft tokens offers the speculator."""

from collections import abc
from typing import NamedTuple

from llmc.runtime.engine.sequence import Sequence


class Candidate(NamedTuple):
    token: int
    confidence: float  # the proposer's own idea of its chance, if the text before it is right


Level = list[Candidate]  # rivals for one place in the text; any of them may follow any of the level before


class Proposer:
    """A wrong draft token costs only time, so nothing that a proposer does can change the output."""

    # For each level that `deepen` can make, the confidences to expect. Empty if `look_up` gives all there is.
    outlook: abc.Sequence[abc.Sequence[float]] = ()

    def look_up(self, sequence: Sequence, depth: int) -> list[Level]:
        """Up to `depth` levels that cost next to nothing."""
        return []

    def deepen(self, sequences: list[Sequence], depth: int) -> list[Level]:
        """Each sequence's level `depth`, or an empty one. The calls before a step count up from 0."""
        raise NotImplementedError

    def lag(self, sequence: Sequence) -> int:
        """The tokens that `catch_up` must read before the sequence can be deepened."""
        return 0

    def catch_up(self, sequence: Sequence) -> int:
        """Read some of them, and say how many."""
        raise NotImplementedError
