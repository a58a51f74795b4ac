"""Drafts the text as going on as it did when it last ended the same way."""

import itertools
import sys
from weakref import WeakKeyDictionary

from llmc.runtime.engine.sequence import Sequence
from llmc.runtime.engine.speculation.proposer import Candidate, Level, Proposer

SHORTEST_MATCH, LONGEST_MATCH = 2, 24  # tokens
EVEN_ODDS = 2.5  # the length of match that is right half the time, until measured


def longest_match(text: str) -> tuple[int, int]:
    """The length of the longest ending that also comes earlier, and where it last ended. (0, 0) if none does."""
    length, end, wanted, limit = 0, 0, SHORTEST_MATCH, len(text) - 1
    while wanted <= LONGEST_MATCH and (start := text.rfind(text[-wanted:], 0, limit)) >= 0:
        length, end = wanted, start + wanted
        while length < min(end, LONGEST_MATCH) and text[end - length - 1] == text[-length - 1]:
            length += 1
        wanted, limit = length + 1, end
    return length, end


class Ngram(Proposer):
    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._texts: WeakKeyDictionary[Sequence, str] = WeakKeyDictionary()  # a character a token, for str's search

    def look_up(self, sequence: Sequence, depth: int) -> list[Level]:
        tokens, text = sequence.tokens, self._texts.get(sequence, "")
        text = self._texts[sequence] = text + "".join([chr(token % sys.maxunicode) for token in tokens[len(text) :]])
        length, end = longest_match(text)
        if not length:
            return []
        # A continuation that reaches the present repeats itself. Ids beyond the vocabulary are never sampled.
        following = itertools.takewhile(self._vocabulary.__gt__, itertools.cycle(tokens[end : end + depth]))
        matches = zip(range(length, length + depth), following, strict=False)
        return [[Candidate(token, matched / (matched + EVEN_ODDS))] for matched, token in matches]
