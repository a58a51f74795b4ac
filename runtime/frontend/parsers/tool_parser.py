"""Splits an answer into text and tool calls."""

from collections.abc import Collection, Mapping, Sequence

from llmc.runtime.frontend.events import TextDelta
from llmc.runtime.frontend.parsers.calls import Calls, Schema
from llmc.runtime.frontend.parsers.reader import SPACE, OutputParser, Reading
from llmc.runtime.frontend.parsers.reasoning import ReasoningFormat
from llmc.runtime.frontend.parsers.tool_format import ToolFormat


class ToolParser(OutputParser):
    """What turns out to be no call stays text. Only the whitespace before a call, and after a last one, is dropped."""

    def __init__(
        self,
        formats: Sequence[ToolFormat],
        schemas: Mapping[str, Schema],
        *,
        parallel: bool = True,
        enforced: Collection[str] = (),
        reasoning: ReasoningFormat | None = None,
    ) -> None:
        """Text between the markers of `reasoning` holds no call, even in the middle of an answer."""
        super().__init__()
        self._formats, self._calls = formats, Calls(self, schemas, parallel, enforced)
        self._reasoning = reasoning

    @property
    def in_arguments(self) -> bool:
        return self._calls.unfinished

    def read(self) -> Reading[None]:
        reader, formats, after_call = self.reader, self._formats, False
        later_formats = [one for one in formats if one.after_text]
        openings = (self._reasoning.opening,) if self._reasoning else ()
        triggers = (*(one.trigger for one in later_formats), *openings)
        while reader.text or not reader.ended:
            for one in formats:
                if (yield from reader.attempt(one.read(reader, self._calls))):
                    after_call = True
                    break
            else:
                space = yield from reader.match(SPACE)
                if self._reasoning and (opening := (yield from reader.accept(*openings))):
                    self._add_text(space + opening)
                    yield from reader.until((self._reasoning.closing,), self._add_text)
                elif reader.text or not after_call:
                    self._add_text(space + reader.take(1))
                formats, after_call = later_formats, False
                yield from reader.until(triggers, self._add_text, trim=True)

    def _add_text(self, text: str) -> None:
        if self.events and isinstance(last := self.events[-1], TextDelta):
            self.events[-1] = TextDelta(last.text + text)
        elif text:
            self.events.append(TextDelta(text))
