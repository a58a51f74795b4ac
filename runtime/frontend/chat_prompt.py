"""Renders messages with the model's chat template. A control token's string in a message stays text."""

import functools
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic_core

from llmc.config import TEMPLATE_FILE, ModelConfig
from llmc.conv_templates import render
from llmc.conv_templates.jinja import check_template
from llmc.conv_templates.named import choose_template
from llmc.errors import LlmcError
from llmc.files import read_text
from llmc.runtime.frontend.chat_settings import ChatSettings
from llmc.runtime.frontend.conversation import Message, Tool
from llmc.runtime.frontend.json_counts import count_values
from llmc.runtime.frontend.parsers.registry import (
    REASONING_ALIASES,
    REASONING_FORMATS,
    TOOL_ALIASES,
    TOOL_FORMATS,
    format_of,
)
from llmc.runtime.frontend.template_traits import Traits, find_traits
from llmc.runtime.frontend.tokenizer import Tokenizer
from llmc.runtime.frontend.turns import fit
from llmc.runtime.messages.request import RequestError

RESERVED = frozenset({"template", "messages", "tools", "add_generation_prompt", "continue_final_message"})
NOT_AN_OBJECT = "INVALID_JSON"  # the key that holds a call's arguments where they must be an object, and are not


class ChatPrompts:
    def __init__(
        self, folder: Path, config: ModelConfig, tokenizer: Tokenizer, settings: ChatSettings | None = None
    ) -> None:
        settings, path = settings or ChatSettings(), folder / TEMPLATE_FILE
        chosen = choose_template(settings.chat_template) if settings.chat_template else None
        self.template = chosen.text if chosen else read_text(path) if path.exists() else None
        if not chosen and self.template is not None:
            check_template(self.template, path)
        self.stops = chosen.stops if chosen else ()  # what ends a turn, besides the config's
        self._template_tokens = config.template_tokens
        self._controls, self._default_variables = tokenizer.control_pattern, settings.template_variables
        if taken := sorted(settings.template_variables.keys() & (RESERVED | config.template_tokens.keys())):
            raise LlmcError(f"--default-chat-template-kwargs cannot set {taken[0]}.")

        source, tools, reasoning = self.template or "", settings.tool_call_parser, settings.reasoning_parser or "auto"
        tools, reasoning = TOOL_ALIASES.get(tools, tools), REASONING_ALIASES.get(reasoning, reasoning)
        if (tools, format_of(source, TOOL_FORMATS)) == ("mistral", "ministral"):  # vLLM has one name for both
            tools = "ministral"
        # A template with no format of its own is taught Hermes's in the prompt.
        self.tool_parser = (format_of(source, TOOL_FORMATS) or "hermes") if tools == "auto" else tools
        self.reasoning_parser = (format_of(source, REASONING_FORMATS) or "none") if reasoning == "auto" else reasoning
        self.tool_format = TOOL_FORMATS[self.tool_parser]
        self.reasoning_format = REASONING_FORMATS.get(self.reasoning_parser)

    @functools.cached_property
    def traits(self) -> Traits:
        return find_traits(self.template or "", self._template_tokens)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        variables: Mapping[str, Any],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[str]:
        """The prompt, in the parts that `Tokenizer.encode_with_typed` takes."""
        if self.template is None:
            raise RequestError(
                "This model has no chat template. Use completions, or choose one with --chat-template.", "messages"
            )
        if taken := sorted(variables.keys() & (RESERVED | self._template_tokens.keys())):
            raise RequestError(f"chat_template_kwargs: {taken[0]} cannot be set.", "chat_template_kwargs")

        # Each control string in the input is replaced by a random number while the template runs, and found again by
        # it afterwards. Digits pass unchanged through whatever a template does to text: trim, upper, tojson.
        secret, final_tag, typed = _random_digits(), f"{_random_digits()} ", list[str]()

        def placeholder(match: re.Match[str]) -> str:
            typed.append(match[0])
            return f"{secret}{len(typed) - 1:09d}"

        def hide(value: Any) -> Any:
            if isinstance(value, str):
                return self._controls.sub(placeholder, value)
            if isinstance(value, Mapping):
                return {hide(key): hide(item) for key, item in value.items()}
            return [hide(item) for item in value] if isinstance(value, list | tuple) else value

        arguments = (call.function.arguments for message in messages for call in message.tool_calls or ())
        texts = [one.encode(errors="replace") for one in arguments if isinstance(one, str)]
        count_values(texts, "messages: the JSON in the calls' arguments", "messages")
        turns = [hide(_turn(message)) for message in messages]
        if continue_final_message:
            if not isinstance(turns[-1]["content"], str) or "tool_calls" in turns[-1]:
                raise _cannot_continue("the last message should hold only text")
            turns[-1]["content"] += final_tag
        functions = [hide(tool.model_dump(exclude_none=True)) for tool in tools]
        turns, functions = fit(turns, functions, self.traits, self.tool_format, self.reasoning_format)
        try:
            text = render(
                self.template,
                turns,
                add_generation_prompt=add_generation_prompt,
                tools=functions or None,
                **hide({**self._default_variables, **variables}),
                **self._template_tokens,
            )
        except LlmcError as error:
            raise RequestError(f"messages: {error}", "messages") from error
        if continue_final_message:
            text = _up_to(final_tag, text)
        if not typed:
            return [text]
        parts = re.split(secret + r"(\d{9})", text)
        parts[1::2] = [typed[int(number)] for number in parts[1::2]]
        return parts


def as_object(arguments: str | dict[str, Any]) -> dict[str, Any]:
    """OpenAI sends arguments as a string of JSON. Templates expect an object, even for a call that was cut short."""
    try:  # this parser refuses nesting that is too deep to walk
        value = pydantic_core.from_json(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, TypeError):
        value = None
    return value if isinstance(value, dict) else {NOT_AN_OBJECT: arguments}


def _turn(message: Message) -> dict[str, Any]:
    turn: dict[str, Any] = {"role": message.role, "content": _content(message)}
    turn |= message.model_dump(exclude_none=True, exclude={"content"})
    if not message.tool_calls:
        del turn["tool_calls"]  # templates test for the key
    for call in turn.get("tool_calls", ()):
        call["function"]["arguments"] = as_object(call["function"]["arguments"])
    return turn


def _content(message: Message) -> str | list[dict[str, str]]:
    if not isinstance(message.content, list):
        return message.content or ""
    return [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in message.content]


def _random_digits() -> str:
    return str(secrets.randbits(128) | 1 << 127)


def _up_to(tag: str, text: str) -> str:
    """A template that trims the space off the tag would have trimmed the message's own end too."""
    before, found, after = text.rpartition(tag.strip())
    if not found:
        raise _cannot_continue("the chat template leaves the last message out")
    return before if after.startswith(" ") else before.rstrip()


def _cannot_continue(reason: str) -> RequestError:
    return RequestError(f"continue_final_message: {reason}.", "continue_final_message")
