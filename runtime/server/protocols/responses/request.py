"""The body of POST /v1/responses."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from llmc.runtime.frontend.conversation import Function, Tool
from llmc.runtime.frontend.output_formats import ResponseFormat
from llmc.runtime.frontend.prompt import Effort, Prompt
from llmc.runtime.frontend.requests import MAX_TOOLS, ConversationRequest, tool_use
from llmc.runtime.frontend.unsupported import IN_CONVERSATIONS, Unsupported
from llmc.runtime.frontend.validation import Count, Fields, at_most
from llmc.runtime.messages.request import RequestError
from llmc.runtime.server.protocols.responses.items import MAX_ITEMS, Item, add_items
from llmc.runtime.server.protocols.responses.tools import ToolChoice, ToolEntry, flat_name
from llmc.runtime.server.protocols.transcript import Transcript, text_part

NO_LOGPROBS = "logprobs are given by chat completions and completions"


class TextOptions(Fields):
    format: ResponseFormat | None = None


class ReasoningOptions(Fields):
    effort: Effort | None = None


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesRequest(ConversationRequest):
    unsupported: ClassVar[Mapping[str, Unsupported]] = IN_CONVERSATIONS | {
        "background": Unsupported("llmc answers while the client waits", (False,)),
        "conversation": Unsupported("use previous_response_id"),
        "prompt": Unsupported("llmc keeps no prompts, so send instructions and input"),
        "logprobs": Unsupported(NO_LOGPROBS, (False,)),
        "top_logprobs": Unsupported(NO_LOGPROBS, (0,)),
        "n": Unsupported("a response has one answer", (1,)),
    }

    input: Annotated[list[Item], Field(max_length=MAX_ITEMS, fail_fast=True), BeforeValidator(_as_items)] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Count | None = None
    tools: list[ToolEntry] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions.model_construct)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions.model_construct)
    include: list[str] = Field([], fail_fast=True)
    metadata: Annotated[dict[str, Annotated[str, Field(max_length=4096)]], at_most(64)] = Field({})

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "message.output_text.logprobs" in self.include:
            raise RequestError(f"include: {NO_LOGPROBS}.", "include")
        if self.max_output_tokens is not None:
            self.max_tokens = self.max_output_tokens
        self.reasoning_effort = self.reasoning.effort or self.reasoning_effort
        return self

    def to_prompt(self, items: Sequence[Item], tools: Sequence[Tool]) -> Prompt:
        """`items` is the whole conversation, with no references."""
        if not items and "input" not in self.model_fields_set:
            raise RequestError("input: give a string, or a list of items.", "input")
        transcript = Transcript("input")
        if self.instructions:
            transcript.add("system", [text_part(self.instructions)])
        add_items(transcript, items)
        choice = self.tool_choice
        return Prompt(
            self.conversation(transcript.messages(), always_apart=True),
            self,
            tool_use(tools, choice if isinstance(choice, str) else _named(choice), self.parallel_tool_calls),
            **self.format_fields(text=self.text.format),
        )


def _named(choice: ToolChoice) -> Tool:
    return Tool(function=Function.model_construct(name=flat_name(choice.name, choice.namespace)))
