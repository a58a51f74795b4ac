"""Where a tool format puts the calls that it reads."""

import secrets
from collections.abc import Collection, Mapping
from typing import Any

from llmc.runtime.frontend.events import ToolCallDelta
from llmc.runtime.frontend.parsers.reader import Mismatch, OutputParser

Schema = dict[str, Any]


class Calls:
    def __init__(
        self, parser: OutputParser, schemas: Mapping[str, Schema], parallel: bool, enforced: Collection[str]
    ) -> None:
        """`schemas` are those of the functions that can be called. Unless `parallel`, only the first call is kept."""
        self.enforced = enforced  # the functions that a grammar has held to their schemas
        self.schema: Schema = {}  # of the latest call's arguments
        self.strict = False  # whether the latest call is of one of those
        self.unfinished = False  # whether its arguments are being read
        self._parser, self._schemas, self._parallel = parser, schemas, parallel
        self._count = 0

    def begin(self, name: str) -> None:
        """The call is sent at once, so no Mismatch may follow until it has been read to its end."""
        if name not in self._schemas:
            raise Mismatch
        self.schema, self.strict = self._schemas[name], name in self.enforced
        self._count += 1
        if self._parallel or self._count == 1:
            self._parser.events.append(ToolCallDelta(self._count - 1, "", f"call_{secrets.token_hex(12)}", name))

    def add(self, arguments: str) -> None:
        """More of the latest call's JSON."""
        events = self._parser.events
        if not arguments or (self._count > 1 and not self._parallel):
            return
        if events and isinstance(last := events[-1], ToolCallDelta):
            events[-1] = last._replace(arguments=last.arguments + arguments)
        else:
            events.append(ToolCallDelta(self._count - 1, arguments))
