"""DeepSeek-V3.1's calls. The bars in its markers are full-width, and the words are joined by U+2581."""

from llmc.runtime.frontend.parsers.tool_format import ToolFormat

CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END, SEPARATOR = (
    "<\uff5c" + f"tool {name}".replace(" ", "\u2581") + "\uff5c>"
    for name in ("calls begin", "calls end", "call begin", "call end", "sep")
)


class DeepSeek(ToolFormat):
    signs = (CALLS_BEGIN,)
    markers = (CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END, SEPARATOR)
    opening, closing = CALLS_BEGIN, CALLS_END
    head, tail = f"{CALL_BEGIN}NAME{SEPARATOR}", CALL_END
