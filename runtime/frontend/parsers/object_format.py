"""Formats in which a call is one JSON object, which holds the name and the arguments."""

import json
from typing import ClassVar

from llmc.runtime.frontend.parsers.calls import Calls
from llmc.runtime.frontend.parsers.json_text import read_object
from llmc.runtime.frontend.parsers.reader import NAME, Mismatch, Reader, Reading
from llmc.runtime.frontend.parsers.tool_format import ToolFormat

ARGUMENT_KEYS = ("arguments", "parameters")
KEYS = ("name", "type", "id", *ARGUMENT_KEYS)


class ObjectFormat(ToolFormat):
    head = '{"name": "NAME", "arguments": '
    tail = "}"
    needs_arguments: ClassVar[bool] = False  # true where no marker tells a call from an answer with a "name"

    def read_call(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from reader.expect(self.head.partition("{")[0])
        if not (yield from reader.attempt(self._read_streamed(reader, calls))):
            yield from self._read_whole(reader, calls)
        yield from reader.skip(self.tail.removeprefix("}"))

    def _read_streamed(self, reader: Reader, calls: Calls) -> Reading[None]:
        """The usual order: the name, and then the arguments."""
        yield from reader.expect('{"name": "')
        name = yield from reader.match(NAME)
        yield from reader.expect('", "')
        if not (yield from reader.accept(*ARGUMENT_KEYS)):
            raise Mismatch
        yield from reader.expect('":')
        if not (yield from reader.follows("{")):
            raise Mismatch
        yield from self.stream_call(reader, calls, name)
        yield from reader.attempt(_read_id(reader))
        yield from reader.skip("}")

    def _read_whole(self, reader: Reader, calls: Calls) -> Reading[None]:
        """The name comes later, or the arguments are missing or in a string."""
        if not (yield from reader.attempt(_read_first_key(reader), keep=False)):
            raise Mismatch
        pieces: list[str] = []
        yield from read_object(reader, pieces.append, self.markers)
        try:
            call = json.loads("".join(pieces))
        except (ValueError, RecursionError):
            raise Mismatch from None
        given = [call[key] for key in ARGUMENT_KEYS if key in call] or ([] if self.needs_arguments else [{}])
        name = call.get("name")
        if call.keys() - KEYS or len(given) != 1 or not isinstance(given[0], dict | str) or not isinstance(name, str):
            raise Mismatch
        calls.begin(name)
        calls.add((given[0] or "{}") if isinstance(given[0], str) else json.dumps(given[0]))


class ListFormat(ObjectFormat):
    """A JSON list of such objects. `opening` ends with its bracket."""

    separator = ", "
    closing = "]"


def _read_first_key(reader: Reader) -> Reading[None]:
    yield from reader.expect('{"')
    if (yield from reader.match(NAME)) not in KEYS:
        raise Mismatch


def _read_id(reader: Reader) -> Reading[None]:
    """Mistral's models make one up. Calls get llmc's own, which is sure to be unique."""
    yield from reader.expect(', "id": "')
    yield from reader.match(NAME)
    yield from reader.expect('"')
