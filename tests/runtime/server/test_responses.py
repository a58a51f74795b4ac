"""/v1/responses, on the scripted engine, through the official client and openai-agents."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from llmc.runtime.server.store import ENTRY_BYTES, Store
from tests.runtime.server.frameworks import agents, run_agent

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
FUNCTION = {"type": "function", "name": "f", "parameters": SCHEMA}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'}}
GROUP = {"type": "namespace", "name": "mcp__sky", "description": "The sky.", "tools": [FUNCTION]}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def say(role, content):
    return {"role": role, "content": content}


def respond(server, *pieces, **body):
    """The response, which must have OpenAI's types and be what its stream adds up to."""
    body = {"input": "Hi", "seed": server.reciting(*pieces)} | body
    whole = Response.model_validate_json(server.request("/v1/responses", body).text, strict=True)
    events = server.request("/v1/responses", body | {"stream": True}).events()
    *events, last = (EVENT.validate_json(json.dumps(event), strict=True) for event in events)
    assert [event.sequence_number for event in events] == list(range(last.sequence_number))
    assert (events[0].type, last.type) == ("response.created", f"response.{whole.status}")
    assert [event.item for event in events if event.type == "response.output_item.done"] == last.response.output
    for item, twin in zip(last.response.output, whole.output, strict=True):
        assert item.model_dump(exclude={"id", "call_id"}) == twin.model_dump(exclude={"id", "call_id"})
        assert "".join(one.delta for one in events if one.type.endswith(".delta") and one.item_id == item.id) == words(
            item
        )
    return whole


def words(item):
    return item.content[0].text if hasattr(item, "content") else getattr(item, "arguments", None) or item.input


def test_reasoning_text_and_calls_are_items_in_order(thinker):
    reply = respond(thinker, f"<think>Hm.</think>Look.\n{call('f', a=1)}{call('f')}Done.", tools=[FUNCTION])
    assert [(item.type, words(item)) for item in reply.output] == [
        ("reasoning", "Hm."),
        ("message", "Look."),
        ("function_call", '{"a": 1}'),
        ("function_call", "{}"),
        ("message", "Done."),
    ]
    assert 0 < reply.usage.output_tokens_details.reasoning_tokens < reply.usage.output_tokens
    assert [(item.type, words(item)) for item in respond(thinker).output] == [("message", "")]


def test_a_response_cut_by_max_output_tokens_is_incomplete(thinker):
    reply = respond(thinker, *"abc", max_output_tokens=2)
    assert (reply.status, reply.output[0].status, reply.output_text) == ("incomplete", "incomplete", "ab")
    assert reply.incomplete_details.reason == "max_output_tokens"


def test_a_format_and_a_forced_call_are_enforced(thinker):
    wanted = {"format": {"type": "json_schema", "name": "x", "schema": SCHEMA}}
    assert respond(thinker, "<think>Hm.</think>No.", text=wanted).output_text == '{"a": 1}'
    (item,) = respond(
        thinker, "<tool_call>", tools=[FUNCTION, PATCH], tool_choice={"type": "function", "name": "f"}
    ).output
    assert (item.name, item.arguments) == ("f", '{"a": 1}')


def test_a_request_in_codexs_shape(thinker):
    items = [
        say("developer", [{"type": "input_text", "text": "RULES"}]),
        say("user", "ONE"),
        say("user", "TWO"),
        {"type": "reasoning", "summary": [], "content": None},
        {"type": "web_search_call", "status": "completed", "action": {}},
        {"type": "custom_tool_call", "call_id": "c1", "name": "patch", "input": "x"},
        {"type": "function_call", "call_id": "c2", "namespace": "mcp__sky", "name": "f", "arguments": "{}"},
        {"type": "message", "phase": "commentary"} | say("assistant", [{"type": "output_text", "text": "WAIT"}]),
        {"type": "custom_tool_call_output", "call_id": "c1", "output": "DONE"},
        {"type": "function_call_output", "call_id": "c2", "output": [{"type": "input_text", "text": "BLUE"}]},
        say("developer", "NOTE"),
    ]
    body = {"input": items, "instructions": "BE", "tools": [PATCH, GROUP, {"type": "web_search"}], "store": False}
    body |= {"include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}, "text": {"verbosity": "low"}}
    tools, *turns = thinker.prompt_of("/v1/responses", body).split("<|im_end|>\n<|im_start|>")
    assert 'start: \\"x\\"' in tools and "The sky." in tools and "web_search" not in tools
    calls = f"{call('patch', input='x')}\n{call('mcp__sky__f')}"
    want = (
        f"system BE|system RULES|user ONE|user TWO|assistant WAIT\n{calls}|tool DONE|tool BLUE|system NOTE|assistant "
    )
    assert [turn.replace("\n", " ", 1) for turn in turns] == want.split("|")
    custom, grouped = respond(thinker, call("patch", input="a\nb"), call("mcp__sky__f"), **body).output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "a\nb")
    assert (grouped.namespace, grouped.name) == ("mcp__sky", "f")


