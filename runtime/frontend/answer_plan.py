"""What is expected of one prompt's answers: whether they reason, and which calls they may or must make."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llmc.runtime.frontend.conversation import Tool
from llmc.runtime.frontend.parsers.calls import Schema
from llmc.runtime.frontend.parsers.reasoning import ReasoningFormat, Stage
from llmc.runtime.frontend.parsers.tool_format import ToolFormat
from llmc.runtime.frontend.prompt import Prompt, Reasoning

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
EFFORT_BUDGETS = {"minimal": 256, "low": 1024, "medium": 8192}  # tokens, where a template has no levels of its own
NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


@dataclass(frozen=True)
class AnswerPlan:
    prompt: Prompt
    tool_format: ToolFormat
    reasoning_format: ReasoningFormat | None = None  # None: no reasoning is looked for
    stage: Stage = "after"
    inline: bool = False  # the reasoning stays in the text

    @property
    def callable(self) -> dict[str, Schema]:
        """The schemas of the functions that may be called, by name."""
        tools = self.prompt.tools
        only = tools.choice.function.name if isinstance(tools.choice, Tool) else None
        return {
            function.name: {"type": "object"} | (function.parameters or NO_PARAMETERS)
            for function in (tool.function for tool in tools.offered if tools.choice != "none")
            if only in (None, function.name)
        }

    @property
    def forces_call(self) -> bool:
        return self.prompt.tools.choice not in ("none", "auto")

    @property
    def structured(self) -> bool:
        """Whether no answer is free text."""
        return self.forces_call or self.prompt.output_format is not None

    @property
    def enforced(self) -> set[str]:
        """The functions whose arguments a grammar holds to their schemas."""
        strict = {tool.function.name for tool in self.prompt.tools.offered if tool.function.strict}
        return {name for name in self.callable if self.structured or name in strict}


def reasoning_variables(reasoning: Reasoning, template: str) -> Mapping[str, Any]:
    """The switches by which templates turn reasoning on and off, and set its level."""
    variables: dict[str, Any] = {}
    if reasoning.enabled is not None:
        variables = dict.fromkeys(("enable_thinking", "thinking"), reasoning.enabled)
    if effort := "none" if reasoning.enabled is False else reasoning.effort:
        known = re.search(rf"""["']{effort}["']""", template)
        variables["reasoning_effort"] = effort if known else NEAREST_EFFORT.get(effort, effort)
    return variables


def budget_tokens(reasoning: Reasoning, template: str) -> int | None:
    """Turning reasoning off is a budget of 0, since some templates have no switch."""
    if reasoning.enabled is False:
        return 0
    if reasoning.budget is not None or "reasoning_effort" in template:
        return reasoning.budget
    return EFFORT_BUDGETS.get(reasoning.effort or "")
