"""Phi-4-mini's calls: functools[{"name": "f", "arguments": {"s": "x"}}]"""

from llmc.runtime.frontend.parsers.object_format import ListFormat


class Phi4(ListFormat):
    signs = ("<|tool|>", "<|/tool|>")  # around the list of tools; the template does not write calls
    opening = "functools["
