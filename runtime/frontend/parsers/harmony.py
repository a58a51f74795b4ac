"""gpt-oss's output: a row of messages, each with a header that names its channel and perhaps a function to call."""

import re

from llmc.runtime.frontend.parsers.reader import Reading
from llmc.runtime.frontend.parsers.reasoning import ReasoningFormat, ReasoningParser
from llmc.runtime.frontend.parsers.tool_format import ToolFormat
from llmc.runtime.grammar.rules import Rules

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
MARKERS = (START, CHANNEL, MESSAGE, END, "<|constrain|>")
RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")  # before the channel, or after it


class Harmony(ToolFormat):
    signs = (CHANNEL, MESSAGE)
    markers = MARKERS
    stops = ("<|call|>",)
    head = f"{CHANNEL}commentary to=functions.NAME <|constrain|>json{MESSAGE}"
    separator = None


class HarmonyReasoning(ReasoningFormat):
    """The channel `analysis` is reasoning. A call goes on with its header in the one form that `Harmony` reads."""

    signs = (CHANNEL, MESSAGE)
    markers = MARKERS
    opening, closing = f"{CHANNEL}analysis{MESSAGE}", END
    answer_opening = f"{CHANNEL}final{MESSAGE}"

    def read(self, parser: ReasoningParser) -> Reading[None]:
        reader, has_text = parser.reader, False
        if parser.inside:
            yield from parser.read_reasoning((END,))
        while reader.text or not reader.ended:
            yield from reader.skip(f"{START}assistant")
            pieces: list[str] = []
            yield from reader.until((MESSAGE,), pieces.append)
            header = "".join(pieces)
            if not (yield from reader.accept(MESSAGE)):  # a header that was cut short, or text with none
                return parser.add_answer("" if reader.cut and header.lstrip().startswith(("<|", "to=")) else header)
            if recipient := RECIPIENT.search(header):
                parser.add_answer(Harmony.head.replace("NAME", recipient[1]))
            elif f"{CHANNEL}analysis" in header:
                yield from parser.read_reasoning((END,))
                continue
            else:  # a preamble and the final answer are paragraphs of one text
                parser.add_answer("\n\n" * has_text)
                has_text = True
            yield from reader.until((END,), parser.add_answer)
            yield from reader.accept(END)

    def grammar_between(self, rules: Rules) -> str:
        return rules.literal(f"{START}assistant", MARKERS)
