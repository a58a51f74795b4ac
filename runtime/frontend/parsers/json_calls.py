"""What the hermes and llama3 formats share: a call is a JSON object that holds a name and arguments.

Models stray from one format into the other, so the parser of each accepts both: an object after <tool_call>, anywhere,
and a bare object, perhaps after <|python_tag|>, while the answer holds nothing but calls.
"""

import json
import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any

from llmc.runtime.frontend.events import Event, TextDelta, ToolCallDelta
from llmc.runtime.frontend.parsers.parser import ToolParser
from llmc.runtime.grammar.grammar import json_rule

OPEN, CLOSE, PYTHON_TAG = "<tool_call>", "</tool_call>", "<|python_tag|>"
HEADER = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
MAX_HELD_CHARACTERS = 256  # a longer run of whitespace is content, whatever follows it


def object_rules(schemas: Mapping[str, dict[str, Any]], arguments_key: str) -> list[str]:
    """Lark rules in which `body` matches the JSON object of one call."""
    # One literal for each JSON token. The lexer never backtracks, so a longer literal would shut out a
    # response_format whose values start the same way.
    tokens = [("{", '"name"', ": ", f'"{name}"', ", ", f'"{arguments_key}"', ": ") for name in schemas]
    heads = [" ".join(map(json.dumps, head)) for head in tokens]
    body = "body: " + " | ".join(f'{head} arguments_{index} "}}"' for index, head in enumerate(heads))
    return [body, *(f"arguments_{index}: {json_rule(schema)}" for index, schema in enumerate(schemas.values()))]


class JsonCallParser(ToolParser):
    """Sends a call's arguments as they come, if its name comes first. What turns out to be no call stays content."""

    text_markers = (OPEN, CLOSE)

    def __init__(self, names: Collection[str], *, parallel: bool = True) -> None:
        super().__init__(names, parallel=parallel)
        self._events: list[Event] = []  # not yet returned
        self._content: list[str] = []  # not yet in `_events`
        self._calls = 0

        # Between objects:
        self._held = ""  # whitespace and markers, which are dropped if a call follows
        self._bare_allowed = True  # there has been no content, so a bare object may be a call
        self._after_call = False  # there has been no content since the last call

        # Inside an object:
        self._object: list[str] | None = None  # its characters so far
        self._depth = 0
        self._in_string = self._escaped = False
        self._streaming = False  # it is a call, and its name has been sent
        self._in_arguments = False

    def feed(self, token: int, text: str) -> list[Event]:
        in_prose = self._object is None and not (self._held or self._bare_allowed or self._after_call)
        if in_prose and text and "<" not in text and not text[-1].isspace():  # most tokens: nothing here starts a call
            return [TextDelta(text)]
        for character in text:
            if self._object is None:
                self._read_outside(character)
            else:
                self._read_inside(character, self._object)
        return self._take_events()

    def flush(self) -> list[Event]:
        if self._object is not None and not self._streaming:
            self._content += [self._held, *self._object]
        elif self._held and not self._after_call:
            self._content.append(self._held)
        return self._take_events()

    def _take_events(self) -> list[Event]:
        self._end_content()
        events, self._events = self._events, []
        return events

    def _end_content(self) -> None:
        if self._content:
            self._events.append(TextDelta("".join(self._content)))
            self._content = []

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
            return len(text) < MAX_HELD_CHARACTERS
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
            if header and header[1] in self.names:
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
        if isinstance(name, str) and name in self.names and isinstance(arguments, dict | str):
            self._begin_call(name)
            self._add_arguments(arguments if isinstance(arguments, str) else json.dumps(arguments))
        else:
            self._release(self._held + text)
            self._held = ""

    def _begin_call(self, name: str) -> None:
        self._end_content()
        self._held, self._after_call = "", True
        self._calls += 1
        if self.parallel or self._calls == 1:
            self._events.append(ToolCallDelta(self._calls - 1, "", f"call_{secrets.token_hex(12)}", name))

    def _add_arguments(self, text: str) -> None:
        if not self.parallel and self._calls > 1:
            return
        if self._events and isinstance(last := self._events[-1], ToolCallDelta):
            self._events[-1] = last._replace(arguments=last.arguments + text)
        else:
            self._events.append(ToolCallDelta(self._calls - 1, text))
