"""Phi-4-mini's calls: functools[{"name": "f", "arguments": {"s": "x"}}]"""

from collections.abc import Mapping

from llmc.runtime.frontend.parsers.calls import Schema
from llmc.runtime.frontend.parsers.object_format import ListFormat
from llmc.runtime.grammar.rules import Rules


class Phi4(ListFormat):
    signs = ("<|tool|>", "<|/tool|>")  # around the list of tools; the template does not write calls
    opening = "functools["

    @property
    def trigger(self) -> str:
        """With the bracket, since the word alone is ordinary text."""
        return self.opening

    def grammar(self, rules: Rules, schemas: Mapping[str, Schema], parallel: bool) -> list[str]:
        word, bracket, *rest = super().grammar(rules, schemas, parallel)
        return [f"{word} {bracket}", *rest]
