"""Granite 3's calls and reasoning."""

from llmc.runtime.frontend.parsers.object_format import ListFormat
from llmc.runtime.frontend.parsers.reader import SPACE, Reading
from llmc.runtime.frontend.parsers.reasoning import ReasoningParser
from llmc.runtime.frontend.parsers.think import Think


class PlainGranite(ListFormat):
    """Granite 3.1 writes this, as plain text, although its template asks for the control token."""

    opening = "<tool_call>["


class Granite(ListFormat):
    """<|tool_call|>[{"name": "f", "arguments": {"s": "x"}}]"""

    signs = markers = ("<|tool_call|>",)
    opening = "<|tool_call|>["
    other_spellings = (PlainGranite(),)


class GraniteReasoning(Think):
    """<think>...</think><response>...</response>"""

    signs = ("<think>", "<response>")

    def read(self, parser: ReasoningParser) -> Reading[None]:
        reader = parser.reader
        if parser.inside or (yield from reader.skip(self.opening)):
            yield from parser.read_reasoning((self.closing,))
            wrapped = yield from reader.skip("<response>")
            yield from reader.match(SPACE)
            if wrapped:
                yield from reader.until(("</response>",), parser.add_answer)
                yield from reader.skip("</response>")
        yield from reader.until((), parser.add_answer)
