"""What a chat template can and cannot write, found by rendering small conversations with it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from llmc.conv_templates import render
from llmc.errors import LlmcError

Turn = dict[str, Any]
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # each template reads one of these, or none

# Words that no template has of its own. Digits pass unchanged through filters such as `upper`.
SYSTEM, QUESTION, ANSWER, LATER, THOUGHT, TOOL, FIRST, SECOND, RESULT = (f"70{number}9173" for number in range(9))


@dataclass(frozen=True)
class Traits:
    """The defaults are those of a template that takes any conversation as it is."""

    system: bool = True  # it writes a leading system message
    system_after_results: bool = True  # also when a tool's result comes last
    developer: bool = True  # it knows that role
    late_roles: frozenset[str] = frozenset({"system", "developer"})  # those that it writes in place after the start
    repeats_roles: bool = True  # two user messages may follow one another
    opens_with_answer: bool = True  # the assistant may speak first
    empty_answers: bool = True
    reasoning_as_part: bool = False  # it reads reasoning only from a part of the content
    tools: Literal["variable", "message", None] = "variable"  # where it reads the list of tools
    needs_descriptions: bool = False  # of tools
    needs_text_defaults: bool = False  # it adds the default of an enum or a oneOf to a string
    calls: Literal["object", "string", None] = "object"  # the form in which it takes past calls' arguments
    results: bool = True  # it writes the role tool, in a way of its own
    long_ids: bool = True  # otherwise a call's id must have nine characters
    parallel_calls: bool = True
    text_joins_reasoning: bool = False  # beside calls it can write reasoning, but not that and text
    user_after_results: bool = True


def find_traits(template: str, tokens: Mapping[str, Any]) -> Traits:
    def prompt(turns: list[Turn], tools: list[Turn] | None = None) -> str | None:
        try:
            return render(template, turns, tools=tools, **tokens)
        except LlmcError:
            return None

    def writes(turns: list[Turn], *words: str, tools: list[Turn] | None = None) -> bool:
        """Whether the prompt has these words, in this order."""
        text = prompt(turns, tools)
        return text is not None and bool(re.search(".*".join(words), text, re.DOTALL))

    system, question, later = _turn("system", SYSTEM), _turn("user", QUESTION), _turn("user", LATER)
    answer, tools = _turn("assistant", ANSWER), [_tool(description="Does it.")]
    if not writes([question], QUESTION):
        return Traits()  # nothing can be learned, and a request will show why

    def call(*values: str, as_string: bool = False, id: str = "a1b2c3d4e", **fields: Any) -> list[Turn]:
        given = [f'{{"x": "{value}"}}' if as_string else {"x": value} for value in values]
        made = [{"id": id, "type": "function", "function": {"name": TOOL, "arguments": one}} for one in given]
        result = _turn("tool", RESULT, tool_call_id=id)
        return [question, _turn("assistant", "") | {"tool_calls": made} | fields, *[result] * len(values)]

    listed = writes([question], TOOL, tools=tools)
    in_message = not listed and writes([system | {"tools": TOOL}, question], TOOL)
    as_object = writes(call(FIRST), FIRST, tools=tools)
    as_string = not as_object and writes(call(FIRST, as_string=True), FIRST, tools=tools)
    native = as_object or as_string

    def writes_call(*words: str, values: tuple[str, ...] = (FIRST,), **fields: Any) -> bool:
        return writes(call(*values, as_string=as_string, **fields), *words, tools=tools)

    round_trip = call(FIRST, as_string=as_string) if native else [question, answer, _turn("tool", RESULT)]
    results = (native or listed or in_message) and writes(round_trip, RESULT, tools=tools)
    # SmolLM3's writes a result just as it writes the user's words, and the model then takes it for those.
    results = results and prompt(round_trip, tools) != prompt([*round_trip[:-1], _turn("user", RESULT)], tools)
    thinking: Turn = dict.fromkeys(REASONING_KEYS, THOUGHT)
    parts = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}]
    developer = bool(re.search(r"""["']developer["']""", template))
    return Traits(
        system=writes([system, question], SYSTEM),
        system_after_results=not results or writes([system, *round_trip], SYSTEM, tools=tools),
        developer=developer,
        late_roles=frozenset(
            role
            for role in ("system", *["developer"] * developer)
            if writes([question, answer, _turn(role, SYSTEM), later], ANSWER, SYSTEM, LATER)
        ),
        repeats_roles=writes([question, later], QUESTION, LATER),
        opens_with_answer=writes([answer, later], ANSWER, LATER),
        empty_answers=writes([question, _turn("assistant", ""), later]),
        reasoning_as_part=writes([question, _turn("assistant", parts)], THOUGHT)
        and not writes([question, _turn("assistant", parts)], "['\"]thinking['\"]"),  # as it would by printing the list
        tools="variable" if listed else "message" if in_message else None,
        needs_descriptions=listed and not writes([question], TOOL, tools=[_tool()]),
        needs_text_defaults=listed
        and not writes([question], TOOL, tools=[_tool({"enum": [1], "default": 1}, description="Does it.")]),
        calls="object" if as_object else "string" if as_string else None,
        results=results,
        long_ids=not native or writes_call(id="call_" + "a" * 24),
        parallel_calls=not native or writes_call(FIRST, SECOND, values=(FIRST, SECOND)),
        text_joins_reasoning=writes_call(THOUGHT, **thinking)
        and not writes_call(ANSWER, FIRST, content=ANSWER, **thinking),
        user_after_results=not results or writes([*round_trip, later], LATER, tools=tools),
    )


def _turn(role: str, content: object, **fields: Any) -> Turn:
    return {"role": role, "content": content, **fields}


def _tool(x: Turn | None = None, **fields: str) -> Turn:
    parameters = {"type": "object", "properties": {"x": {"type": "string"} | (x or {})}, "required": ["x"]}
    return {"type": "function", "function": {"name": TOOL, **fields, "parameters": parameters}}
