"""Matchers for what a grammar cannot say: a budget of reasoning tokens, and banned runs of tokens."""

import codecs
import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Self

from llmc.runtime.messages.request import CANNOT_FOLLOW, GrammarMatcher, ReasoningBudget, RequestError


class AnyToken:
    allows_all = True

    def __init__(self, vocabulary: int) -> None:
        self._mask = ((1 << vocabulary) - 1).to_bytes(-(-vocabulary // 32) * 4, "little")

    def mask(self) -> bytes:
        return self._mask

    def accept(self, token: int) -> bool:
        return False

    def after(self, token: int) -> Self:
        return self


class Narrowing:
    """Allows less than another matcher does. A subclass keeps its state in attributes that it replaces."""

    def __init__(self, inner: GrammarMatcher) -> None:
        self.inner = inner

    @property
    def allows_all(self) -> bool:
        return False

    def advance(self, token: int) -> None:
        """Move its own state, and not the inner matcher's."""
        raise NotImplementedError

    def accept(self, token: int) -> bool:
        self.advance(token)
        return self.inner.accept(token)

    def after(self, token: int) -> Self | None:
        if (inner := self.inner.after(token)) is None:
            return None
        further = copy.copy(self)
        further.inner = inner
        further.advance(token)
        return further


class BudgetMatcher(Narrowing):
    """Once reasoning has had its tokens, allows only those that close it, as soon as the inner matcher does."""

    def __init__(self, inner: GrammarMatcher, budget: ReasoningBudget, piece: Callable[[int], bytes]) -> None:
        super().__init__(inner)
        self._budget, self._piece = budget, piece
        self._opening = b"".join(budget.opening.split())  # what has yet to come of it, whitespace aside
        self._over = False  # the answer has begun
        self._used = self._forced = 0
        self._tail = b""  # the reasoning's last bytes

    @property
    def allows_all(self) -> bool:
        return self._over and self.inner.allows_all

    def mask(self) -> bytes:
        mask = self.inner.mask()
        if not self._must_close():
            return mask
        token = self._budget.closing_tokens[self._forced]
        return (1 << token).to_bytes(len(mask), "little") if mask[token // 8] >> token % 8 & 1 else mask

    def advance(self, token: int) -> None:
        if self._over:
            return
        piece = self._piece(token)
        if self._opening:
            solid = b"".join(piece.split())
            self._over = not (self._opening.startswith(solid) or solid.startswith(self._opening))
            self._opening = self._opening[len(solid) :]
            return
        forced = self._must_close() and token == self._budget.closing_tokens[self._forced]
        self._forced = self._forced + 1 if forced else 0
        self._used += 1
        text = self._tail + piece
        self._over = self._budget.closing in text or self._forced == len(self._budget.closing_tokens)
        self._tail = text[-len(self._budget.closing) - 4 :]

    def _must_close(self) -> bool:
        if self._over or self._opening or self._used < self._budget.tokens:
            return False
        unfinished = len(self._tail) - codecs.utf_8_decode(self._tail, "replace", False)[1]
        return not unfinished or self._used >= self._budget.tokens + 8  # a character may be finished first


class BadWordsMatcher(Narrowing):
    """Bans the last token of each run, wherever the tokens before it have just come."""

    def __init__(self, inner: GrammarMatcher, runs: Sequence[Sequence[int]]) -> None:
        super().__init__(inner)
        self._runs = runs
        self._recent: tuple[int, ...] = ()

    # These two are made on first use, so that the choices in a long queue share their request's runs.
    @functools.cached_property
    def _banned_after(self) -> dict[tuple[int, ...], list[int]]:
        banned = defaultdict(list)
        for *before, last in self._runs:
            banned[tuple(before)].append(last)
        return banned

    @functools.cached_property
    def _longest(self) -> int:
        return max(map(len, self._banned_after))

    def mask(self) -> bytes:
        mask = bytearray(self.inner.mask())
        for start in range(len(self._recent) + 1):
            for token in self._banned_after.get(self._recent[start:], ()):
                mask[token // 8] &= ~(1 << token % 8)
        if mask.count(0) == len(mask):
            raise RequestError(f"{CANNOT_FOLLOW}bad_words bans every token that could come next.")
        return bytes(mask)

    def advance(self, token: int) -> None:
        self._recent = (*self._recent, token)[-self._longest :] if self._longest else ()
