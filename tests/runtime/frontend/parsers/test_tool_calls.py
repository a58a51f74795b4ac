"""Calls as models really write them, mostly in the hermes and llama3 formats, whose parsers read both."""

import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmc.runtime.frontend.events import TextDelta
from llmc.runtime.frontend.parsers.registry import STRAYS, TOOL_FORMATS, format_of
from llmc.runtime.frontend.parsers.tool_parser import ToolParser

TRICKY = {"text": 'a "}" and \\ </tool_call> é', "deep": [{"x": {}}]}


def parser_for(name: str, parallel: bool = True, schema: dict | None = None) -> ToolParser:
    formats = [TOOL_FORMATS[name], *filter(None, [STRAYS.get(TOOL_FORMATS[name])])]
    return ToolParser(formats, dict.fromkeys("fg", schema or {}), parallel=parallel)


def parse_as(
    name: str, pieces: list[str], parallel: bool = True, schema: dict | None = None
) -> list[str | tuple[str, str]]:
    """The answer in order: runs of content, and calls as (name, arguments)."""
    parser, answer, calls = parser_for(name, parallel, schema), [], 0
    for event in [*(event for piece in pieces for event in parser.feed(piece)), *parser.flush(cut=False)]:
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
        *(
            (hermes("f", {"a": {}}).replace("}}}", braces) + hermes("g", {}), "", [("f", '{"a": {}}'), ("g", "{}")])
            for braces in ("}}", "}")
        ),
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
        '{"name": "f"}',
        '{"name": "f", "description": "A tool.", "parameters": {}}',
        'Write {"name": "f", "parameters": {}} to call it.',
        "<tool_call>\nnot JSON\n</tool_call>",
        '<tool_call>\n{"name": "f", "argu',
        "{broken} text",
    ],
)
def test_what_is_not_a_call_stays_content(text: str) -> None:
    assert parse(list(text)) == (text, [])


def test_arguments_are_sent_before_the_call_ends() -> None:
    (delta,) = parser_for("hermes").feed('<tool_call>\n{"name": "f", "arguments": {"city": "Pa')
    assert (delta.name, delta.arguments) == ("f", '{"city": "Pa')


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_string_is_sent_before_it_ends_in_every_format(name: str) -> None:
    text = TOOL_FORMATS[name].write([("f", {"city": "Paris"})]).partition("ris")[0]
    (delta,) = parser_for(name, schema={"properties": {"city": {"type": "string"}}}).feed(text)
    assert (delta.name, delta.arguments) == ("f", '{"city": "Pa')


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, ' "a"\n', ' "a"\n'),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, " 3 ", 3),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "integer"}, "many", "many"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"$ref": "#/properties/x"}, "[1]", [1]),
        ({}, "a b", "a b"),
    ],
)
@pytest.mark.parametrize("name", ["qwen3_xml", "glm"])
def test_bare_values_get_their_schemas_types(name: str, schema: dict, written: str, value: object) -> None:
    text = TOOL_FORMATS[name].write([("f", {"x": written})])
    assert parse_as(name, list(text), schema={"properties": {"x": schema}}) == [("f", json.dumps({"x": value}))]


def test_only_the_first_call_counts_when_parallel_calls_are_off() -> None:
    assert parse([hermes("f", {}), "\n", hermes("g", {})], parallel=False) == ("", [("f", "{}")])


@pytest.mark.parametrize(
    ("template", "name"),
    [("<tool_call>", "hermes"), ("ipython", "llama3"), ("ipython <tool_call>", "hermes"), ("no tools", None)],
)
def test_the_template_chooses_the_format(template: str, name: str | None) -> None:
    assert format_of(template, TOOL_FORMATS) == name


seeded = settings(max_examples=300, deadline=None, derandomize=True)


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_damaged_calls_parse_alike_whole_and_in_pieces_and_no_word_is_lost(name: str) -> None:
    choose, form = random.Random(name), TOOL_FORMATS[name]
    for _ in range(150):
        written = form.write([(choose.choice("fgh"), {"k": [1], "s": "x"}) for _ in range(2)])
        pieces = re.findall(r"<[^<>]+>|\w+|.", written * choose.randint(1, 2), re.DOTALL)
        for number in range(choose.randrange(4)):
            place = choose.randrange(len(pieces))
            pieces[place : place + choose.randrange(2)] = choose.choice(
                [[], [f" Word{number} "], [choose.choice(pieces)]]
            )
        text = "".join(pieces)
        answer = parse_as(name, [text])
        assert parse_as(name, list(text)) == answer, text
        assert re.findall(r"Word\d", str(answer)) == re.findall(r"Word\d", text), text
        assert any(isinstance(part, tuple) for part in answer) or answer == [text]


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


@pytest.mark.parametrize("end", ["\n</parameter>\n", "</parameter>\n", "</parameter>"])
def test_a_bare_string_may_hold_its_own_closing_tag(end: str) -> None:
    value, schema = "a <parameter>x</parameter> b", {"properties": {"s": {"type": "string"}}}
    text = f"<tool_call>\n<function=f>\n<parameter=s>\n{value}{end}</function>\n</tool_call>"
    assert parse_as("qwen3_xml", list(text), schema=schema) == [("f", json.dumps({"s": value}))]
