r"""Hermes's, Qwen3's and SmolLM3's calls: <tool_call>\n{"name": "f", "arguments": {"s": "x"}}\n</tool_call>"""

from llmc.runtime.frontend.parsers.object_format import ObjectFormat


class Hermes(ObjectFormat):
    signs = ("<tool_call>",)
    markers = ("<tool_call>", "</tool_call>")
    head = '<tool_call>\n{"name": "NAME", "arguments": '
    tail = "}\n</tool_call>"
    separator = "\n"
