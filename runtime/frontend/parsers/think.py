"""The reasoning of Qwen, DeepSeek, GLM and SmolLM3: <think>...</think>"""

from typing import ClassVar

from llmc.runtime.frontend.parsers.reasoning import ReasoningFormat


class Think(ReasoningFormat):
    signs: ClassVar[tuple[str, ...]] = ("think>",)
    markers = ("<think>", "</think>")
    opening, closing = "<think>", "</think>"
