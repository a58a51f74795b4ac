"""Gemma 4's calls and reasoning."""

import json
from collections.abc import Mapping
from typing import Any

from llmc.runtime.frontend.parsers.calls import Calls, Schema
from llmc.runtime.frontend.parsers.json_text import CLOSER_OF, read_string
from llmc.runtime.frontend.parsers.keyed_format import KeyedFormat, read_bare_string
from llmc.runtime.frontend.parsers.reader import Reader, Reading
from llmc.runtime.frontend.parsers.reasoning import ReasoningFormat
from llmc.runtime.frontend.parsers.value_types import Property, literal_value
from llmc.runtime.grammar.rules import Rules

OPEN, CLOSE, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'


class Gemma4(KeyedFormat):
    """<|tool_call>call:f{s:<|"|>x<|"|>}<tool_call|>

    The arguments are JSON with bare keys and other quotes. Plain JSON is read too, and forces nested values.
    """

    signs = (OPEN,)
    markers = (OPEN, CLOSE, QUOTE)
    stops = ("<|tool_response>",)
    head, tail = f"{OPEN}call:NAME", CLOSE
    key_head, key_separator = "KEY:", ","

    def arguments_follow(self, reader: Reader) -> Reading[bool]:
        return reader.follows("{")

    def read_arguments(self, reader: Reader, calls: Calls) -> Reading[None]:
        closers: list[str] = []
        while True:
            pieces: list[str] = []
            found = yield from reader.until((*'{}[],:"', *self.markers), pieces.append)
            if bare := "".join(pieces).strip():
                calls.add(json.dumps(bare if found == ":" else literal_value(bare), ensure_ascii=False))
            if found is None or found in (OPEN, CLOSE):
                return calls.add("" if reader.cut else "".join(reversed(closers)))
            reader.take(len(found))
            if found == QUOTE:
                yield from read_bare_string(reader, calls.add, (QUOTE,))
                yield from reader.accept(QUOTE)
                continue
            calls.add(found + " " * (found in ",:"))
            if found == '"':
                yield from read_string(reader, calls.add)
            elif found in CLOSER_OF:
                closers.append(CLOSER_OF[found])
            elif found in "}]" and closers.pop() and not closers:
                return

    def write_arguments(self, arguments: Mapping[str, Any]) -> str:
        return _written(arguments)

    def arguments_grammar(self, rules: Rules, schema: Schema) -> str:
        return f'"{{" {super().arguments_grammar(rules, schema)} "}}"'

    def any_value_grammar(self, rules: Rules) -> str:
        return f"({rules.literal(QUOTE, self.markers)} {rules.text_until(QUOTE)} | {rules.json({})})"

    def value_grammar(self, rules: Rules, wanted: Property) -> str:
        quote = rules.literal(QUOTE, self.markers)
        if not wanted.bare:
            return rules.json(wanted.standalone())
        if wanted.choices:
            return f"{quote} {rules.choice(wanted.choices)} {quote}"
        return f"{quote} {rules.text_until(QUOTE)}" + ' | "null"' * ("null" in wanted.types)


def _written(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return QUOTE + value + QUOTE if isinstance(value, str) else json.dumps(value)


class Gemma4Reasoning(ReasoningFormat):
    signs = markers = ("<|channel>", "<channel|>")
    opening, closing = "<|channel>thought\n", "<channel|>"
