"""OpenAI's request bodies, with llmc's extra fields. They are also the options of `llmc.LLM`."""

from typing import Any, Literal, Self

from pydantic import Field, StrictInt, field_validator, model_validator

from llmc.runtime.frontend.conversation import Message, Tool
from llmc.runtime.frontend.prompt import Conversation, Prompt, Sampling, ToolUse
from llmc.runtime.frontend.validation import Count, Fields, Schema
from llmc.runtime.messages.request import RequestError
from llmc.runtime.messages.step import MAX_TOP_LOGPROBS

MAX_TOOLS = 512
# OpenAI's chat fields that cannot be ignored without misleading the client.
UNSUPPORTED = {
    "audio": "llmc answers only in text",
    "web_search_options": "llmc does not search the web",
    "moderation": "llmc does not moderate",
}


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


class GenerationRequest(Sampling):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None

    def _output_format(self) -> dict[str, Any] | None:
        return self.response_format.wanted_schema() if self.response_format else None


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

    def to_prompt(self) -> Prompt:
        return Prompt(
            self.prompt, self, output_format=self._output_format(), top_logprobs=self.logprobs, echo=self.echo
        )


class ChatRequest(GenerationRequest):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: StrictInt = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field({})
    functions: list[Any] = Field([])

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

    def to_prompt(self) -> Prompt:
        return Prompt(
            Conversation(self.messages, self.chat_template_kwargs),
            self,
            ToolUse(self.tools, self.tool_choice, self.parallel_tool_calls),
            self._output_format(),
            self.top_logprobs if self.logprobs else None,
            stop_token_logprob=False,  # a chat's logprobs describe its content
        )


class TokenizeRequest(Fields):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: list[Message] | None = Field(None, min_length=1)
    add_generation_prompt: bool = True
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    chat_template_kwargs: dict[str, Any] = Field({})

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise RequestError("Give either prompt or messages.", "prompt")
        return self

    def to_prompt(self) -> Prompt:
        if self.messages is None:
            return Prompt([self.prompt or ""], add_special_tokens=self.add_special_tokens)
        conversation = Conversation(self.messages, self.chat_template_kwargs, self.add_generation_prompt)
        return Prompt(conversation, tools=ToolUse(self.tools))


class DetokenizeRequest(Fields):
    tokens: list[StrictInt] = Field(max_length=1 << 21, fail_fast=True)
