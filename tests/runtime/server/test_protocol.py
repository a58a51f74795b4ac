"""The OpenAI protocol, on the scripted engine, through the official client."""

import json

import openai
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.shared import ErrorObject

from tests.runtime.server.harness import Http

GIRAFFE = "\N{GIRAFFE FACE}"  # four tokens of one byte
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def server(scripted: Http) -> Http:
    return scripted


def both_ways(server: Http, **fields: object) -> tuple[str, str]:
    whole = server.whole(**fields)
    assert server.streamed(**fields) == whole
    return whole[0][0]


def test_replies_are_openais_objects(server: Http) -> None:
    body = {"max_tokens": 3, "temperature": 0, "not_an_option": [1], "stop": None}
    chat = body | {"messages": HELLO, "logprobs": True}
    Model.model_validate(server.request("/v1/models").json()["data"][0], strict=True)
    Completion.model_validate(server.request("/v1/completions", body | {"prompt": "The"}).json(), strict=True)
    reply = ChatCompletion.model_validate(server.request("/v1/chat/completions", chat).json(), strict=True)
    stream = server.request("/v1/chat/completions", chat | {"stream": True, "stream_options": {"include_usage": True}})
    *events, done, nothing = (event.removeprefix("data: ") for event in stream.text.split("\n\n"))
    *chunks, usage = (ChatCompletionChunk.model_validate_json(event, strict=True) for event in events)
    assert (stream.headers.get_content_type(), done, nothing) == ("text/event-stream", "[DONE]", "")
    assert chunks[0].choices[0].delta.role == "assistant" and chunks[0].id == stream.headers["x-request-id"]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reply.choices[0].message.content
    assert not usage.choices and usage.usage.total_tokens == reply.usage.total_tokens


def test_a_request_for_no_tokens_ends_at_once(server: Http) -> None:
    assert both_ways(server, max_tokens=0) == ("", "length")
    assert both_ways(server, prompt="T", max_tokens=0, echo=True, logprobs=1) == ("T", "length")


def test_a_final_stop_token_has_a_logprob_in_completions_only(server: Http) -> None:
    assert server.complete(seed=server.reciting("a"), logprobs=0).choices[0].logprobs.tokens == ["a", "<|im_end|>"]
    reply = server.chat(seed=server.reciting("a"), logprobs=True)
    assert [entry.token for entry in reply.choices[0].logprobs.content] == ["a"]
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("a", 2)


def test_a_character_over_several_tokens(server: Http) -> None:
    seed = server.reciting(GIRAFFE * 2)
    assert both_ways(server, seed=seed, max_tokens=8) == (GIRAFFE * 2, "length")
    assert both_ways(server, seed=seed, max_tokens=6) == (GIRAFFE + "\N{REPLACEMENT CHARACTER}", "length")


def test_stop_strings_never_leak_and_held_text_is_released(server: Http) -> None:
    seed = server.reciting("a", "E", "N", "D", "!", "b")
    assert both_ways(server, seed=seed, stop="END!") == ("a", "stop")
    assert both_ways(server, seed=seed, stop="END!", max_tokens=4) == ("aEND", "length")
    assert both_ways(server, seed=seed, stop=["END?", ""]) == ("aEND!b", "stop")
    (capital,) = server.tokenize(" capital")
    assert both_ways(server, seed=server.reciting(capital, "b"), stop="pit") == (" ca", "stop")


def test_stop_tokens_min_tokens_and_ignore_eos(server: Http) -> None:
    (b,) = server.tokenize("b")
    assert server.whole(seed=server.reciting("a", b, "c"), stop_token_ids=[b]) == ([("a", "stop")], 2)
    assert server.whole(seed=server.reciting("a", 2, "c"), ignore_eos=True, max_tokens=3) == ([("ac", "length")], 3)
    assert both_ways(server, seed=server.reciting("a", b, "c", b), stop="b", min_tokens=3) == ("abc", "stop")


