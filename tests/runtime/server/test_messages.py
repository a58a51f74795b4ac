"""/v1/messages, on the scripted engine, through Anthropic's client."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from tests.runtime.server.scripted_server import ScriptedServer

EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
TOOLS = [{"name": "f", "input_schema": SCHEMA}]
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 2}}\n</tool_call>'
THINK = {"thinking": {"type": "adaptive"}}


def say(role, content):
    return {"role": role, "content": content}


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


HI = [say("user", "Hi")]


def connect(server, key="none"):
    transport = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, http_client=transport)


def message(server, *pieces, **body):
    """The message, which must have Anthropic's types and be what the client makes of its stream."""
    body, seed = {"model": "any", "messages": HI, "max_tokens": 200} | body, {"seed": server.reciting(*pieces)}
    whole = Message.model_validate_json(server.request("/v1/messages", body | seed).text, strict=True)
    events = server.request("/v1/messages", body | seed | {"stream": True}).events()
    events = [EVENT.validate_json(json.dumps(event), strict=True) for event in events]
    blocks = [f"content_block_{stage}" for _ in whole.content for stage in ("start", "stop")]
    outline = [event.type for event in events if event.type != "content_block_delta"]
    assert outline == ["message_start", *blocks, "message_delta", "message_stop"]
    with connect(server) as client, client.messages.stream(**body, extra_body=seed) as stream:
        streamed = stream.get_final_message()
    assert summary(streamed) == summary(whole) and streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


def summary(reply):
    keys = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    return [getattr(block, keys[block.type]) for block in reply.content], reply.stop_reason, reply.stop_sequence


def test_thinking_text_and_calls_are_blocks_in_order(thinker):
    reply = message(thinker, f"<think>Hm.</think>Look.\n{CALL}{CALL}", tools=TOOLS, **THINK)
    assert summary(reply) == (["Hm.", "Look.", {"a": 2}, {"a": 2}], "tool_use", None) and reply.content[0].signature
    assert summary(message(thinker, *"abc", max_tokens=2)) == (["ab"], "max_tokens", None)


def test_the_stop_sequence_that_came_is_named(thinker):
    reply = message(thinker, "one two three", stop_sequences=["three", "two"])
    assert summary(reply) == (["one "], "stop_sequence", "two")


def test_there_is_no_thinking_unless_it_is_asked_for_and_it_has_a_budget(thinker):
    assert thinker.prompt_of("/v1/messages", {"messages": HI}).endswith("</think>\n\n")
    assert thinker.prompt_of("/v1/messages", {"messages": HI} | THINK).endswith("assistant\n")
    wanted = {"format": {"type": "json_schema", "schema": SCHEMA}}
    reply = message(thinker, "<think>", *"abcd", thinking={"type": "enabled", "budget_tokens": 2}, output_config=wanted)
    assert summary(reply)[0] == ["ab", '{"a": 1}']


@pytest.mark.parametrize("choice", [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "f"}])
def test_a_forced_call(thinker, choice):
    assert summary(message(thinker, "No.", tools=TOOLS, tool_choice=choice)) == ([{"a": 1}], "tool_use", None)


def test_a_calls_input_is_an_object_whatever_the_model_wrote(thinker):
    for written, ends, want in (('{"a": 1, "b": "cut', False, {"a": 1}), ("{a}}", True, {"INVALID_JSON": "{a}"})):
        tokens = thinker.tokenize('<tool_call>{"name": "f", "arguments": ' + written)
        body = {"messages": HI, "tools": TOOLS, "seed": thinker.reciting(*tokens), "max_tokens": len(tokens) + ends}
        assert thinker.request("/v1/messages", body).json()["content"][0]["input"] == want


def test_a_last_message_from_the_assistant_is_continued(thinker):
    turns = [*HI, say("assistant", "It is")]
    assert thinker.prompt_of("/v1/messages", {"messages": turns}).endswith("assistant\nIt is")
    assert summary(message(thinker, " so.", messages=turns))[0] == [" so."]