def test_stored_responses_and_items_stand_for_their_conversation(thinker):
    first = respond(thinker, "<think>Hm.</think>One.", instructions="NOT KEPT")
    second = respond(thinker, "Two.", input="And?", previous_response_id=first.id)
    turns = [say("user", "Hi"), say("assistant", "One.") | {"reasoning": "Hm."}, say("user", "And?")]
    turns += [say("assistant", "Two."), say("user", "So?")]
    want = thinker.prompt_of("/v1/chat/completions", {"messages": turns})
    assert thinker.prompt_of("/v1/responses", {"input": "So?", "previous_response_id": second.id}) == want
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    assert thinker.prompt_of("/v1/responses", {"input": [turns[0], *references, *turns[2:]]}) == want
    assert thinker.client.responses.retrieve(first.id).output == first.output
    thinker.client.responses.delete(first.id)
    for gone in ({"previous_response_id": respond(thinker, store=False).id}, {"previous_response_id": second.id}):
        with pytest.raises(openai.NotFoundError, match="not stored"):
            thinker.client.responses.create(input="So?", **gone)
    assert thinker.request("/v1/responses", {"input": references}).status == 404


def test_references_cannot_multiply_an_item_without_limit(thinker, monkeypatch):
    monkeypatch.setattr("llmc.runtime.server.protocols.responses.items.MAX_BODY_BYTES", 1000)
    reply = thinker.request("/v1/responses", {"input": [{"id": respond(thinker, "One.").output[0].id}] * 20})
    assert reply.status == 400 and "over the limit" in reply.text


def test_the_store_forgets_the_least_recently_used():
    store = Store(3 * (ENTRY_BYTES + 10))
    for name in "abcd":
        store.put(("item", name), bytes(10))
        store.get(("item", "a"))
    store.put(("item", "e"), bytes(store.capacity))
    assert [name for name in "abcde" if store.get(("item", name))] == ["a", "c", "d"] and store.size == store.capacity


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"input": None}, "input: give a string"),
        ({"input": [{"role": "user"}]}, "needs content"),
        ({"input": [say("user", [{"type": "input_file", "file_id": "1"}])]}, "input_file"),
        ({"input": [{"type": "function_call_output", "output": "1"}]}, "needs call_id"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "needs a name"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "no tools"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
        ({"input": [{"type": "input_text", "text": "Hi"}]}, "input_text is no type of item"),
        ({"input": [{"type": "mesage", "role": "user", "content": "Hi"}]}, "mesage is no type of item"),
        ({"logprobs": True}, "logprobs"),
        ({"background": True}, "background"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"input": "word " * 5000}, "This model's maximum context length is 4096 tokens"),
    ],
    ids=range(13),
)
def test_bad_requests_get_a_400_that_names_the_cause(thinker, body, words):
    reply = thinker.request("/v1/responses", {"input": "Hi", "stream": True} | body)
    assert reply.status == 400 and words in reply.json()["error"]["message"]


def test_a_failure_in_a_stream_is_an_event(thinker):
    body = {"input": "Hi", "stream": True, "guided_choice": ["Z"], "bad_words": ["Z"], "reasoning": {"effort": "none"}}
    events = [EVENT.validate_python(event) for event in thinker.request("/v1/responses", body).events()]
    assert (events[0].type, events[-1].type) == ("response.created", "response.failed")
    assert "bad_words" in events[-1].response.error.message


@pytest.mark.parametrize("stream", [False, True])
def test_openai_agents_runs_the_calls_that_are_made_and_not_those_drafted(thinker, stream):
    asked, settings = [], agents.ModelSettings(extra_body={})
    settings.extra_body["seed"] = thinker.reciting(
        f"<think>{call('look', city='Oslo')}</think>{call('look', city='Rome')}"
    )

    @agents.function_tool
    def look(city: str) -> str:
        asked.append(city)
        settings.extra_body["seed"] = thinker.reciting("<think>So.</think>Sunny.")
        return "sun"

    agent = agents.Agent(name="a", tools=[look], model_settings=settings)
    result = run_agent(thinker, agent, f"The weather, {stream}?", stream=stream)
    assert (asked, result.final_output) == (["Rome"], "Sunny.")
    first, second = (response.usage for response in result.raw_responses)
    assert second.input_tokens_details.cached_tokens > first.input_tokens - 16
