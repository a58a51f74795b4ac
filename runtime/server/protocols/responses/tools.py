"""The Responses API's tools, which the model sees as plain functions."""

from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from llmc.runtime.frontend.conversation import Function, FunctionName, Tool
from llmc.runtime.frontend.requests import MAX_TOOLS
from llmc.runtime.frontend.validation import Fields, Schema
from llmc.runtime.messages.request import RequestError

CUSTOM_KEY = "input"  # a custom tool is offered as a function of this one string
CUSTOM_SCHEMA = {
    "type": "object",
    "properties": {CUSTOM_KEY: {"type": "string"}},
    "required": [CUSTOM_KEY],
    "additionalProperties": False,
}
SERVED = ("function", "custom", "namespace")  # the others are hosted by OpenAI, and clients list them by default


class CustomFormat(Fields):
    type: Literal["text", "grammar"]
    syntax: str = "lark"
    definition: str = ""


class ToolEntry(Fields):
    type: str
    name: FunctionName | None = None
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False
    format: CustomFormat | None = None
    tools: list["ToolEntry"] | None = Field(None, max_length=MAX_TOOLS, fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _skip_hosted(cls, value: Any) -> Any:
        hosted = isinstance(value, dict) and value.get("type") not in SERVED
        return {"type": value.get("type")} if hosted else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type in SERVED and not self.name:
            raise ValueError(f"a {self.type} tool needs a name, beside its type")
        return self


class ToolChoice(Fields):
    type: Literal["function", "custom"]
    name: FunctionName
    namespace: FunctionName | None = None


class Callee(NamedTuple):
    """What the client calls a function."""

    name: str
    namespace: str | None = None
    custom: bool = False


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def flatten(entries: list[ToolEntry]) -> list[tuple[Tool, Callee]]:
    flat = []
    for entry in entries:
        if entry.type != "namespace":
            flat += _flatten(entry, None)
            continue
        for number, inner in enumerate(entry.tools or ()):
            if entry.description and not number:  # said once, and not with each of its tools
                inner = inner.model_copy(update={"description": f"{entry.description}\n{inner.description or ''}"})
            flat += _flatten(inner, entry.name)
    return flat


def _flatten(entry: ToolEntry, namespace: str | None) -> list[tuple[Tool, Callee]]:
    if entry.type == "namespace":
        raise RequestError("tools: a namespace cannot hold another.", "tools")
    if not entry.name:
        return []
    description, custom = entry.description, entry.type == "custom"
    if entry.format and entry.format.definition:
        rule = f"The {CUSTOM_KEY} must follow this {entry.format.syntax} grammar:\n{entry.format.definition}"
        description = "\n".join(filter(None, [description, rule]))
    function = Function.model_construct(
        name=flat_name(entry.name, namespace),
        description=description,
        parameters=CUSTOM_SCHEMA if custom else entry.parameters,
        strict=entry.strict,
    )
    return [(Tool(function=function), Callee(entry.name, namespace, custom))]
