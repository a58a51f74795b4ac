"""What a format of reasoning is, and the parser that takes reasoning out of an output."""

from typing import ClassVar, Literal

from llmc.runtime.frontend.events import ReasoningDelta, TextDelta
from llmc.runtime.frontend.parsers.reader import SPACE, OutputParser, Reading, atoms
from llmc.runtime.grammar.rules import Rules

# Where the prompt leaves the model: it may begin to reason, it is reasoning, or its reasoning is over.
Stage = Literal["before", "inside", "after"]


class ReasoningFormat:
    """An output is: opening, reasoning, closing, and the answer. To add a format, name it in `REASONING_FORMATS`."""

    signs: ClassVar[tuple[str, ...]]  # a chat template uses this format if its source has all of these
    markers: ClassVar[tuple[str, ...]]  # the strings that a tokenizer may have as single tokens
    opening: ClassVar[str]
    closing: ClassVar[str]
    answer_opening: ClassVar[str] = ""  # what an answer in words must start with

    def stage_after(self, prompt: str) -> Stage:
        end = prompt[-256:].rstrip()
        return "inside" if end.endswith(self.opening.rstrip()) else "after" if end.endswith(self.closing) else "before"

    def read(self, parser: "ReasoningParser") -> Reading[None]:
        if parser.inside or (yield from parser.reader.skip(self.opening)):
            yield from parser.read_reasoning((self.closing,))
            yield from parser.reader.match(SPACE)
        yield from parser.reader.until((), parser.add_answer)

    def grammar(self, rules: Rules, stage: Stage) -> str:
        """Lark for all that comes before the answer."""
        rest = f"{rules.text_until(self.closing, other_tokens=True)} {self.grammar_between(rules)}"
        if stage == "before":
            return f"({rules.literal(self.opening, self.markers)} {rest})?"
        return rest if stage == "inside" else ""

    def unfinished_grammar(self, rules: Rules, stage: Stage) -> str:
        """Lark for an output that ends while the model is reasoning."""
        opening = rules.literal(self.opening, self.markers) if stage == "before" else ""
        return f"{opening} {rules.text([self.closing], other_tokens=True)}"

    def grammar_between(self, rules: Rules) -> str:
        return r"/[ \n]{1,4}/?"

    @property
    def trigger(self) -> str:
        return atoms(self.opening)[0]


class ReasoningParser(OutputParser):
    """Gives reasoning without its markers and the whitespace around it, and the answer as text."""

    def __init__(self, form: ReasoningFormat, stage: Stage) -> None:
        super().__init__()
        self.inside = stage == "inside"
        self._form = form

    def read(self) -> Reading[None]:
        yield from self._form.read(self)

    def read_reasoning(self, ends: tuple[str, ...]) -> Reading[None]:
        """Up to and including the first of `ends`."""
        self.inside = True
        yield from self.reader.match(SPACE)
        end = yield from self.reader.until(ends, self.add_reasoning, trim=True)
        yield from self.reader.match(SPACE)
        self.reader.take(len(end or ""))
        self.inside = False

    def add_reasoning(self, text: str) -> None:
        if text:
            self.events.append(ReasoningDelta(text))

    def add_answer(self, text: str) -> None:
        if text:
            self.events.append(TextDelta(text))


class VerbatimReasoningParser(ReasoningParser):
    """Drops nothing: the reasoning comes with its markers, so that the events add up to the output."""

    def read(self) -> Reading[None]:
        reader, form = self.reader, self._form
        if self.inside or (yield from reader.follows(form.opening)):
            self.inside = True
            end = yield from reader.until((form.closing,), self.add_reasoning)
            self.add_reasoning(reader.take(len(end or "")))
            self.inside = False
        yield from reader.until((), self.add_answer)