def test_requests_in_claude_codes_shape_hit_the_prefix_cache(thinker):
    def body(nonce, *turns):
        system = [text(f"x-anthropic-billing-header: cc_version=2.1; cch={nonce};"), text("RULES")]
        tools = [TOOLS[0] | {"defer_loading": True}, {"type": "web_search_20250305", "name": "web_search"}]
        hints = {"metadata": {"user_id": "u"}, "context_management": {"edits": []}, "output_config": {"effort": "high"}}
        return (
            {"model": "claude", "max_tokens": 32000, "system": system, "tools": tools, "messages": turns}
            | THINK
            | hints
        )

    first = [say("user", [text("ONE"), text("TWO")]), say("system", [text("NOTE")])]
    seed = {"seed": thinker.reciting(f"<think>\nHm.\n</think>\n\n\n{CALL}")}
    reply = thinker.request("/v1/messages?beta=true", body("a", *first) | seed).json()
    found = [text("No."), {"type": "tool_reference", "tool_name": "f"}]
    result = {"type": "tool_result", "tool_use_id": reply["content"][1]["id"], "content": found, "is_error": True}
    second = body("b", *first, say("assistant", reply["content"]), say("user", [result, text("SO")]))
    usage = thinker.request("/v1/messages", second | {"seed": thinker.reciting()}).json()["usage"]
    total = usage["input_tokens"] + usage["cache_read_input_tokens"]
    assert usage["cache_read_input_tokens"] > sum(reply["usage"].values()) - 32
    assert thinker.request("/v1/messages/count_tokens?beta=true", second).json() == {"input_tokens": total}
    tools, *turns = thinker.prompt_of("/v1/messages", second | {"max_tokens": 1}).split("<|im_end|>\n<|im_start|>")
    answer = f"assistant\n<think>\nHm.\n</think>\n\n\n{CALL}"
    assert turns == [
        "system\nRULES",
        "user\nONE\nTWO",
        "system\nNOTE",
        answer,
        "tool\nError:\nNo.\nf",
        "user\nSO",
        "assistant\n",
    ]
    assert "web_search" not in tools


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [say("wizard", "Hi")]}, "messages.0.role"),
        ({"messages": [say("user", [{"type": "text"}])]}, "needs text"),
        ({"messages": [say("user", [{"type": "document", "source": {"type": "base64"}}])]}, "plain text"),
        ({"messages": [say("user", [{"type": "image", "source": {"type": "base64"}}])]}, "takes only text"),
        ({"tools": [{"name": "f"}]}, "input_schema"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"messages": [say("user", "word " * 5000)]}, r"prompt is too long: \d+ tokens > 4095 maximum"),
    ],
    ids=range(8),
)
def test_errors_have_anthropics_form(thinker, body, words):
    with connect(thinker) as client, pytest.raises(anthropic.BadRequestError, match=words) as raised:
        client.messages.create(model="any", max_tokens=1, messages=HI, stream=True, extra_body=body)
    assert ErrorResponse.model_validate(raised.value.body, strict=True).error.type == "invalid_request_error"


def test_the_key_may_come_in_either_header(text_model):
    body = {"model": "any", "messages": HI, "max_tokens": 1}
    with ScriptedServer(text_model, api_key="secret") as server:
        assert connect(server, "secret").messages.create(**body).usage.output_tokens == 1
        assert server.request("/v1/messages", body, authorization="Bearer secret", x_api_key="other").status == 200
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            connect(server, "wrong").messages.create(**body)


def test_a_documents_title_and_context_reach_the_model(thinker):
    document = {"type": "document", "title": "A", "context": "B", "source": {"type": "text", "data": "C"}}
    assert "A\nB\nC" in thinker.prompt_of("/v1/messages", {"messages": [say("user", [document])]})


def test_a_begun_answer_cannot_have_an_output_format(thinker):
    config = {"format": {"type": "json_schema", "schema": {"type": "object"}}}
    body = {"messages": [say("user", "Hi"), say("assistant", '{"a":')], "max_tokens": 9, "output_config": config}
    reply = thinker.request("/v1/messages", body)
    assert reply.status == 400 and "written whole" in reply.text
