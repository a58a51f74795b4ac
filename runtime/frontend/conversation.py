"""Messages and tools, in the form that chat templates expect. Every protocol translates its own into these."""

import dataclasses
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, model_validator

from llmc.runtime.frontend.validation import Fields, Schema

MAX_MESSAGES = 16384
OLDER_CALLS = "this older form is not supported. Send calls as tool_calls, and their results with the role tool"


class CalledFunction(Fields):
    name: str
    arguments: str | dict[str, Any] = "{}"


class PastCall(Fields):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


@dataclasses.dataclass(frozen=True)
class ImagePart:
    source: object  # not yet checked: a data URL or, from Python only, a Path or a PIL image


def _read_parts(value: Any) -> str | list[str | ImagePart]:
    """Neighbouring texts are joined, so that content with no image is a string."""
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise ValueError("should be a string or a list of parts")
    runs: list[list[str] | ImagePart] = []
    for part in value:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in ("input_audio", "file"):
            raise ValueError(f"llmc takes only text and images, and the message has a part of type {kind}")
        if kind == "image_url":
            runs.append(ImagePart(url.get("url") if isinstance(url := part.get(kind), dict) else url))
        elif kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            raise ValueError(
                'each part should be {"type": "text", "text": "..."} '
                'or {"type": "image_url", "image_url": {"url": "data:..."}}'
            )
        elif runs and isinstance(runs[-1], list):
            runs[-1].append(part[kind])
        else:
            runs.append([part[kind]])
    parts = ["\n".join(run) if isinstance(run, list) else run for run in runs]
    return parts if any(isinstance(part, ImagePart) for part in parts) else "".join(map(str, parts))


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | list[str | ImagePart] | None, pydantic.PlainValidator(_read_parts)] = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastCall] = Field(default=[], fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_other_forms(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if value.get("role") == "function" or value.get("function_call"):
            raise ValueError(OLDER_CALLS)
        if not value.get("reasoning_content") and isinstance(value.get("reasoning"), str):
            value = value | {"reasoning_content": value["reasoning"]}
        refused = value.get("role") == "assistant" and not value.get("content") and value.get("refusal")
        return value | {"content": value["refusal"]} if refused else value

    @property
    def text(self) -> str:
        parts = self.content if isinstance(self.content, list) else [self.content]
        return "".join(part for part in parts if isinstance(part, str))

    @property
    def images(self) -> list[object]:
        parts = self.content if isinstance(self.content, list) else []
        return [part.source for part in parts if isinstance(part, ImagePart)]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        if self.images and (self.role != "user" or self.tool_calls):
            raise ValueError("only a user's message can have images")
        return self


FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]


class Function(Fields):
    name: FunctionName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = Field(default=False, exclude=True)  # templates are not shown this


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function
