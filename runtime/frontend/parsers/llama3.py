"""Llama 3's calls, at the answer's start and joined by semicolons: {"name": "f", "parameters": {...}}"""

from collections.abc import Mapping
from typing import Any

from llmc.runtime.frontend.parsers.json_calls import JsonCallParser, object_rules


class Llama3Parser(JsonCallParser):
    @staticmethod
    def matches(template: str) -> bool:
        return "ipython" in template  # the role of a tool's result

    @staticmethod
    def grammar(schemas: Mapping[str, dict[str, Any]], added_tokens: Mapping[str, int], parallel: bool) -> str:
        return "\n".join([*object_rules(schemas, "parameters"), "calls: body" + ' ("; " body)*' * parallel])
