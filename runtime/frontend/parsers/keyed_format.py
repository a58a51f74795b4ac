"""Formats that write each argument by itself, with strings bare. Only the schema can tell 7 from "7" in them."""

import json
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from llmc.runtime.frontend.parsers.calls import Calls, Schema
from llmc.runtime.frontend.parsers.reader import MAX_HELD_CHARACTERS, Mismatch, Reader, Reading, Sink, atoms
from llmc.runtime.frontend.parsers.tool_format import ToolFormat
from llmc.runtime.frontend.parsers.value_types import Property, properties_of, property_of
from llmc.runtime.grammar.rules import Rules

KEY = re.compile(rf"[^<>\n]{{0,{MAX_HELD_CHARACTERS}}}")


class KeyedFormat(ToolFormat):
    """An argument is: key_head, the value, value_end, value_tail."""

    key_head: ClassVar[str]  # KEY stands for the argument's name
    value_end: ClassVar[str]
    value_tail: ClassVar[str] = ""
    stray_value_ends: ClassVar[tuple[str, ...]] = ()  # what models write in place of `value_end`
    key_separator: ClassVar[str] = ""

    # ---- Reading

    def arguments_follow(self, reader: Reader) -> Reading[bool]:
        before_key = self.key_head.partition("KEY")[0]
        return (yield from reader.follows(before_key)) or (yield from reader.follows(atoms(self.tail)[0]))

    def read_arguments(self, reader: Reader, calls: Calls) -> Reading[None]:
        keys: list[str] = []
        ends = (self.value_end,) if calls.enforced else (self.value_end, *self.stray_value_ends)
        calls.add("{")
        while (yield from reader.attempt(self._read_key(reader, keys))):
            calls.add(", " * (len(keys) > 1) + json.dumps(keys[-1], ensure_ascii=False) + ": ")
            wanted = property_of(calls.schema, keys[-1])
            quoted = calls.strict and not wanted.bare
            if wanted.types == {"string"} and not quoted:
                yield from read_bare_string(reader, calls.add, ends)
            else:
                pieces: list[str] = []
                yield from reader.until(ends, pieces.append)
                calls.add(wanted.to_json("".join(pieces), quoted))
            yield from reader.skip(self.value_end)
        if not reader.cut:
            calls.add("}")

    def _read_key(self, reader: Reader, keys: list[str]) -> Reading[None]:
        before, _, after = self.key_head.partition("KEY")
        yield from reader.expect(before)
        if not (key := (yield from reader.match(KEY))):
            raise Mismatch
        yield from reader.expect(after)
        if after.endswith("\n"):  # only one: any further whitespace is the value's
            yield from reader.accept("\n")
        keys.append(key)

    # ---- Writing

    def write_arguments(self, arguments: Mapping[str, Any]) -> str:
        return "".join(
            self.key_head.replace("KEY", key)
            + (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
            + self.value_end
            + self.value_tail
            for key, value in arguments.items()
        )

    # ---- Forcing

    def arguments_grammar(self, rules: Rules, schema: Schema) -> str:
        separator, tail = (rules.literal(text, self.markers) for text in (self.key_separator, self.value_tail))
        if (properties := properties_of(schema)) is None:
            before, _, after = (rules.literal(text, self.markers) for text in self.key_head.partition("KEY"))
            one = rules.add(rf"{before} /[\w.-]+/ {after} {self.any_value_grammar(rules)} {tail}")
            return f"({one} ({separator} {one})*)?"
        # From the last property back: `first` matches the rest if none has been written yet, and `later` otherwise.
        first = later = '""'
        for wanted in reversed(properties):
            head = rules.literal(self.key_head.replace("KEY", wanted.name), self.markers)
            one = rules.add(f"{head} ({self.value_grammar(rules, wanted)}) {tail}")
            first = rules.add(f"{one} {later}" if wanted.required else f"{one} {later} | {first}")
            later = rules.add(f"({separator} {one}){'' if wanted.required else '?'} {later}")
        return first

    def any_value_grammar(self, rules: Rules) -> str:
        return rules.text_until(self.value_end)

    def value_grammar(self, rules: Rules, wanted: Property) -> str:
        """A value and its end. A string with rules of its own, such as a pattern, is written as JSON."""
        end = rules.literal(self.value_end, self.markers)
        if not wanted.bare:
            return f"{rules.json(wanted.standalone())} {end}"
        return f"{rules.choice(wanted.choices)} {end}" if wanted.choices else rules.text_until(self.value_end)


def read_bare_string(reader: Reader, sink: Sink, ends: tuple[str, ...]) -> Reading[None]:
    """Pass on the text up to one of `ends` as a JSON string."""
    sink('"')
    found = yield from reader.until(ends, lambda text: sink(json.dumps(text, ensure_ascii=False)[1:-1]))
    if found or not reader.cut:
        sink('"')
