"""Requests as OpenAI's client can write them, and schemas that llguidance cannot follow."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from llmc.runtime.frontend.requests import ChatRequest
from llmc.runtime.frontend.validation import parse_request
from llmc.runtime.grammar.grammar import LlguidanceMatcher, check_grammar, json_rule
from llmc.runtime.grammar.schema_limits import MAX_OPTIONAL
from llmc.runtime.messages.request import RequestError
from tests.runtime.dialects import model_with, template
from tests.runtime.frontend.parsers.round_trip import Model

HELLO = {"role": "user", "content": "Hello"}
NAMES_ONLY = template(before="{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}")
SELF = {"$ref": "#"}


def chat(*messages, **fields):
    return parse_request(ChatRequest, {"messages": [HELLO, *messages], **fields})


def grammar_of(schema):
    return f"start: answer\nanswer: {json_rule(schema)}"


def follow(schema, text):
    """Whether `text` is a whole value of the schema, for llguidance itself."""
    matcher = LlguidanceMatcher(LLMatcher(LLTokenizer("byte"), grammar_of(schema), log_level=0), (), 32)
    return [matcher.mask() and matcher.accept(byte) for byte in text.encode()][-1]


def holding(inner, required=True):
    return {"type": "object", "properties": {"a": inner}, "required": ["a"] * required}


def wide(count, required=False):
    properties = {f"p{number}": {} for number in range(count)}
    return {"type": "object", "properties": properties, "required": list(properties) * required}


def test_a_format_may_leave_its_schema_out():
    request = chat(response_format={"type": "json_schema", "json_schema": {"name": "x"}})
    assert request.response_format.wanted_schema() == {"type": "object"}


def test_a_refusal_is_what_the_assistant_said():
    message = {"role": "assistant", "content": None, "refusal": "No.", "function_call": None, "audio": None}
    assert chat(message, audio=None).messages[1].text == "No."


@pytest.mark.parametrize(
    "fields",
    [
        {"audio": {"voice": "alloy", "format": "wav"}},
        {"web_search_options": {}},
        {"moderation": {"model": "omni-moderation-latest"}},
        {"messages": [{"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}]},
        {"messages": [{"role": "function", "name": "f", "content": "1"}]},
    ],
)
def test_what_cannot_be_honoured_is_not_dropped_in_silence(fields):
    with pytest.raises(RequestError, match=r"Leave the field out|Send calls as tool_calls") as caught:
        chat(**fields)
    assert [caught.value.param] == list(fields)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (SELF, "no value of '#' ever ends"),
        (holding(SELF), "ever ends"),
        ({"type": "array", "items": SELF, "minItems": 1}, "ever ends"),
        ({"anyOf": [holding(SELF), {"allOf": [SELF]}]}, "ever ends"),
        (holding({"$ref": "#/$defs/a~1b"}, False) | {"$defs": {"a/b": holding({"$ref": "#/$defs/a~1b"})}}, "a~1b"),
        (holding(wide(MAX_OPTIONAL + 1)), "451 optional properties, and the limit is 450"),
        (wide(15_000, required=True), "over 5000 properties"),
        ({"properties": [], "required": [[]], "anyOf": 3, "$ref": 4}, "cannot be enforced"),
    ],
    ids=range(8),
)
def test_schemas_are_refused_before_the_answer_begins(schema, words):
    with pytest.raises(RequestError, match=words) as caught:
        check_grammar(grammar_of(schema), "response_format")
    assert (caught.value.status, caught.value.param) == (400, "response_format")


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (holding(SELF, False), {"a": {}}),
        (holding({"anyOf": [SELF, {"type": "null"}]}), {"a": {"a": None}}),
        (holding(SELF) | {"type": ["object", "null"]}, {"a": None}),
        (holding({"type": "array", "items": SELF}), {"a": [{"a": []}]}),
        ({"type": "array", "prefixItems": [{"type": "null"}], "items": SELF, "minItems": 1}, [None, [None]]),
        ({"type": "object", "$defs": {"unused": {"$ref": "#/$defs/unused"}}}, {}),
        (wide(MAX_OPTIONAL), {"p0": 1, "p449": 2}),
    ],
    ids=range(7),
)
def test_schemas_within_the_limits_can_be_followed(schema, value):
    check_grammar(grammar_of(schema), "response_format")
    assert follow(schema, json.dumps(value))


@pytest.mark.parametrize(("schema", "words"), [(wide(1001, True), "5000"), ({"enum": ["a" * 250_000]}, "1 MiB")])
def test_tools_count_together(text_model, tmp_path, schema, words):
    tools = [{"function": {"name": name, "parameters": schema | {"title": name}}} for name in "abcde"]
    with pytest.raises(RequestError, match=words):
        Model(model_with(text_model, tmp_path / "model", NAMES_ONLY)).prepare(tools=tools, tool_choice="required")
