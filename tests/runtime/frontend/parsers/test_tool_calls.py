"""The streaming parser of tool calls."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmc.runtime.frontend.parsers.tool_calls import CallParser

TRICKY = {"text": 'a "}" and \\ </tool_call> é', "deep": [{"x": {}}]}


def parse(pieces: list[str], *, many: bool = True) -> tuple[str, list[tuple[str, str]]]:
    parser, content, calls = CallParser({"f", "g"}, many=many), "", []
    for text, deltas in [*map(parser.feed, pieces), parser.flush()]:
        content += text
        for delta in deltas:
            if delta.name:
                assert delta.id and delta.number == len(calls)
                calls.append([delta.name, ""])
            calls[delta.number][1] += delta.arguments
    return content, list(map(tuple, calls))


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
    _, (delta,) = CallParser({"f"}).feed('<tool_call>\n{"name": "f", "arguments": {"city": "Pa')
    assert (delta.name, delta.arguments) == ("f", '{"city": "Pa')


def test_only_the_first_call_counts_when_parallel_calls_are_off() -> None:
    assert parse([hermes("f", {}), "\n", hermes("g", {})], many=False) == ("", [("f", "{}")])


FRAGMENTS = ["<tool_call>", "</tool_call>", "<", '{"name": "f"', ', "arguments": ', "{", "}", '"', "\\", " ", ";", "x"]


@settings(max_examples=500, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14))
def test_any_text_parses_alike_whole_and_in_pieces_and_none_is_lost(pieces: list[str]) -> None:
    content, calls = parse(pieces)
    assert (content, calls) == parse(["".join(pieces)])
    assert calls or content == "".join(pieces)
