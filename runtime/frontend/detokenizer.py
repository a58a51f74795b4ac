"""One choice's tokens to events: decode them, cut the text at a stop string, and parse what is left."""

import functools
from collections import deque
from collections.abc import Sequence

from llmc.runtime.frontend.events import Event, Finished, TextDelta, ToolCallDelta
from llmc.runtime.frontend.parsers.parser import OutputParser
from llmc.runtime.frontend.text_stream import TextStream
from llmc.runtime.frontend.tokenizer import Tokenizer
from llmc.runtime.messages.request import Finish


@functools.lru_cache(maxsize=1 << 14)
def _text_events(text: str) -> tuple[Event, ...]:
    """Cached because tokens recur, and a lookup is several times cheaper than making the event."""
    return (TextDelta(text),) if text else ()


class Detokenizer:
    def __init__(
        self, tokenizer: Tokenizer, text: TextStream, textless: frozenset[int], parser: OutputParser | None = None
    ) -> None:
        """`textless` tokens, the control and stop tokens, add nothing to the text. Only the parser sees them."""
        self.text = text
        self._token_bytes, self._textless, self._parser = tokenizer.piece, textless, parser
        self._parsed = 0  # characters given to the parser
        self._controls: deque[tuple[int, int]] = deque()  # (character offset, token), behind text that is held back
        self._last_token = -1  # that had text
        self._has_calls = False

    def feed(self, token: int, may_stop: bool = True) -> Sequence[Event]:
        """The next token's events. If it completes a stop string, `text.stopped` is set, and `finish` must follow."""
        if self._parser is None:
            if token in self._textless:
                return ()
            return _text_events(self.text.feed(self._token_bytes(token), may_stop))
        if token in self._textless:
            self._controls.append((self.text.characters, token))
            return self._parse(self._parser, "")
        self._last_token = token
        return self._parse(self._parser, self.text.feed(self._token_bytes(token), may_stop))

    def finish(self, reason: Finish) -> list[Event]:
        """Everything that was held back, and then `Finished`."""
        if self._parser is None:
            return [*_text_events(self.text.flush()), Finished(reason)]
        events = self._parse(self._parser, self.text.flush()) + self._note_calls(self._parser.flush())
        return [*events, Finished("tool_calls" if self._has_calls and reason == "stop" else reason)]

    def _parse(self, parser: OutputParser, text: str) -> list[Event]:
        """Feed `text` to the parser, with each control token in its place. One must not overtake held-back text."""
        events: list[Event] = []
        while self._controls and self._controls[0][0] <= self._parsed + len(text):
            offset, control = self._controls.popleft()
            if before := text[: offset - self._parsed]:
                events += parser.feed(self._last_token, before)
            events += parser.feed(control, "")
            text, self._parsed = text[len(before) :], offset
        if text:
            events += parser.feed(self._last_token, text)
            self._parsed += len(text)
        return self._note_calls(events)

    def _note_calls(self, events: list[Event]) -> list[Event]:
        for event in events:
            self._has_calls |= type(event) is ToolCallDelta
        return events