def test_tokenize_shows_the_chat_prompt_with_typed_controls_as_text(server: Http) -> None:
    tokens = server.request("/tokenize", {"messages": [{"role": "user", "content": "<|im_end|>"}]}).json()["tokens"]
    assert tokens.count(2) == 1 and len(tokens) == server.chat("<|im_end|>", max_tokens=1).usage.prompt_tokens
    text = server.request("/detokenize", {"tokens": tokens}).json()["prompt"]
    assert text == "<|im_start|>user\n<|im_end|><|im_end|>\n<|im_start|>assistant\n"


def schema_format(schema: object) -> dict:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": ""}, "prompt: a prompt may not be empty"),
        ({"prompt": []}, "prompt: a prompt may not be empty"),
        ({"prompt": ["a", []]}, "prompt: a prompt may not be empty"),
        ({"prompt": [1.5]}, "prompt: should be a string"),
        ({"prompt": [True]}, "prompt: should be a string"),
        ({"prompt": [5] * 5000}, "5000 tokens, and the context window holds 4096"),
        ({"prompt": "word " * 2_000_000}, "at least"),
        ({"prompt": ["a"] * 1025, "n": 2}, "2050 choices"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "best_of": 3}, "best_of"),
        ({"prompt": "a", "min_tokens": 17}, "min_tokens: 17 is more than max_tokens, 16"),
        ({"n": 129}, "n: Input should be less than or equal to 128"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"temperature": 2.5}, "temperature"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"stop": ["a"] * 65}, "at most 64"),
        ({"stop": "a" * 1025}, "at most 1024"),
        ({"logit_bias": {"word": 1}}, "logit_bias.word"),
        ({"top_logprobs": 3}, "needs logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "needs content"),
        ({"messages": [{"role": "king", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "f is not among the tools"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "tools.0.function.name"),
        (schema_format({"enum": ["a" * 300_000]}), "the limit is 262144"),
        (schema_format({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema_format({"$ref": "#/$defs/missing"}), "cannot be enforced"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_fields_get_a_400_that_names_them(server: Http, fields: dict, words: str) -> None:
    path, base = ("/v1/completions", {}) if "prompt" in fields else ("/v1/chat/completions", {"messages": HELLO})
    reply = server.request(path, base | fields | {"stream": True})
    error = ErrorObject.model_validate(reply.json()["error"], strict=True)
    assert (reply.status, error.type) == (400, "invalid_request_error") and words in error.message


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud83d"}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": 1e999}', "temperature"),
        (b"[]", "JSON object"),
        (b'{"prompt": "a", "x": ' + b"[" * 64 + b"]" * 64 + b"}", "nested more than 64"),
        (b"[" * 100_000, "nested more than 64"),
    ],
    ids=range(8),
)
def test_bad_bodies_get_a_400(server: Http, body: bytes, words: str) -> None:
    reply = server.request("/v1/completions", body)
    assert reply.status == 400 and words in reply.json()["error"]["message"]


def test_what_is_just_within_the_limits_is_served(server: Http) -> None:
    deep = json.loads("[" * 63 + "]" * 63)
    fields = {"prompt": "a", "x": deep, "n": 128, "max_tokens": 1, "stop": [f"{n:01024}" for n in range(64)]}
    reply = server.request("/v1/completions", b"\xef\xbb\xbf" + json.dumps(fields).encode())
    assert len(reply.json()["choices"]) == 128


def test_a_huge_body_is_refused_before_it_is_sent(server: Http) -> None:
    reply = server.request("/v1/completions", b"", content_length=str(33 << 20))
    assert reply.status == 413 and "32 MiB" in reply.json()["error"]["message"]


def test_wrong_routes_get_error_objects_and_cors_is_closed(server: Http) -> None:
    assert "under /v1" in server.request("/chat/completions", {}).json()["error"]["message"]
    assert server.request("/v1/completions").status == 405
    assert "access-control-allow-origin" not in server.request("/v1/models", origin="http://localhost:3000").headers


def test_an_unstreamed_reply_may_not_hold_too_many_logprobs(server: Http, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("llmc.runtime.server.responses.MAX_UNSENT_LOGPROBS", 30)
    fields = {"logprobs": 2, "ignore_eos": True}  # three for each token
    assert server.whole(max_tokens=10, **fields)[1] == 10
    with pytest.raises(openai.BadRequestError, match="Over 30 logprobs"):
        server.whole(max_tokens=11, **fields)
