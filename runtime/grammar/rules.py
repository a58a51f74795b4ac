"""Builds a grammar in llguidance's Lark, rule by rule."""

import itertools
import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from llmc.runtime.grammar.grammar import MAX_GRAMMAR_BYTES, json_rule, too_large

ANY = "/(?s:.*)/"
# The lexer never backtracks, so a literal longer than one JSON token would shut out a schema that starts alike.
JSON_TOKEN = r'"[^"]*"|[:,] |[{}\[\]]'


class Rules:
    """Each method returns Lark that can stand in a sequence."""

    def __init__(self, added_tokens: Mapping[str, int], stop_tokens: Collection[int], param: str) -> None:
        """`param` is the field to blame if the grammar grows too large."""
        self._added, self._stops, self._param = added_tokens, stop_tokens, param
        self._names: dict[tuple[str, str], str] = {}
        self._size = 0

    def source(self, start: str) -> str:
        lines = (f"{name}{options}: {body}" for (body, options), name in self._names.items())
        return "\n".join([f"start: {start}", *lines])

    def add(self, body: str, options: str = "", prefix: str = "rule") -> str:
        """The name of a rule with this body. A prefix in capitals makes it a terminal."""
        if (body, options) not in self._names:
            self._names[body, options] = f"{prefix}_{len(self._names)}"
            self._size += len(body)
            if self._size > MAX_GRAMMAR_BYTES:
                raise too_large(self._param)
        return self._names[body, options]

    def json(self, schema: dict[str, Any]) -> str:
        return self.add(json_rule(schema))

    def nested(self, grammar: str) -> str:
        return self.add(f"%lark {{\n{grammar}\n}}")

    def choice(self, texts: Iterable[str]) -> str:
        return self.add(" | ".join(map(json.dumps, texts)))

    def terminals(self, text: str, markers: Collection[str]) -> list[str]:
        """Fixed text. Each of `markers` is its token if it is one, and otherwise its characters."""
        pieces = filter(None, re.split(f"({'|'.join([*map(re.escape, markers), JSON_TOKEN])})", text))
        return [
            f"<[{self._added[piece]}]>" if piece in markers and piece in self._added else json.dumps(piece)
            for piece in pieces
        ]

    def literal(self, text: str, markers: Collection[str]) -> str:
        return " ".join(self.terminals(text, markers))

    def text(
        self, without: Collection[str] = (), not_starting: Collection[str] = (), *, other_tokens: bool = False
    ) -> str:
        """Any text that holds none of `without`. With `other_tokens`, added tokens can be among it, but for stops."""
        plain = self.add(" & ".join(["/(?s:.+)/", *_without(without), *_not_starting(not_starting)]), prefix="TEXT")
        tokens = self._tokens_but([*without, *not_starting]) if other_tokens else ""
        return f"{plain}? ({tokens} {plain}?)*" if tokens else f"{plain}?"

    def text_until(
        self, end: str, not_starting: Collection[str] = (), *, without: Collection[str] = (), other_tokens: bool = False
    ) -> str:
        """Any text that holds none of `without`, and then the first `end`."""
        before = self.text([end, *without], not_starting, other_tokens=other_tokens)
        if end in self._added:
            return f"{before} <[{self._added[end]}]>"
        conditions = [f"({ANY} {json.dumps(end)})", *_without(without), *_not_starting(not_starting)]
        whole = self.add(" & ".join(conditions), prefix="TEXT")
        tokens = self._tokens_but([end, *without, *not_starting]) if other_tokens else ""
        earlier = f"({self.text([end, *without], not_starting)} {tokens})* " if tokens else ""
        return earlier + self.add(whole, "[lazy]")

    def _tokens_but(self, markers: Collection[str]) -> str:
        """No pattern of characters matches an added token, so they are listed by id."""
        ids = sorted(token for text, token in self._added.items() if text not in markers and token not in self._stops)
        runs = [[token for _, token in run] for _, run in itertools.groupby(enumerate(ids), lambda at: at[1] - at[0])]
        return f"<[{','.join(f'{run[0]}-{run[-1]}' for run in runs)}]>" if runs else ""


def _without(markers: Iterable[str]) -> list[str]:
    return [f"~({ANY} {json.dumps(marker)} {ANY})" for marker in markers]


def _not_starting(markers: Iterable[str]) -> list[str]:
    return [rf"~(/\s*/ {json.dumps(marker)} {ANY})" for marker in markers]
