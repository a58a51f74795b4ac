"""Chooses the replica for a prompt: the one that has its prefix cached, unless that one is much busier.

Engines do not report what they hold. What each was sent stands in for that, up to the size of its cache.
"""

from array import array
from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

from llmc.runtime.messages.request import EngineRequest
from llmc.runtime.messages.step import PAGE_TOKENS

# A replica is much busier than another with so many more sequences, if it also has so many times as many.
MORE_SEQUENCES, TIMES_AS_MANY = 8, 1.5
# A prefix that prompts keep branching from, such as a system prompt, is worth having on every replica. It makes up for
# only one more sequence for each so many of its tokens.
SHARED_TOKENS_PER_SEQUENCE = 256


class Prefix(NamedTuple):
    digest: int
    tokens: int


def prefixes_of(request: EngineRequest) -> list[Prefix]:
    """Shortest first. They end on pages, each about a sixteenth longer than the last, so a long prompt has few."""
    tokens, prefixes = array("i", request.prompt), list[Prefix]()
    digest, start = hash(request.adapter.identity), 0
    while (end := start + PAGE_TOKENS * max(1, start // (16 * PAGE_TOKENS))) <= len(tokens):
        digest, start = hash((digest, tokens[start:end].tobytes())), end
        prefixes.append(Prefix(digest, end))
    return prefixes


class SentPrefixes:
    """Those that one replica was sent most recently."""

    def __init__(self) -> None:
        self.tokens = 0
        self._added: OrderedDict[int, int] = OrderedDict()  # what each adds to the one before it, oldest first
        self._reused: set[int] = set()  # those at which a prompt has left, or gone on from, an earlier one

    def longest(self, prefixes: list[Prefix]) -> Prefix:
        return next((prefix for prefix in reversed(prefixes) if prefix.digest in self._added), Prefix(0, 0))

    def is_shared(self, prefix: Prefix) -> bool:
        """A conversation's end is reused once, by its next turn."""
        return prefix.digest in self._reused

    def add(self, prefixes: list[Prefix], capacity: int) -> None:
        if (found := self.longest(prefixes)).tokens:
            self._reused.add(found.digest)
        starts = [0, *(prefix.tokens for prefix in prefixes)]
        for prefix, start in reversed(list(zip(prefixes, starts, strict=False))):  # so that ends are forgotten first
            self.tokens += prefix.tokens - start - self._added.pop(prefix.digest, 0)
            self._added[prefix.digest] = prefix.tokens - start
        while self.tokens > capacity:
            digest, tokens = self._added.popitem(last=False)
            self._reused.discard(digest)
            self.tokens -= tokens


def choose(prefixes: list[Prefix], loads: Mapping[SentPrefixes, int]) -> SentPrefixes:
    """`loads` has the sequences of each replica that may be chosen."""
    found = {sent: sent.longest(prefixes) for sent in loads}
    idlest = min(loads, key=lambda sent: (loads[sent], -found[sent].tokens, sent.tokens))
    for sent in sorted(loads, key=lambda sent: (-found[sent].tokens, loads[sent])):
        if (saved := found[sent].tokens - found[idlest].tokens) <= 0:
            break
        allowed = MORE_SEQUENCES
        if sent.is_shared(found[sent]):
            allowed = min(allowed, 1 + saved // SHARED_TOKENS_PER_SEQUENCE)
        if loads[sent] < max(loads[idlest] + allowed, TIMES_AS_MANY * loads[idlest]):
            return sent
    return idlest
