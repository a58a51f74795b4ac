"""One choice's tokens to events: decode them, take out the reasoning, cut at a stop string, and find the calls."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from llmc.runtime.frontend.events import Event, Finished, ReasoningDelta, TextDelta, ToolCallDelta
from llmc.runtime.frontend.parsers.reasoning import ReasoningParser, VerbatimReasoningParser
from llmc.runtime.frontend.parsers.tool_parser import ToolParser
from llmc.runtime.frontend.text_stream import TextStream
from llmc.runtime.frontend.tokenizer import Tokenizer
from llmc.runtime.messages.request import Finish


@functools.lru_cache(maxsize=1 << 14)
def _text_events(text: str) -> tuple[Event, ...]:
    """Cached because tokens recur, and a lookup is several times cheaper than making the event."""
    return (TextDelta(text),) if text else ()


@dataclass(slots=True)
class Detokenizer:
    tokenizer: Tokenizer
    text: TextStream  # the whole output
    textless: frozenset[int]  # the control and stop tokens that add nothing to it
    reasoning: ReasoningParser | None = None
    answer: TextStream | None = None  # what follows the reasoning, if that has stop strings of its own
    tools: ToolParser | None = None
    own_stops: Sequence[str] = ()  # the request's stop strings, as against the template's
    unseen_markers: Sequence[str] = ()  # control tokens that only the reasoning parser is to see

    stopped: bool = False  # a stop string has come, and `finish` must follow
    reasoning_tokens: int = 0
    _tokens: int = 0
    _has_calls: bool = False

    @property
    def has_stop_strings(self) -> bool:
        return bool(self.text.stops or self.answer)

    @property
    def released(self) -> int:
        """How many characters are known to come before any stop string."""
        return self.text.characters - self.text.withheld - (self.answer.withheld if self.answer else 0)

    def feed(self, token: int, may_stop: bool = True) -> Sequence[Event]:
        """The next token's events."""
        text = "" if token in self.textless else self.text.feed(self.tokenizer.piece(token), may_stop)
        self.stopped = self.text.stopped
        if not (reasoning := self.reasoning):
            return self._find_calls(text) if self.tools else _text_events(text)
        self._tokens += 1
        was_inside, events = reasoning.inside, reasoning.feed(text)
        if was_inside or reasoning.inside:
            self.reasoning_tokens = self._tokens
        return self._after_reasoning(events, may_stop)

    def finish(self, reason: Finish) -> list[Event]:
        """Everything that was held back, and then `Finished`."""
        text = self.text.flush()
        if self.reasoning:
            held = self.reasoning.feed(text) + self.reasoning.flush(cut=reason == "length")
            events = self._after_reasoning(held, True) + self._find_calls(self.answer.flush() if self.answer else "")
        else:
            events = self._find_calls(text)
        stop = (self.answer and self.answer.stop) or self.text.stop
        own_stop = stop if stop in self.own_stops else None
        cut_call = False  # by a stop string: an agent must not run it
        if self.tools:
            cut_call = own_stop is not None and self.tools.in_arguments
            events += self._note_calls(self.tools.flush(cut=reason == "length" or own_stop is not None))
        reason = "stop" if self.stopped else reason
        called = self._has_calls and reason == "stop" and not cut_call
        return [*events, Finished("tool_calls" if called else reason, own_stop)]

    def _after_reasoning(self, split: list[Event], may_stop: bool) -> list[Event]:
        events: list[Event] = []
        for event in split:
            if isinstance(event, TextDelta):
                events += self._find_calls(self.answer.cut(event.text, may_stop) if self.answer else event.text)
                if self.answer and self.answer.stopped:
                    self.stopped = True
                    break
            elif isinstance(event, ReasoningDelta) and isinstance(self.reasoning, VerbatimReasoningParser):
                text = event.text
                for marker in self.unseen_markers:
                    text = text.replace(marker, "")
                events += _text_events(text)
            else:
                events.append(event)
        return events

    def _find_calls(self, text: str) -> list[Event]:
        return self._note_calls(self.tools.feed(text)) if self.tools and text else [*_text_events(text)]

    def _note_calls(self, events: list[Event]) -> list[Event]:
        for event in events:
            self._has_calls |= type(event) is ToolCallDelta
        return events
