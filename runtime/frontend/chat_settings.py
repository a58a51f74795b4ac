"""What an operator may choose about chat: the template, and the formats of calls and reasoning."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from llmc.conv_templates.jinja import check_syntax
from llmc.conv_templates.named import choose_template
from llmc.errors import LlmcError
from llmc.runtime.frontend.parsers.registry import REASONING_ALIASES, REASONING_FORMATS, TOOL_ALIASES, TOOL_FORMATS

# llmc 0.1 served these with their reasoning in the answer's text, and programs may look for it there.
INLINE_REASONING_FAMILIES = frozenset(
    {"llama", "mistral", "qwen2", "qwen3", "internlm2", "chatglm", "glm", "glm4", "phi3", "gemma2", "gemma3"}
    | {"gemma3_text", "gpt2", "internvl_chat", "internvl", "idefics3", "smolvlm"}
)


@dataclass(frozen=True)
class ChatSettings:
    tool_call_parser: str = "auto"  # auto: the template's
    reasoning_parser: str | None = None  # None: as auto, but see INLINE_REASONING_FAMILIES
    chat_template: str | None = None  # a name or a file, in place of the model's own
    template_variables: Mapping[str, Any] = field(default_factory=dict)  # where a request does not set them

    def __post_init__(self) -> None:
        """Faults show before anything is built or loaded."""
        reasoning = self.reasoning_parser or "auto"
        for what, name, names in (
            (
                "tool-call parser",
                TOOL_ALIASES.get(self.tool_call_parser, self.tool_call_parser),
                ["auto", *sorted(TOOL_FORMATS)],
            ),
            (
                "reasoning parser",
                REASONING_ALIASES.get(reasoning, reasoning),
                ["auto", "none", *sorted(REASONING_FORMATS)],
            ),
        ):
            if name not in names:
                raise LlmcError(f"there is no {what} {name!r}. Choose from {', '.join(names)}.")
        if self.chat_template is not None:
            check_syntax(choose_template(self.chat_template).text)
