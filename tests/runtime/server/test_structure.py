"""Grammars and tool calls. The model is random, so any structure in its answers is the grammar's work."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests import tiny
from tests.runtime.server.harness import Http, Server
from tests.runtime.server.scripted_server import ScriptedServer

TRIP = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Paris", "Zürich"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "book", "parameters": TRIP}},
    {"type": "function", "function": {"name": "rest"}},
]
FORMAT = {"type": "json_schema", "json_schema": {"name": "trip", "schema": TRIP}}
# As in Llama 3's own template, tools are listed in a turn and their results have the role ipython.
LLAMA_TEMPLATE = "{{ tools | tojson }}" + tiny.CHAT_TEMPLATE.replace(
    "message['role']", "('ipython' if message.role == 'tool' else message.role)"
)


def check_trip(text: str) -> None:
    trip = json.loads(text)
    assert list(trip) == ["city", "days"] and trip["city"] in ("Paris", "Zürich") and trip["days"] in range(1, 10)


def answer(server: Http, **fields: object) -> tuple[str, list[tuple[str, str]], str]:
    """Content, calls and finish reason, which the client must reassemble from a stream just as they come whole."""
    state = ChatCompletionStreamState()
    for chunk in server.chat(stream=True, **fields):
        state.handle_chunk(chunk)
    answers = []
    for choice in (state.current_completion_snapshot.choices[0], server.chat(**fields).choices[0]):
        calls = choice.message.tool_calls or []
        assert len({call.id for call in calls}) == len(calls) and all(call.type == "function" for call in calls)
        named = [(call.function.name, call.function.arguments) for call in calls]
        answers.append((choice.message.content or "", named, choice.finish_reason))
    assert answers[0] == answers[1]
    return answers[0]


TOOL_FORMATS = ["hermes", "hermes with tokens", "llama3"]


@pytest.fixture(
    scope="module",
    params=[
        *((name, "scripted") for name in TOOL_FORMATS),
        *(pytest.param((name, "compiled"), marks=pytest.mark.soak) for name in TOOL_FORMATS),
    ],
    ids=", ".join,
)
def caller(request: pytest.FixtureRequest, text_model, tmp_path_factory) -> Iterator[tuple[Http, str]]:
    """A server whose model writes calls in a format, and the format's name."""
    name, engine = request.param
    source, *library = request.getfixturevalue("tiny_model")() if engine == "compiled" else [text_model]
    folder = Path(shutil.copytree(source, tmp_path_factory.mktemp("caller") / "model"))
    if name == "llama3":
        (folder / "chat_template.jinja").write_text(LLAMA_TEMPLATE)
    if name == "hermes with tokens":  # the last two merges give up their ids to the tags
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        model = tokenizer["model"]
        model["vocab"] = {piece: token for piece, token in model["vocab"].items() if token < 510}
        model["merges"] = model["merges"][:-2]
        for token, tag, special in ((510, "<tool_call>", True), (511, "</tool_call>", False)):
            tokenizer["added_tokens"].append(
                tokenizer["added_tokens"][0] | {"id": token, "content": tag, "special": special}
            )
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    server = Server([folder, *library], overlap_scheduling=name == "llama3") if library else ScriptedServer(folder)
    with server:
        yield server, name


def test_every_choice_follows_the_schema(server: Server) -> None:
    choices = server.chat(response_format=FORMAT, n=8, temperature=1, seed=1).choices
    for choice in choices:
        assert choice.finish_reason == "stop"
        check_trip(choice.message.content)
    assert len({choice.message.content for choice in choices}) > 2
    check_trip(server.complete(response_format=FORMAT, max_tokens=99, min_tokens=90).choices[0].text)


def test_json_object_allows_any_object_and_nothing_else(server: Server) -> None:
    wanted, text = {"type": "json_object"}, '{"a": [1, null, "é"]}'
    assert answer(server, response_format=wanted, seed=server.reciting(text)) == (text, [], "stop")
    assert answer(server, response_format=wanted, seed=server.reciting("[1]"), max_tokens=1)[0].startswith("{")


