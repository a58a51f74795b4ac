"""The request fields beyond OpenAI's: each is honoured, or refused by name."""

import json
import re

import pytest

from llmc.runtime.frontend.unsupported import EVERYWHERE, IN_CONVERSATIONS
from tests import tiny
from tests.runtime.dialects import model_with
from tests.runtime.server.scripted_server import ScriptedServer

HELLO = [{"role": "user", "content": "Hello"}]
ROUTES = {
    "/v1/completions": {"prompt": "Hello"},
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO},
}
SCHEMA = {"enum": [[1], [2]]}


@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("json", SCHEMA, r"\[[12]\]"),
        ("json", json.dumps(SCHEMA), r"\[[12]\]"),
        ("regex", r"\d{2}/[ab]", r"[0-9]{2}/[ab]"),
        ("choice", ['a "b"', "né", "né e"], r'a "b"|né|né e'),
        ("grammar", 'start: "(" start ")" | WORD\nWORD: "x"', r"\(*x\)*"),
        ("grammar", 'root ::= "n=" digit\ndigit ::= [0-9]', r"n=\d"),
    ],
)
def test_structured_outputs_and_the_older_guided_fields(scripted, kind, value, pattern):
    for fields in ({"structured_outputs": {kind: value}}, {f"guided_{kind}": value}):
        choices = scripted.chat(n=6, temperature=1, seed=1, **fields).choices
        texts = {choice.message.content for choice in choices} | {
            scripted.complete(max_tokens=99, **fields).choices[0].text
        }
        assert len(texts) > 1 and all(re.fullmatch(pattern, text) for text in texts)


def test_mlcs_json_object_takes_a_schema(scripted):
    reply = scripted.chat(response_format={"type": "json_object", "schema": json.dumps(SCHEMA)})
    assert json.loads(reply.choices[0].message.content) in SCHEMA["enum"]


def test_a_value_keeps_its_code_points_under_a_tokenizer_that_normalizes(text_model, tmp_path):
    folder, value = (
        model_with(text_model, tmp_path / "model", tiny.CHAT_TEMPLATE),
        "cafe\N{COMBINING ACUTE ACCENT} au lait",
    )
    tiny.edit_json(folder / "tokenizer.json", normalizer={"type": "NFC"})
    with ScriptedServer(folder) as server:
        assert json.loads(server.chat(guided_json={"enum": [value]}).choices[0].message.content) == value


def test_bad_words_never_come_whole(scripted):
    def text(words, **fields):
        return (
            scripted.complete(seed=scripted.reciting("The", " capital", *"Zq!"), bad_words=words, **fields)
            .choices[0]
            .text
        )

    assert text(["Zqx", "q?"]) == "The capitalZq!"
    assert text(["capital"]).startswith("The") and " capital" not in text(["capital"])
    assert text(["Zq"]).startswith("The capitalZ") and "Zq" not in text(["Zq"])
    reply = scripted.request("/v1/completions", {"prompt": "a", "guided_choice": ["Z"], "bad_words": ["Z"]})
    assert reply.status == 400 and "bad_words" in reply.text


def test_special_tokens_and_stop_strings_can_be_kept(scripted):
    def text(**fields):
        whole = scripted.whole(seed=(seed := scripted.reciting("a", 1, *"bEND!")), max_tokens=20, **fields)
        assert scripted.streamed(seed=seed, max_tokens=20, **fields) == whole
        return whole[0][0][0]

    assert (text(), text(skip_special_tokens=False)) == ("abEND!", "a<|im_start|>bEND!")
    assert text(stop="END", include_stop_str_in_output=True) == "abEND"
    assert text(skip_special_tokens=False, include_stop_str_in_output=True).endswith("!<|im_end|>")
    assert (text(stop="<|im_start|>"), text(stop="a<|im_start|>b")) == ("a", "")


def test_chat_logprobs_match_the_content_when_a_stop_has_several_tokens(scripted):
    fields = {"seed": scripted.reciting(*"aEbEND!"), "stop": "END", "logprobs": True}
    streamed = [chunk.choices[0].logprobs for chunk in scripted.chat(stream=True, **fields)]
    for parts in (filter(None, streamed), [scripted.chat(**fields).choices[0].logprobs]):
        assert [entry.token for part in parts for entry in part.content] == ["a", "E", "b"]
    assert len(scripted.chat(**fields, max_tokens=5).choices[0].logprobs.content) == 5


@pytest.mark.parametrize("path", ROUTES)
def test_what_is_not_implemented_is_refused_by_name_unless_it_asks_for_nothing(scripted, path):
    fields, body = EVERYWHERE if "prompt" in ROUTES[path] else IN_CONVERSATIONS, ROUTES[path] | {"max_tokens": 1}
    for name in fields:
        reply = scripted.request(path, body | {name: [7]})
        assert reply.status == 400 and reply.json()["error"]["message"].startswith(f"{name}: ")
    harmless = {name: field.harmless[0] if field.harmless else None for name, field in fields.items()}
    assert scripted.request(path, body | harmless).status == 200


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"structured_outputs": {}}, "exactly one of"),
        ({"structured_outputs": {"regex": "a", "whitespace_pattern": " "}}, "whitespace_pattern"),
        ({"guided_regex": "a", "guided_choice": ["b"]}, "not both"),
        ({"guided_regex": "(?=a)b"}, "look-around"),
        ({"response_format": {"type": "json_schema", "json_schema": {"properties": {}}}}, "one level down"),
        ({"guided_regex": "(a"}, "guided_regex: the grammar cannot be enforced"),
        ({"guided_grammar": "root ::= ("}, "guided_grammar"),
        ({"guided_grammar": "start: %json {]"}, "guided_grammar"),
        ({"guided_json": "{"}, "guided_json: should be a JSON schema"),
        ({"bad_words": [" "]}, "bad_words"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
    ],
)
def test_bad_values_get_a_400_that_names_them(scripted, fields, words):
    reply = scripted.request("/v1/chat/completions", {"messages": HELLO} | fields)
    assert reply.status == 400 and words in reply.json()["error"]["message"]


@pytest.mark.parametrize("path", ROUTES)
def test_a_waiting_stream_is_kept_alive_in_its_clients_way(scripted, monkeypatch, path):
    monkeypatch.setattr("llmc.runtime.server.responses.KEEP_ALIVE_SECONDS", 0.01)
    sign = {"/v1/responses": b"event: response.in_progress", "/v1/messages": b"event: ping"}.get(path, b": keep-alive")
    seed, received = scripted.rig(hold=True), b""
    with scripted.send(path, ROUTES[path] | {"stream": True, "seed": seed, "max_tokens": 2}) as connection:
        while received.count(sign) < 3:
            received += connection.recv(1 << 16)
        scripted.unrig(seed)
        received += b"".join(iter(lambda: connection.recv(1 << 16), b""))
    assert len(re.findall(rb"\[DONE\]|event: response.incomplete|event: message_stop", received)) == 1
    assert len(re.findall(rb"event: (?:response.created|message_start)", received)) == (b"event" in sign)
