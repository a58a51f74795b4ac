"""What a request may say, over HTTP or from Python: OpenAI's fields, some more, and the limits on each."""

import dataclasses
import json
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import BaseModel, BeforeValidator, Field, StrictInt, field_validator, model_validator

from llmc.runtime.messages.request import RequestError
from llmc.runtime.messages.step import MAX_TOP_LOGPROBS

MAX_N = 128
MAX_CHOICES = 2048  # prompts times n
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKENS = 256
MAX_BIASES = 1024
MAX_TOOLS = 512
MAX_SCHEMA_BYTES = 256 * 1024
# OpenAI's chat fields that cannot be ignored without misleading the client.
UNSUPPORTED = {
    "audio": "llmc answers only in text",
    "web_search_options": "llmc does not search the web",
    "moderation": "llmc does not moderate",
}
OLDER_CALLS = "this older form is not supported. Send calls as tool_calls, and their results with the role tool"


def _check_schema_size(schema: dict[str, Any]) -> dict[str, Any]:
    try:
        size = len(json.dumps(schema, allow_nan=False))
    except (TypeError, RecursionError) as error:
        raise ValueError(f"the schema is not JSON: {error}") from error
    if size > MAX_SCHEMA_BYTES:
        raise ValueError(f"the schema has {size} bytes, and the limit is {MAX_SCHEMA_BYTES}")
    return schema


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Schema = Annotated[dict[str, Any], pydantic.AfterValidator(_check_schema_size)]
Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
Count = Annotated[StrictInt, Field(ge=0)]


class Fields(BaseModel):
    """Unknown fields are ignored, and null means the default."""

    model_config = pydantic.ConfigDict(allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


class NamedSchema(Fields):
    schema_: Schema = Field({"type": "object"}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError("the type json_schema needs the field json_schema")
        return self

    def wanted_schema(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


class StreamOptions(Fields):
    include_usage: bool = False


class GenerationRequest(Fields):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: StrictInt = Field(1, ge=1, le=MAX_N)
    max_tokens: Count | None = None
    min_tokens: Count = 0
    seed: StrictInt | None = None
    temperature: float | None = Field(None, ge=0, le=2)  # None, here and below: the checkpoint's default
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: StrictInt | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=MAX_BIASES)
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS), BeforeValidator(_listed)] = []
    stop_token_ids: list[StrictInt] = Field([], max_length=MAX_STOP_TOKENS)
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None


class CompletionRequest(GenerationRequest):
    prompt: list[Any]  # after validation, each prompt is a string or a list of ids
    max_tokens: Count | None = 16
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    best_of: int | None = None
    suffix: str = ""

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        def is_ids(item: Any) -> bool:
            return isinstance(item, list | tuple) and set(map(type, item)) <= {int}

        prompts = [value] if isinstance(value, str) or is_ids(value) else value
        if not isinstance(prompts, list | tuple) or not all(isinstance(one, str) or is_ids(one) for one in prompts):
            raise ValueError("should be a string, a list of token ids, or a list of either")
        if not all(prompts):
            raise ValueError("a prompt may not be empty")
        return prompts

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, value: Any) -> Any:
        return None if value is False else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise RequestError("best_of: only best_of equal to n is supported.", "best_of")
        if self.suffix:
            raise RequestError("suffix: filling in the middle is not supported.", "suffix")
        return self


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
    tool_calls: list[PastCall] = []
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_other_forms(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if value.get("role") == "function" or value.get("function_call"):
            raise ValueError(OLDER_CALLS)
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


class Function(Fields):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: Schema | None = None


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class ChatRequest(GenerationRequest):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: StrictInt = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    functions: list[Any] = []

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, value: Any) -> Any:
        for name, reason in UNSUPPORTED.items():
            if isinstance(value, dict) and value.get(name) is not None:
                raise RequestError(f"{name}: {reason}. Leave the field out.", name)
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.functions:
            raise RequestError("functions: this older form is not supported. Send them as tools.", "functions")
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs: needs logprobs to be true.", "top_logprobs")
        names = [tool.function.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise RequestError("tools: two functions have the same name.", "tools")
        if self.tool_choice == "required" and not names:
            raise RequestError("tool_choice: a call is required, but there are no tools.", "tool_choice")
        if isinstance(self.tool_choice, Tool) and self.tool_choice.function.name not in names:
            raise RequestError(f"tool_choice: {self.tool_choice.function.name} is not among the tools.", "tool_choice")
        return self


class TokenizeRequest(Fields):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: list[Message] | None = Field(None, min_length=1)
    add_generation_prompt: bool = True
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise RequestError("Give either prompt or messages.", "prompt")
        return self


class DetokenizeRequest(Fields):
    tokens: list[StrictInt] = Field(max_length=1 << 21, fail_fast=True)


Request = TypeVar("Request", bound=Fields)


def parse_request(kind: type[Request], value: Any) -> Request:
    try:
        return kind.model_validate(value)
    except pydantic.ValidationError as error:
        fault = error.errors(include_input=False, include_url=False)[0]
        place = [str(step)[:64] for step in fault["loc"] if "[" not in str(step)]  # without the names of unions' arms
        message = fault["msg"].removeprefix("Value error, ")
        raise RequestError(f"{'.'.join(place) or 'The request'}: {message}.", place[0] if place else None) from None
