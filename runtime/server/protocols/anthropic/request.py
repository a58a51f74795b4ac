"""The body of POST /v1/messages, and of its count_tokens."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from llmc.runtime.frontend.conversation import MAX_MESSAGES, Function, FunctionName, Tool
from llmc.runtime.frontend.output_formats import ResponseFormat
from llmc.runtime.frontend.prompt import MAX_STOPS, Effort, Prompt, Stop, ToolUse
from llmc.runtime.frontend.requests import MAX_TOOLS, ConversationRequest, tool_use
from llmc.runtime.frontend.unsupported import IN_CONVERSATIONS, Unsupported
from llmc.runtime.frontend.validation import Count, Fields, Schema
from llmc.runtime.messages.request import RequestError
from llmc.runtime.server.protocols.anthropic.content import Blocks, Turn, add_system, add_turn
from llmc.runtime.server.protocols.transcript import Transcript


class ToolEntry(Fields):
    """One with a `type` of its own and no schema is Anthropic's, which only its models know. It is skipped."""

    type: str = "custom"
    name: FunctionName | None = None
    description: str | None = None
    input_schema: Schema | None = None
    strict: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.type == "custom" or self.input_schema is not None) and (not self.name or self.input_schema is None):
            raise ValueError("a tool needs a name and an input_schema")
        if self.type == "function":
            raise ValueError("this is OpenAI's form. Give name and input_schema, or use /v1/chat/completions")
        return self


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: FunctionName | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("the type tool needs a name")
        return self


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None


class OutputConfig(Fields):
    effort: Effort | None = None
    format: ResponseFormat | None = None


class MessagesRequest(ConversationRequest):
    unsupported: ClassVar[Mapping[str, Unsupported]] = IN_CONVERSATIONS | {
        "mcp_servers": Unsupported("llmc connects to no other server", ([],)),
        "container": Unsupported("llmc runs no code"),
        "thread": Unsupported("send the whole conversation"),
        "logprobs": Unsupported("a message has no place for them, but a chat completion has", (False,)),
        "n": Unsupported("a message has one answer", (1,)),
    }

    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Blocks = Field([])
    stop_sequences: list[Stop] = Field([], max_length=MAX_STOPS)
    tools: list[ToolEntry] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice.model_construct)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig.model_construct)
    output_format: ResponseFormat | None = None  # the older place of output_config.format

    def to_prompt(self) -> Prompt:
        transcript = Transcript("messages")
        add_system(transcript, self.system)
        for turn in self.messages:
            add_turn(transcript, turn)
        messages = transcript.messages()
        # A last message from the assistant is the start of the answer.
        if messages[-1].role == "assistant" and not messages[-1].tool_calls and self.add_generation_prompt is None:
            self.continue_final_message = True
            if self.output_config.format or self.output_format:
                problem = "messages: with an output format the answer is written whole, so the last must be the user's."
                raise RequestError(problem, "messages")
        self.stop = [*self.stop, *self.stop_sequences]
        conversation = self.conversation(messages, always_apart=True)

        # As with Anthropic's models, there is no thinking unless it is asked for.
        own = conversation.reasoning
        reasoning = dataclasses.replace(own, effort=self.output_config.effort or own.effort)
        if self.thinking:
            budget = own.budget if self.thinking.budget_tokens is None else self.thinking.budget_tokens
            reasoning = dataclasses.replace(reasoning, enabled=self.thinking.type != "disabled", budget=budget)
        elif own.enabled is None and own.budget is None:
            asked = any(self.chat_template_kwargs.get(key) for key in ("enable_thinking", "thinking"))
            reasoning = dataclasses.replace(reasoning, enabled=asked)
        return Prompt(
            dataclasses.replace(conversation, reasoning=reasoning),
            self,
            self._tool_use(),
            **self.format_fields(output_config=self.output_config.format, output_format=self.output_format),
        )

    def _tool_use(self) -> ToolUse:
        tools = [
            Tool(
                function=Function.model_construct(
                    name=entry.name, description=entry.description, parameters=entry.input_schema, strict=entry.strict
                )
            )
            for entry in self.tools
            if entry.input_schema is not None
        ]
        kind, parallel = self.tool_choice.type, not self.tool_choice.disable_parallel_tool_use
        if kind == "tool":
            return tool_use(tools, Tool(function=Function.model_construct(name=self.tool_choice.name)), parallel)
        return tool_use(tools, "required" if kind == "any" else kind, parallel)
