"""OpenAI's request bodies, with llmc's extra fields. They are also the options of `llmc.LLM`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, StrictInt, field_validator, model_validator

from llmc.runtime.frontend import output_formats
from llmc.runtime.frontend.conversation import MAX_MESSAGES, Message, Tool
from llmc.runtime.frontend.output_formats import Choices, ResponseFormat, SchemaOrText, Source, StructuredOutputs
from llmc.runtime.frontend.prompt import Conversation, Effort, OutputFormat, Prompt, Reasoning, Sampling, ToolUse
from llmc.runtime.frontend.unsupported import EVERYWHERE, IN_CONVERSATIONS, Unsupported, refuse_unsupported
from llmc.runtime.frontend.validation import Count, Fields
from llmc.runtime.messages.request import RequestError
from llmc.runtime.messages.step import MAX_TOP_LOGPROBS

MAX_TOOLS = 512
# The fields that can shape the answer, and how each is read.
FORMAT_FIELDS: dict[str, Callable[[Any], OutputFormat | None]] = {
    "response_format": ResponseFormat.wanted_schema,
    "structured_outputs": StructuredOutputs.output_format,
    "guided_json": dict,
    "guided_regex": output_formats.from_regex,
    "guided_choice": output_formats.from_choices,
    "guided_grammar": output_formats.from_grammar,
}


class StreamOptions(Fields):
    include_usage: bool = False


class GenerationRequest(Sampling):
    """What every route that generates takes."""

    unsupported: ClassVar[Mapping[str, Unsupported]] = EVERYWHERE

    model: str | None = None
    max_completion_tokens: Count | None = None  # the newer name of max_tokens
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: SchemaOrText | None = None
    guided_regex: Source | None = None
    guided_choice: Choices | None = None
    guided_grammar: Source | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, value: Any) -> Any:
        if isinstance(value, dict):
            refuse_unsupported(value, cls.unsupported)
        return value

    @model_validator(mode="after")
    def _take_newer_name(self) -> Self:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        return self

    def format_fields(self, **own: ResponseFormat | None) -> dict[str, Any]:
        """`Prompt`'s fields for the output format. `own` is the protocol's own field for that, by its name."""
        given: dict[str, OutputFormat | None] = {name: value.wanted_schema() for name, value in own.items() if value}
        for name, read in FORMAT_FIELDS.items():
            try:
                given[name] = None if (value := getattr(self, name)) is None else read(value)
            except ValueError as error:
                raise RequestError(f"{name}: {error}.", name) from None
        names = [name for name, value in given.items() if value is not None]
        if len(names) > 1:
            raise RequestError(f"{names[1]}: give either this or {names[0]}, not both.", names[1])
        return {"output_format": given[names[0]], "format_param": names[0]} if names else {}


class ConversationRequest(GenerationRequest):
    """What every route that answers a conversation takes."""

    unsupported: ClassVar[Mapping[str, Unsupported]] = IN_CONVERSATIONS

    chat_template_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool | None = None  # None: unless the final message is continued
    continue_final_message: bool = False
    reasoning_effort: Effort | None = None
    thinking_token_budget: Count | None = None

    def conversation(self, messages: Sequence[Message], *, always_apart: bool = False) -> Conversation:
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message: it cannot be true together with add_generation_prompt."
            raise RequestError(message, "continue_final_message")
        effort = self.reasoning_effort
        return Conversation(
            messages,
            self.chat_template_kwargs,
            not self.continue_final_message and self.add_generation_prompt is not False,
            self.continue_final_message,
            Reasoning(effort != "none" if effort else None, effort, self.thinking_token_budget, always_apart),
        )


def tool_use(tools: Sequence[Tool], choice: Literal["none", "auto", "required"] | Tool, parallel: bool) -> ToolUse:
    names = [tool.function.name for tool in tools]
    if len(names) > MAX_TOOLS:
        raise RequestError(f"tools: there are {len(names)} functions, and the limit is {MAX_TOOLS}.", "tools")
    if len(set(names)) < len(names):
        raise RequestError("tools: two functions have the same name.", "tools")
    if choice == "required" and not names:
        message = (
            "tool_choice: a call is required, but there are no tools. Hosted ones, such as web search, are skipped."
        )
        raise RequestError(message, "tool_choice")
    if isinstance(choice, Tool) and choice.function.name not in names:
        raise RequestError(f"tool_choice: {choice.function.name} is not among the tools.", "tool_choice")
    return ToolUse(tools, choice, parallel)


class CompletionRequest(GenerationRequest):
    prompt: list[Any]  # after validation, each prompt is a string or a list of ids
    max_tokens: Count | None = 16
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    best_of: int | None = None
    suffix: str = ""
    add_special_tokens: bool = True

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
            self.prompt,
            self,
            top_logprobs=self.logprobs,
            echo=self.echo,
            add_special_tokens=self.add_special_tokens,
            **self.format_fields(),
        )


class ChatRequest(ConversationRequest):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: StrictInt = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    functions: list[Any] = Field([])

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.functions:
            raise RequestError("functions: this older form is not supported. Send them as tools.", "functions")
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs: needs logprobs to be true.", "top_logprobs")
        return self

    def to_prompt(self) -> Prompt:
        return Prompt(
            self.conversation(self.messages),
            self,
            tool_use(self.tools, self.tool_choice, self.parallel_tool_calls),
            top_logprobs=self.top_logprobs if self.logprobs else None,
            stop_token_logprob=False,  # a chat's logprobs describe its content
            **self.format_fields(),
        )


class TokenizeRequest(Fields):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: list[Message] | None = Field(None, min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    chat_template_kwargs: dict[str, Any] = Field({})
    reasoning_effort: Effort | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise RequestError("Give either prompt or messages.", "prompt")
        return self

    def to_prompt(self) -> Prompt:
        if self.messages is None:
            return Prompt([self.prompt or ""], add_special_tokens=self.add_special_tokens)
        shared = {name: getattr(self, name) for name in self.model_fields_set & ConversationRequest.model_fields.keys()}
        return Prompt(ConversationRequest(**shared).conversation(self.messages), tools=ToolUse(self.tools))


class DetokenizeRequest(Fields):
    tokens: list[StrictInt] = Field(max_length=1 << 21, fail_fast=True)
