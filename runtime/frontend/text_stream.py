"""Turns a sequence's bytes into text that is safe to send: whole characters, and no part of a stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    """The pieces that `feed` and `flush` return add up to the same text however the bytes were cut."""

    def __init__(self, stops: Sequence[str] = (), *, drop_first_space: bool = False) -> None:
        self.stopped = False
        self.characters = 0  # decoded so far, held ones included
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._drop_space = drop_first_space
        self._bytes = b""  # an unfinished character
        self._held = ""  # text that a stop string starts with

    def feed(self, piece: bytes, may_stop: bool = True) -> str:
        """The text that can now be sent. Unless `may_stop`, a complete stop string is ordinary text."""
        data = self._bytes + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._bytes = data[used:]
        if self._drop_space and text:
            text, self._drop_space = text.removeprefix(" "), False
        self.characters += len(text)
        if not self._stops:
            return text
        text, self._held = self._held + text, ""
        if may_stop and (found := [start for stop in self._stops if (start := text.find(stop)) >= 0]):
            self.stopped = True
            return text[: min(found)]
        for start, character in enumerate(text):
            if character in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) and stop != tail for stop in self._stops):
                    self._held = tail
                    return text[:start]
        return text

    def flush(self) -> str:
        """What is still held when the sequence ends. An unfinished character becomes U+FFFD."""
        return "" if self.stopped else self._held + self._bytes.decode(errors="replace")