def test_a_forced_call(caller: tuple[Http, str]) -> None:
    forced = {"type": "function", "function": {"name": "book"}}
    content, [(name, arguments)], reason = answer(caller[0], tools=TOOLS, tool_choice=forced)
    assert (content, name, reason) == ("", "book", "tool_calls")
    check_trip(arguments)


def test_a_required_call_may_be_any_tool(caller: tuple[Http, str]) -> None:
    options = {"tools": TOOLS, "tool_choice": "required", "temperature": 2, "seed": 1, "max_tokens": 1000}
    choices = caller[0].chat(n=16, **options).choices
    calls = [call.function for choice in choices for call in choice.message.tool_calls]
    assert {(choice.message.content, choice.finish_reason) for choice in choices} == {(None, "tool_calls")}
    assert {call.name for call in calls} == {"book", "rest"} and len(calls) > 16
    for call in calls:
        if call.name == "book":
            check_trip(call.arguments)
        else:
            assert call.arguments == "{}"
    singles = caller[0].chat(n=8, parallel_tool_calls=False, **options).choices
    assert {len(choice.message.tool_calls) for choice in singles} == {1}


def test_auto_calls_reassemble_from_every_token_border(caller: tuple[Http, str]) -> None:
    server, tool_format = caller
    calls = [("book", '{"city": "Zürich \N{GIRAFFE FACE} \\"}", "days": 3}'), ("rest", "{}")]
    if tool_format == "llama3":
        content, text = "", "; ".join(f'{{"name": "{name}", "parameters": {given}}}' for name, given in calls)
    else:
        content = "The capital, then."
        tagged = [f'<tool_call>\n{{"name": "{name}", "arguments": {given}}}\n</tool_call>' for name, given in calls]
        text = "\n".join([content, *tagged])
    for pieces in ([text], list(text)):  # the tokenizer's own cuts, and a cut at every byte
        seed = server.reciting(*pieces)
        assert answer(server, tools=TOOLS, seed=seed, max_tokens=400) == (content, calls, "tool_calls")
    assert answer(server, tools=TOOLS, tool_choice="none", seed=server.reciting(*text), max_tokens=400)[:2] == (
        text,
        [],
    )
    assert answer(server, tools=TOOLS, seed=server.reciting("No need.")) == ("No need.", [], "stop")


def test_with_a_format_the_answer_is_a_call_or_follows_it(caller: tuple[Http, str]) -> None:
    server, tool_format = caller
    options = {"tools": TOOLS, "response_format": FORMAT, "parallel_tool_calls": False}
    content, calls, _ = answer(server, seed=server.reciting('{"city'), **options)
    check_trip(content)
    assert not calls
    opening = '{"name": "book' if tool_format == "llama3" else '<tool_call>\n{"name": "book'
    content, [(_, arguments)], _ = answer(server, seed=server.reciting(opening), **options)
    check_trip(arguments)
    assert not content


def format_of(schema: dict) -> dict:
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


def test_a_long_chain_of_references_overflows_no_stack(server: Server) -> None:
    links = {str(at): {"type": "array", "items": {"$ref": f"#/$defs/{at + 1}"}} for at in range(4000)}
    schema = {"$ref": "#/$defs/0", "$defs": links | {"4000": {"type": "null"}}}
    restarts = server.metrics()["restarts_total"]
    reply = server.chat(response_format=format_of(schema), seed=server.reciting("[[], [[]]]"))
    assert json.loads(reply.choices[0].message.content) == [[], [[]]]
    assert server.metrics()["restarts_total"] == restarts


def test_a_control_token_in_a_schema_is_written_as_text(server: Server) -> None:
    content, _, reason = answer(server, response_format=format_of({"const": "a<|im_end|>b"}))
    assert (json.loads(content), reason) == ("a<|im_end|>b", "stop")


def test_the_older_functions_field_is_refused_and_not_ignored(scripted: Http) -> None:
    with pytest.raises(openai.BadRequestError, match="Send them as tools"):
        scripted.chat(functions=[TOOLS[0]["function"]])
