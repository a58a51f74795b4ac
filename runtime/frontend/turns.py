"""Reshapes a conversation into one that its chat template writes in full. What a template takes is left as it is.

No step looks far ahead, so a longer conversation starts as the shorter one did, and the prefix cache hits.
"""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from llmc.runtime.frontend.parsers.reasoning import ReasoningFormat
from llmc.runtime.frontend.parsers.tool_format import ToolFormat
from llmc.runtime.frontend.template_traits import REASONING_KEYS, Traits, Turn

TOOLS_PREAMBLE = "You can call these functions:\n<tools>\n{}\n</tools>\n\nTo call one, answer with:\n{}"
SYSTEM_ROLES = ("system", "developer")


def fit(
    turns: list[Turn], tools: list[Turn], traits: Traits, form: ToolFormat, thinking: ReasoningFormat | None
) -> tuple[list[Turn], list[Turn]]:
    """The template's `messages` and `tools`. The arguments are changed in place."""
    turns = _place_system_messages(turns, traits)
    turns = _fit_calls(turns, traits) if traits.calls else [_calls_as_text(turn, form, thinking) for turn in turns]
    if not traits.results:
        turns = list(_results_as_user_text(turns))
    if tools and traits.tools != "variable":
        turns, tools = _tools_in_system_message(turns, tools, traits, form), []
    if traits.needs_descriptions:
        for tool in tools:
            tool["function"].setdefault("description", "")
    if traits.needs_text_defaults:
        for tool in tools:
            _defaults_as_text(tool["function"].get("parameters", {}).get("properties"))
    first = next((at for at, turn in enumerate(turns) if turn["role"] not in SYSTEM_ROLES), 0)
    if turns[first]["role"] == "assistant" and not traits.opens_with_answer:
        turns.insert(first, {"role": "user", "content": " "})
    if not traits.system or (turns[-1]["role"] == "tool" and not traits.system_after_results):
        turns = _system_as_user_text(turns, last=traits.system)
    if not traits.repeats_roles:
        turns = _alternating(turns)
    if not traits.user_after_results:
        turns = list(_answered_results(turns))
    return [_fit_answer(turn, traits) if turn["role"] == "assistant" else turn for turn in turns], tools


def _place_system_messages(turns: list[Turn], traits: Traits) -> list[Turn]:
    """A late one that has no place becomes user text. Moving it to the top would spoil the prefix cache."""
    leading = sum(1 for _ in itertools.takewhile(lambda turn: turn["role"] in SYSTEM_ROLES, turns))
    for index, turn in enumerate(turns):
        if turn["role"] == "developer" and not traits.developer:
            turn["role"] = "system"
        if index >= leading and turn["role"] in SYSTEM_ROLES and turn["role"] not in traits.late_roles:
            turn["role"] = "user"
    if leading > 1 and any(turn["role"] not in traits.late_roles for turn in turns[1:leading]):
        return [_merged(turns[:leading]), *turns[leading:]]
    return turns


def _fit_calls(turns: list[Turn], traits: Traits) -> list[Turn]:
    for turn in turns:
        for call in turn.get("tool_calls", ()):
            if traits.calls == "string":
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            if not traits.long_ids:
                call["id"] = _short_id(call["id"])
        if turn["role"] == "tool" and not traits.long_ids:
            turn["tool_call_id"] = _short_id(turn.get("tool_call_id", ""))
        if traits.text_joins_reasoning and "tool_calls" in turn and turn["content"]:
            texts = filter(None, [turn.get("reasoning_content"), turn["content"]])
            turn.update(content="", reasoning_content="\n\n".join(texts))
    return turns if traits.parallel_calls else list(_one_call_at_a_time(turns))


def _defaults_as_text(properties: Any) -> None:
    for one in properties.values() if isinstance(properties, dict) else ():
        if isinstance(one, dict) and one.keys() & {"enum", "oneOf"} and not isinstance(one.get("default", ""), str):
            one["default"] = json.dumps(one["default"], ensure_ascii=False)


def _short_id(given: str) -> str:
    return given if len(given) == 9 else hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


