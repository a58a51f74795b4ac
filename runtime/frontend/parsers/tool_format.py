"""What a tool format is. To add one, write a short file beside this and name it in `registry.TOOL_FORMATS`.

A format states the text around a call's name and arguments. Reading calls, writing them into a prompt and the grammar
that forces them all follow from that.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from llmc.runtime.frontend.parsers.calls import Calls, Schema
from llmc.runtime.frontend.parsers.json_text import read_object
from llmc.runtime.frontend.parsers.reader import NAME, SPACE, Mismatch, Reader, Reading, atoms
from llmc.runtime.grammar.rules import Rules


class ToolFormat:
    """Several calls are: opening, head, arguments, tail, separator, head, arguments, tail, closing.

    Here the arguments are a JSON object.
    """

    signs: ClassVar[tuple[str, ...]]  # a chat template uses this format if its source has all of these
    markers: ClassVar[tuple[str, ...]] = ()  # the strings that a tokenizer may have as single tokens
    stops: ClassVar[tuple[str, ...]] = ()  # tokens with which the model hands over to the tools
    opening: ClassVar[str] = ""
    head: ClassVar[str]  # NAME stands for the function's
    tail: ClassVar[str] = ""
    separator: ClassVar[str | None] = ""  # None: an answer has one call at most
    closing: ClassVar[str] = ""
    after_text: ClassVar[bool] = True  # whether calls may follow text
    other_spellings: ClassVar[tuple["ToolFormat", ...]] = ()  # read and enforced too, but never written or forced

    @property
    def trigger(self) -> str:
        """What calls start with."""
        return atoms(self.opening + self.head)[0]

    # ---- Reading

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        """Read one or more calls. Raises Mismatch if there is none here."""
        yield from reader.expect(self.opening)
        yield from self.read_call(reader, calls)
        while (yield from reader.attempt(self._read_further(reader, calls))):
            pass
        yield from reader.skip(self.closing)

    def read_call(self, reader: Reader, calls: Calls) -> Reading[None]:
        before, _, after = self.head.partition("NAME")
        yield from reader.expect(before)
        yield from reader.match(SPACE)
        name = yield from reader.match(NAME)
        yield from reader.expect(after)
        if not (yield from self.arguments_follow(reader)):
            raise Mismatch
        yield from self.stream_call(reader, calls, name)
        for atom in atoms(self.tail):
            yield from reader.skip(atom)

    def stream_call(self, reader: Reader, calls: Calls, name: str) -> Reading[None]:
        """Send a call whose name has been read, and its arguments as they come."""
        calls.begin(name)
        calls.unfinished = True
        yield from self.read_arguments(reader, calls)
        calls.unfinished = False

    def arguments_follow(self, reader: Reader) -> Reading[bool]:
        return reader.follows("{")

    def read_arguments(self, reader: Reader, calls: Calls) -> Reading[None]:
        return read_object(reader, calls.add, self.markers)

    def _read_further(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from reader.skip(self.separator or "")
        yield from self.read_call(reader, calls)

    # ---- Writing

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        """The text of calls, each given as its name and arguments."""
        written = (self.head.replace("NAME", name) + self.write_arguments(given) + self.tail for name, given in calls)
        return self.opening + (self.separator or "").join(written) + self.closing

    def write_arguments(self, arguments: Mapping[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    # ---- Forcing

    def grammar(self, rules: Rules, schemas: Mapping[str, Schema], parallel: bool) -> list[str]:
        """Lark for one call or, if `parallel`, several. The first item matches the trigger."""
        first, tail = rules.terminals(self.head, self.markers)[0], rules.literal(self.tail, self.markers)
        options = []
        for name, schema in schemas.items():
            head = rules.terminals(self.head.replace("NAME", name), self.markers)[1:]
            options.append(" ".join([*head, self.arguments_grammar(rules, schema), tail]))
        call = rules.add(" | ".join(options))
        items = [*rules.terminals(self.opening, self.markers), first, call]
        if parallel and self.separator is not None:
            items.append(f"({rules.literal(self.separator, self.markers)} {first} {call})*")
        return [*items, rules.literal(self.closing, self.markers)]

    def arguments_grammar(self, rules: Rules, schema: Schema) -> str:
        return rules.json(schema)
