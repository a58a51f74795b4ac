r"""Hermes's and Qwen's calls, anywhere in the answer: <tool_call>\n{"name": "f", "arguments": {...}}\n</tool_call>"""

import json
from collections.abc import Mapping
from typing import Any

from llmc.runtime.frontend.parsers.json_calls import CLOSE, OPEN, JsonCallParser, object_rules
from llmc.runtime.grammar.grammar import literal


class HermesParser(JsonCallParser):
    @staticmethod
    def matches(template: str) -> bool:
        return OPEN in template

    @staticmethod
    def grammar(schemas: Mapping[str, dict[str, Any]], added_tokens: Mapping[str, int], parallel: bool) -> str:
        call = rf'call: {literal(OPEN, added_tokens)} "\n" body "\n" {literal(CLOSE, added_tokens)}'
        return "\n".join([*object_rules(schemas, "arguments"), call, "calls: call" + r' ("\n" call)*' * parallel])


def write_call(function: Mapping[str, Any]) -> str:
    return f"{OPEN}\n{json.dumps(function, ensure_ascii=False)}\n{CLOSE}"
