"""Renders messages with the model's chat template. A control token's string in a message stays text."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic_core

from llmc.config import TEMPLATE_FILE, ModelConfig
from llmc.conv_templates import render
from llmc.errors import LlmcError
from llmc.files import read_text
from llmc.runtime.frontend.conversation import Message, Tool
from llmc.runtime.frontend.parsers.hermes import write_call
from llmc.runtime.frontend.tokenizer import Tokenizer, any_of
from llmc.runtime.messages.request import RequestError

RESERVED = frozenset({"template", "messages", "tools", "add_generation_prompt"})
TOOLS_PREAMBLE = "You can call these functions:\n<tools>\n{}\n</tools>\n\nTo call one, answer with:\n{}"


class ChatPrompts:
    def __init__(self, folder: Path, config: ModelConfig, tokenizer: Tokenizer) -> None:
        path = folder / TEMPLATE_FILE
        self.template = read_text(path) if path.exists() else None
        self._template_tokens = config.template_tokens
        self._controls = any_of(tokenizer.controls)
        source = self.template or ""
        self._knows_tools = bool(re.search(r"\btools\b", source))
        self._knows_developer = bool(re.search(r"""["']developer["']""", source))

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        variables: Mapping[str, Any],
        *,
        add_generation_prompt: bool = True,
    ) -> list[str]:
        """The prompt, in the parts that `Tokenizer.encode_with_typed` takes."""
        if self.template is None:
            raise RequestError(
                "This model has no chat template. Use completions, or choose one with gen_config --conv-template.",
                "messages",
            )
        if taken := sorted(variables.keys() & (RESERVED | self._template_tokens.keys())):
            raise RequestError(f"chat_template_kwargs: {taken[0]} cannot be set.", "chat_template_kwargs")
        turns = [self._turn(message) for message in messages]
        functions = [tool.model_dump(exclude_none=True) for tool in tools]

        # Each control string in the input is replaced by a random number while the template runs, and found again by
        # it afterwards. Digits pass unchanged through whatever a template does to text: trim, upper, tojson.
        secret, typed = str(secrets.randbits(128) | 1 << 127), list[str]()

        def placeholder(match: re.Match[str]) -> str:
            typed.append(match[0])
            return f"{secret}{len(typed) - 1:09d}"

        def hide(value: Any) -> Any:
            if isinstance(value, str):
                return self._controls.sub(placeholder, value)
            if isinstance(value, Mapping):
                return {hide(key): hide(item) for key, item in value.items()}
            return [hide(item) for item in value] if isinstance(value, list | tuple) else value

        turns, functions = hide(turns), hide(functions)
        if not self._knows_tools:
            turns, functions = _tools_as_text(turns, functions), []
        try:
            text = render(
                self.template,
                turns,
                add_generation_prompt=add_generation_prompt,
                tools=functions or None,
                **hide(variables),
                **self._template_tokens,
            )
        except LlmcError as error:
            raise RequestError(f"messages: {error}", "messages") from error
        if not typed:
            return [text]
        parts = re.split(secret + r"(\d{9})", text)
        parts[1::2] = [typed[int(number)] for number in parts[1::2]]
        return parts

    def _turn(self, message: Message) -> dict[str, Any]:
        turn: dict[str, Any] = {"role": message.role, "content": _content(message)}
        turn |= message.model_dump(exclude_none=True, exclude={"content"})
        if message.role == "developer" and not self._knows_developer:
            turn["role"] = "system"
        if not message.tool_calls:
            del turn["tool_calls"]  # templates test for the key
        for call in turn.get("tool_calls", ()):
            call["function"]["arguments"] = _as_object(call["function"]["arguments"])
        return turn


def _content(message: Message) -> str | list[dict[str, str]]:
    if not isinstance(message.content, list):
        return message.content or ""
    return [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in message.content]


def _as_object(arguments: Any) -> Any:
    """OpenAI sends arguments as a string of JSON; templates expect the object."""
    try:  # this parser refuses nesting that is too deep to walk
        value = pydantic_core.from_json(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, TypeError):
        return arguments
    return value if isinstance(value, dict) else arguments


def _tools_as_text(turns: list[dict[str, Any]], functions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that knows no tools: put them, the calls and the results into plain turns, as Hermes does."""
    plain: list[dict[str, Any]] = []
    for index, turn in enumerate(turns):
        if turn["role"] != "tool":
            calls = [write_call(past["function"]) for past in turn.pop("tool_calls", ())]
            plain.append(turn | {"content": "\n".join(filter(None, [turn["content"], *calls]))} if calls else turn)
            continue
        result = f"<tool_response>\n{turn['content']}\n</tool_response>"
        if index and turns[index - 1]["role"] == "tool":
            plain[-1]["content"] += "\n" + result
        else:
            plain.append({"role": "user", "content": result})
    if functions:
        listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
        preamble = TOOLS_PREAMBLE.format(listed, write_call({"name": "...", "arguments": {}}))
        if plain[0]["role"] == "system":
            plain[0]["content"] += "\n\n" + preamble
        else:
            plain.insert(0, {"role": "system", "content": preamble})
    return plain
