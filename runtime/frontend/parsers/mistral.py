"""Mistral's two ways of writing calls, and its reasoning."""

from llmc.runtime.frontend.parsers.object_format import ListFormat
from llmc.runtime.frontend.parsers.reasoning import ReasoningFormat
from llmc.runtime.frontend.parsers.tool_format import ToolFormat


class Mistral(ListFormat):
    """[TOOL_CALLS][{"name": "f", "arguments": {"s": "x"}}]"""

    signs = markers = ("[TOOL_CALLS]",)
    opening = "[TOOL_CALLS]["


class Ministral(ToolFormat):
    """[TOOL_CALLS]f[ARGS]{"s": "x"}"""

    signs = markers = ("[TOOL_CALLS]", "[ARGS]")
    head = "[TOOL_CALLS]NAME[ARGS]"


class MistralReasoning(ReasoningFormat):
    signs = markers = ("[THINK]", "[/THINK]")
    opening, closing = "[THINK]", "[/THINK]"
