"""Lets a parser be written as straight-line code, though its text arrives a token at a time.

A parser is a generator that yields whenever it needs more text. Its result must not depend on how the text was cut.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from llmc.runtime.frontend.events import Event

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Sink = Callable[[str], object]

MAX_HELD_CHARACTERS = 256  # a longer name is none, and a longer run of whitespace is text whatever follows it
SPACE = re.compile(rf"\s{{0,{MAX_HELD_CHARACTERS}}}")
NAME = re.compile(rf"[\w.:/-]{{0,{MAX_HELD_CHARACTERS}}}")
ATOM = re.compile(r'<[^<>\s]+>|\[[A-Z/_]+\]|<?[^\s<{}\[\]",:]+|\S')  # a marker, a word or a punctuation mark


class Mismatch(Exception):
    """The text is not what was expected."""


class Reader:
    def __init__(self) -> None:
        self.text = ""  # arrived, and not yet read
        self.ended = False  # no more will arrive
        self.cut = False  # it ended at a limit, and not where the model meant it to
        self._taken: list[str] = []  # since the outermost attempt began
        self._attempts = 0

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        if self._attempts:
            self._taken.append(taken)
        return taken

    def attempt(self, reading: Reading[object], *, keep: bool = True) -> Reading[bool]:
        """Whether `reading` succeeds. If it does not, or unless `keep`, what it read is put back."""
        mark, succeeded = len(self._taken), True
        self._attempts += 1
        try:
            yield from reading
        except Mismatch:
            succeeded = False
        self._attempts -= 1
        if not (succeeded and keep):
            self.text = "".join(self._taken[mark:]) + self.text
            del self._taken[mark:]
        elif not self._attempts:
            self._taken.clear()
        return succeeded

    def accept(self, *options: str) -> Reading[str | None]:
        """Read whichever of `options` comes next, if any does. None may be the start of another."""
        while True:
            for option in options:
                if self.text.startswith(option):
                    return self.take(len(option))
            if self.ended or not any(option.startswith(self.text) for option in options):
                return None
            yield

    def expect(self, literal: str) -> Reading[None]:
        """Read `literal`, with any whitespace or none before each of its markers, words and punctuation marks."""
        for atom in atoms(literal):
            yield from self.match(SPACE)
            if not (yield from self.accept(atom)):
                raise Mismatch

    def skip(self, literal: str) -> Reading[bool]:
        """As `expect`, but it may be missing."""
        return self.attempt(self.expect(literal))

    def follows(self, literal: str) -> Reading[bool]:
        """Whether `literal` comes next. Nothing is read."""
        return self.attempt(self.expect(literal), keep=False)

    def match(self, run: re.Pattern[str]) -> Reading[str]:
        """Read a run of characters, which may be empty."""
        while (length := found.end() if (found := run.match(self.text)) else 0) == len(self.text) and not self.ended:
            yield
        return self.take(length)

    def until(self, ends: tuple[str, ...], sink: Sink, *, trim: bool = False) -> Reading[str | None]:
        """Give `sink` the text up to the first of `ends`, as it comes. Returns that end, unread, or None if none came.

        With `trim`, the whitespace before that end, or at the end of the output, is left unread too.
        """
        while True:
            found = _search_for(ends, trim, self.ended)(self.text)
            assert found  # it matches at the end of any text
            if found.start():
                sink(self.take(found.start()))
            if found["end"] or self.ended:
                return found["end"]
            yield


class OutputParser:
    """Splits one choice's text into events."""

    def __init__(self) -> None:
        self.reader = Reader()
        self.events: list[Event] = []  # not yet returned
        self._reading = self.read()

    def read(self) -> Reading[None]:
        """Read the whole output, and add to `events`."""
        raise NotImplementedError

    def feed(self, text: str) -> list[Event]:
        self.reader.text += text
        next(self._reading, None)
        events, self.events = self.events, []
        return events

    def flush(self, *, cut: bool) -> list[Event]:
        """The output has ended: return whatever is still held back."""
        self.reader.ended, self.reader.cut = True, cut
        return self.feed("")


@functools.cache
def atoms(literal: str) -> list[str]:
    return ATOM.findall(literal)


@functools.cache
def _search_for(ends: tuple[str, ...], trim: bool, ended: bool) -> Callable[[str], re.Match[str] | None]:
    """Finds the first place where one of `ends` is, or may be once more text has come."""
    starts = [] if ended else [re.escape(end[:length]) for end in ends for length in range(1, len(end))]
    whole = "|".join(map(re.escape, sorted(ends, key=len, reverse=True))) or "(?!)"
    return re.compile(rf"{SPACE.pattern * trim}(?:(?:{'|'.join(starts)})?\Z|(?P<end>{whole}))").search
