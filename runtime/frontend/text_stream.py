"""Turns a sequence's bytes into text that is safe to send: whole characters, and no part of a stop string."""

import codecs
from collections.abc import Collection, Sequence


class TextStream:
    """The pieces that `feed` and `flush` return add up to the same text however the bytes were cut."""

    def __init__(
        self, stops: Sequence[str] = (), kept: Collection[str] = (), *, drop_first_space: bool = False
    ) -> None:
        """The stops that are `kept` are sent too."""
        self.stopped = False
        self.stop: str | None = None  # the one that came
        self.characters = 0  # decoded so far, held ones included
        self.stops, self._kept = stops, kept
        self._initials = {stop[0] for stop in stops}
        self._drop_space = drop_first_space
        self._bytes = b""  # an unfinished character
        self._held = ""  # text that a stop string starts with, or that was cut off

    @property
    def withheld(self) -> int:
        return len(self._held)

    def feed(self, piece: bytes, may_stop: bool = True) -> str:
        """The text that can now be sent. Unless `may_stop`, a complete stop string is ordinary text."""
        data = self._bytes + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._bytes = data[used:]
        if self._drop_space and text:
            text, self._drop_space = text.removeprefix(" "), False
        self.characters += len(text)
        return self.cut(text, may_stop) if self.stops else text

    def cut(self, text: str, may_stop: bool = True) -> str:
        """As `feed`, for text that is already decoded."""
        if self.stopped:
            return ""
        text, self._held = self._held + text, ""
        if may_stop and (found := [(start, stop) for stop in self.stops if (start := text.find(stop)) >= 0]):
            start, stop = min(found)
            end = start + len(stop) * (stop in self._kept)
            self.stopped, self.stop, self._held = True, stop, text[end:]
            return text[:end]
        for start, character in enumerate(text):
            if character in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) and stop != tail for stop in self.stops):
                    self._held = tail
                    return text[:start]
        return text

    def flush(self) -> str:
        """What is still held when the sequence ends. An unfinished character becomes U+FFFD."""
        return "" if self.stopped else self._held + self._bytes.decode(errors="replace")
