"""Tool calls in a model's text: the two spellings, a grammar that forces one, and a streaming parser for both.

hermes  <tool_call>\\n{"name": "f", "arguments": {...}}\\n</tool_call>, anywhere in the answer (Hermes, Qwen)
llama3  {"name": "f", "parameters": {...}}, at the answer's start; several are joined by semicolons
"""

import json
import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

from llmc.runtime.grammar.grammar import json_rule

ToolFormat = Literal["hermes", "llama3"]
OPEN, CLOSE, PYTHON_TAG = "<tool_call>", "</tool_call>", "<|python_tag|>"
HEADER = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')


class CallDelta(NamedTuple):
    """Part of the answer's call number `number`. The first part has its id and name."""

    number: int
    arguments: str
    id: str | None = None
    name: str | None = None


def call_rules(
    schemas: Mapping[str, dict[str, Any]], tool_format: ToolFormat, added: Mapping[str, int], many: bool
) -> str:
    """Lark rules in which `calls` matches a call of one of the named functions or, if `many`, several calls."""

    def marker(text: str) -> str:
        return f"<[{added[text]}]>" if text in added else json.dumps(text)

    key = "arguments" if tool_format == "hermes" else "parameters"
    # In JSON's own pieces: the lexer never goes back, so one long piece would shut out a format that starts alike.
    pieces = [("{", '"name"', ": ", f'"{name}"', ", ", f'"{key}"', ": ") for name in schemas]
    heads = [" ".join(map(json.dumps, head)) for head in pieces]
    rules = ["body: " + " | ".join(f'{head} arguments_{index} "}}"' for index, head in enumerate(heads))]
    rules += [f"arguments_{index}: {json_rule(schema)}" for index, schema in enumerate(schemas.values())]
    if tool_format == "hermes":
        rules += [rf'call: {marker(OPEN)} "\n" body "\n" {marker(CLOSE)}', "calls: call" + r' ("\n" call)*' * many]
    else:
        rules.append("calls: body" + ' ("; " body)*' * many)
    return "\n".join(rules)


class CallParser:
    """Splits an answer into content and calls, the same way however it is cut. What is not a call stays content."""

    def __init__(self, names: Collection[str], *, many: bool = True) -> None:
        self.calls = 0
        self._names, self._many = names, many
        self._bare_allowed = True  # nothing but calls so far, so a bare object may be one
        self._after_call = False
        self._held = ""  # what would belong to a call, if one follows: blank space and markers
        self._object: list[str] | None = None  # the characters of the JSON object being read
        self._depth = 0
        self._in_string = self._escaped = False
        self._streaming = False  # its name is known and sent
        self._in_arguments = False
        self._content: list[str] = []
        self._deltas: list[CallDelta] = []

    def feed(self, text: str) -> tuple[str, list[CallDelta]]:
        for character in text:
            if self._object is None:
                self._read_outside(character)
            else:
                self._read_inside(character, self._object)
        return self._take()

    def flush(self) -> tuple[str, list[CallDelta]]:
        if self._object is not None and not self._streaming:
            self._content += [self._held, *self._object]
        elif not self._after_call:
            self._content.append(self._held)
        return self._take()

    def _take(self) -> tuple[str, list[CallDelta]]:
        content, deltas = "".join(self._content), self._deltas
        self._content, self._deltas = [], []
        return content, deltas

    def _read_outside(self, character: str) -> None:
        if character == "{" and self._strip_markers(self._held) == "" and (self._bare_allowed or OPEN in self._held):
            self._object, self._depth, self._streaming = ["{"], 1, False
            return
        self._held += character
        if self._after_call and self._held.strip() in (CLOSE, ";"):
            self._held = ""
        while self._held and not self._may_lead_to_call(self._held):
            self._release(self._held[0])
            self._held = self._held[1:]

    def _strip_markers(self, text: str) -> str:
        text = text.lstrip()
        return text.removeprefix(PYTHON_TAG if self._bare_allowed else "").lstrip().removeprefix(OPEN).lstrip()

    def _may_lead_to_call(self, text: str) -> bool:
        rest = self._strip_markers(text)
        if not rest:
            return len(text) < 256  # a long run of blank space is content
        markers = [OPEN, *[PYTHON_TAG] * self._bare_allowed, *[CLOSE] * self._after_call]
        return rest == text.lstrip() and any(marker.startswith(rest) for marker in markers)

    def _release(self, text: str) -> None:
        self._content.append(text)
        self._bare_allowed = self._after_call = False

    def _read_inside(self, character: str, seen: list[str]) -> None:
        seen.append(character)
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
        elif character == '"':
            self._in_string = True
        elif character in "{[":
            self._depth += 1
            header = self._depth == 2 and not self._streaming and HEADER.fullmatch("".join(seen))
            if header and header[1] in self._names:
                self._streaming = self._in_arguments = True
                self._begin_call(header[1])
        elif character in "}]":
            self._depth -= 1
        if self._in_arguments:
            self._add_arguments(character)
            self._in_arguments = self._depth > 1
        if not self._depth:
            self._object = None
            if not self._streaming:
                self._read_whole("".join(seen))

    def _read_whole(self, text: str) -> None:
        """An object that could not be streamed: the name came last, there are no arguments, or it is no call."""
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            value = {}
        name, arguments = value.get("name"), value.get("arguments", value.get("parameters", {}))
        if isinstance(name, str) and name in self._names and isinstance(arguments, dict | str):
            self._begin_call(name)
            self._add_arguments(arguments if isinstance(arguments, str) else json.dumps(arguments))
        else:
            self._release(self._held + text)
            self._held = ""

    def _begin_call(self, name: str) -> None:
        self._held, self._after_call = "", True
        self.calls += 1
        if self._many or self.calls == 1:
            self._deltas.append(CallDelta(self.calls - 1, "", f"call_{secrets.token_hex(12)}", name))

    def _add_arguments(self, text: str) -> None:
        if not self._many and self.calls > 1:
            return
        if self._deltas and self._deltas[-1].number == self.calls - 1:
            self._deltas[-1] = self._deltas[-1]._replace(arguments=self._deltas[-1].arguments + text)
        else:
            self._deltas.append(CallDelta(self.calls - 1, text))