def _one_call_at_a_time(turns: list[Turn]) -> Iterator[Turn]:
    """Each call gets a turn of its own, and its result follows it."""
    at = 0
    while at < len(turns):
        turn, at = turns[at], at + 1
        if len(calls := turn.get("tool_calls", ())) < 2:
            yield turn
            continue
        results: dict[str, list[Turn]] = {}
        while at < len(turns) and turns[at]["role"] == "tool":
            results.setdefault(turns[at].get("tool_call_id", ""), []).append(turns[at])
            at += 1
        waiting = {key: iter(found) for key, found in results.items()}
        for number, call in enumerate(calls):
            yield ({"role": "assistant", "content": ""} if number else turn) | {"tool_calls": [call]}
            yield from itertools.islice(waiting.get(call["id"], ()), 1)
        yield from itertools.chain.from_iterable(waiting.values())


def _calls_as_text(turn: Turn, form: ToolFormat, thinking: ReasoningFormat | None) -> Turn:
    """After the reasoning that led to them. Without it, SmolLM3 takes them for an example, and calls again."""
    if calls := turn.pop("tool_calls", None):
        written = form.write([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
        thought = thinking and turn.pop("reasoning_content", None)
        before = [thinking.opening, thought, thinking.closing] if thinking and thought else []
        turn["content"] = "\n".join(filter(None, [*before, turn["content"], written]))
    return turn


def _results_as_user_text(turns: list[Turn]) -> Iterator[Turn]:
    for is_result, run in itertools.groupby(turns, lambda turn: turn["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{turn['content']}\n</tool_response>" for turn in run)
            yield {"role": "user", "content": "\n".join(results)}
        else:
            yield from run


def _tools_in_system_message(turns: list[Turn], tools: list[Turn], traits: Traits, form: ToolFormat) -> list[Turn]:
    """In the key that the template reads, or else as text. Either way the model is shown how to write a call."""
    if turns[0]["role"] not in SYSTEM_ROLES:
        turns = [{"role": "system", "content": ""}, *turns]
    example = form.write([("...", {})])
    if traits.tools == "message":
        turns[0]["tools"] = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
        preamble = f"To call a function, answer with:\n{example}"
    else:
        preamble = TOOLS_PREAMBLE.format("\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools), example)
    turns[0]["content"] = _joined([turns[0]["content"], preamble])
    return turns


def _system_as_user_text(turns: list[Turn], *, last: bool) -> list[Turn]:
    """It goes before the first user message or, as some templates have it, the last."""
    system, *others = turns
    if system["role"] not in SYSTEM_ROLES:
        return turns
    if not (users := [turn for turn in others if turn["role"] == "user"]):
        return [system | {"role": "user"}, *others]
    user = users[-1 if last else 0]
    user["content"] = _joined([system["content"], user["content"]])
    return others


def _alternating(turns: list[Turn]) -> list[Turn]:
    runs: list[list[Turn]] = []
    for turn in turns:
        if runs and (before := runs[-1][-1])["role"] == turn["role"] != "tool" and "tool_calls" not in before:
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return [run[-1] | {"content": _joined([turn["content"] for turn in run])} for run in runs]


def _answered_results(turns: list[Turn]) -> Iterator[Turn]:
    """An empty answer goes between calls or their results and the user's next message."""
    for before, turn in itertools.pairwise([{"role": "user"}, *turns]):
        if turn["role"] == "user" and (before["role"] == "tool" or "tool_calls" in before):
            yield {"role": "assistant", "content": ""}
        yield turn


def _fit_answer(turn: Turn, traits: Traits) -> Turn:
    if reasoning := turn.get("reasoning_content"):
        turn |= dict.fromkeys(REASONING_KEYS, reasoning)
        if traits.reasoning_as_part:
            turn["content"] = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": turn["content"]}]
    if not (turn["content"] or "tool_calls" in turn or traits.empty_answers):
        turn["content"] = " "
    return turn


def _merged(turns: Sequence[Turn]) -> Turn:
    return turns[0] | {"content": _joined([turn["content"] for turn in turns])}


def _joined(contents: Sequence[Any]) -> Any:
    """Contents with a blank line between them. Each is a string or, if it has images, a list of parts."""
    if all(isinstance(content, str) for content in contents):
        return "\n\n".join(filter(None, contents))
    spaced = [one for content in filter(None, contents) for one in ("\n\n", content)][1:]
    return [part for one in spaced for part in ([{"type": "text", "text": one}] if isinstance(one, str) else one)]
