r"""Qwen3.5's and Qwen3-Coder's calls:

<tool_call>\n<function=f>\n<parameter=s>\nx\n</parameter>\n</function>\n</tool_call>
"""

from llmc.runtime.frontend.parsers.keyed_format import KeyedFormat


class Qwen3Xml(KeyedFormat):
    signs = ("<tool_call>", "<function=", "<parameter=")
    markers = ("<tool_call>", "</tool_call>")
    head = "<tool_call>\n<function=NAME>\n"
    tail = "</function>\n</tool_call>"
    separator = "\n"
    key_head, value_end, value_tail = "<parameter=KEY>\n", "\n</parameter>", "\n"
    stray_value_ends = (
        # On the value's own line, the tag ends it only before more of the call. Otherwise it is part of a string.
        *(f"</parameter>{space}{tag}" for space in ("", " ", "\n") for tag in ("<parameter=", "</function>")),
        "\n</function>\n</tool_call>",
    )
