"""The streaming parsers of tool calls. Each accepts the other's format too, so every test runs on both."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmc.runtime.frontend.events import TextDelta
from llmc.runtime.frontend.parsers.registry import PARSERS, choose_tool_parser

TOKEN = 7  # these formats go by the text alone
TRICKY = {"text": 'a "}" and \\ </tool_call> é', "deep": [{"x": {}}]}


def parse_as(name: str, pieces: list[str], parallel: bool) -> list[str | tuple[str, str]]:
    """The answer in order: runs of content, and calls as (name, arguments)."""
    parser, answer, calls = PARSERS[name]({"f", "g"}, parallel=parallel), [], 0
    for event in [*(event for piece in pieces for event in parser.feed(TOKEN, piece)), *parser.flush()]:
        if isinstance(event, TextDelta):
            assert event.text
            answer.append((answer.pop() if answer and isinstance(answer[-1], str) else "") + event.text)
            continue
        if event.name:
            assert event.id
            answer.append((event.name, ""))
            calls += 1
        assert event.number == calls - 1
        answer[-1] = answer[-1][0], answer[-1][1] + event.arguments
    return answer


def in_order(pieces: list[str], *, parallel: bool = True) -> list[str | tuple[str, str]]:
    answer = parse_as("hermes", pieces, parallel)
    assert parse_as("llama3", pieces, parallel) == answer
    return answer


def parse(pieces: list[str], *, parallel: bool = True) -> tuple[str, list[tuple[str, str]]]:
    answer = in_order(pieces, parallel=parallel)
    return "".join(part for part in answer if isinstance(part, str)), [one for one in answer if isinstance(one, tuple)]


def hermes(name: str, arguments: object) -> str:
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (hermes("f", TRICKY), "", [("f", json.dumps(TRICKY))]),
        (
            f"I will look.\n{hermes('f', {})}\n{hermes('g', {'a': 1})}\n",
            "I will look.",
            [("f", "{}"), ("g", '{"a": 1}')],
        ),
        (f"{hermes('f', {})} Done.", " Done.", [("f", "{}")]),
        ('<tool_call>{"arguments": {"a":1}, "name": "g"}</tool_call>', "", [("g", '{"a": 1}')]),
        ('<tool_call>{"name": "g"}', "", [("g", "{}")]),
        ('<tool_call>{"name": "g", "arguments": "{\\"a\\":1}"}</tool_call>', "", [("g", '{"a":1}')]),
        ('<tool_call>{"name": "f", "arguments": {"cut": "sho', "", [("f", '{"cut": "sho')]),
        ('{"name": "f", "parameters": {"a": 1}}', "", [("f", '{"a": 1}')]),
        ('<|python_tag|>{"name":"f","parameters":{}}; {"name":"g","parameters":{}}', "", [("f", "{}"), ("g", "{}")]),
        ('{"type": "function", "name": "f", "parameters": {"a": 1}}', "", [("f", '{"a": 1}')]),
    ],
)
def test_calls_are_found_wherever_the_text_is_cut(text: str, content: str, calls: list) -> None:
    assert parse(list(text)) == (content, calls)
    for cut in range(len(text)):
        assert parse([text[:cut], text[cut:]]) == (content, calls)


@pytest.mark.parametrize(
    "text",
    [
        "a < b, and <tool is no tag \n",
        hermes("unknown", {}),
        '{"name": "Ada", "age": 36}',
        'Write {"name": "f", "parameters": {}} to call it.',
        "<tool_call>\nnot JSON\n</tool_call>",
        '<tool_call>\n{"name": "f", "argu',
        "{broken} text",
    ],
)
def test_what_is_not_a_call_stays_content(text: str) -> None:
    assert parse(list(text)) == (text, [])


def test_arguments_are_sent_before_the_call_ends() -> None:
    (delta,) = PARSERS["hermes"]({"f"}).feed(TOKEN, '<tool_call>\n{"name": "f", "arguments": {"city": "Pa')
    assert (delta.name, delta.arguments) == ("f", '{"city": "Pa')


def test_only_the_first_call_counts_when_parallel_calls_are_off() -> None:
    assert parse([hermes("f", {}), "\n", hermes("g", {})], parallel=False) == ("", [("f", "{}")])


@pytest.mark.parametrize(
    ("template", "name"),
    [("<tool_call>", "hermes"), ("ipython", "llama3"), ("ipython <tool_call>", "hermes"), ("no tools", "hermes")],
)
def test_the_template_chooses_the_format(template: str, name: str) -> None:
    assert choose_tool_parser(template) is PARSERS[name]


seeded = settings(max_examples=300, deadline=None, derandomize=True)
FRAGMENTS = ["<tool_call>", "</tool_call>", "<", '{"name": "f"', ', "arguments": ', "{", "}", '"', "\\", " ", ";", "x"]
FRAGMENTS += ['{"name": "f", "arguments": {', hermes("g", {}), "<|python_tag|>"]
BEFORE_A_CALL = r"(?:\s|<tool_call>|<\|python_tag\|>)*"
# The closing tag and separators; at the end of the output also the start of a marker that was cut short.
AFTER_A_CALL = r"(?:\s|</tool_call>|;)*(?:" + BEFORE_A_CALL + r"<?\Z)?"


@seeded
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14))
def test_any_text_parses_alike_whole_and_in_pieces_and_none_is_lost(pieces: list[str]) -> None:
    """The content must be the text itself, in order, less only the calls' objects and the markers around them."""
    text, answer = "".join(pieces), in_order(pieces)
    assert answer == in_order([text])
    pattern = ""
    for part in answer:
        if isinstance(part, str):
            pattern += re.escape(part)
            continue
        name, arguments = part
        given = f', "arguments": *{re.escape(arguments)}' + r".*?(?:\}|\Z)"
        body = rf'\{{"name": "{name}" *(?:{given}|\}}|, "arguments": *"{re.escape(arguments)}" *\}})'
        pattern += BEFORE_A_CALL + body + AFTER_A_CALL
    assert re.fullmatch(pattern, text, re.DOTALL)


PROSE = st.lists(st.sampled_from(["x", "é", " ", "\n", "<", "<tool", "{", "}", '"', ";"]), max_size=5).map(
    lambda middle: f"a{''.join(middle)}z"
)
CALLS = st.tuples(st.sampled_from("fg"), st.sampled_from([{}, {"a": [1]}, TRICKY]))


@seeded
@given(st.lists(st.tuples(PROSE, st.lists(CALLS, min_size=1, max_size=2)), max_size=3), PROSE, st.integers(1, 9))
def test_the_text_before_between_and_after_calls_is_kept_exactly(turns: list, last: str, size: int) -> None:
    text, want = "", []
    for prose, calls in turns:
        text += prose + "".join("\n" + hermes(*call) for call in calls)
        want += [prose, *((name, json.dumps(arguments)) for name, arguments in calls)]
    text += last
    assert in_order([text[start : start + size] for start in range(0, len(text), size)]) == [*want, last]
