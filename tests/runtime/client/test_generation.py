"""The engine client on the scripted engine: a request's events, and what it holds in memory."""

import asyncio
import contextlib
import gc
import weakref

import pytest

from llmc.runtime.client.client import EngineClient, EngineSettings
from llmc.runtime.frontend.conversation import Message, Tool
from llmc.runtime.frontend.events import Finished, TextDelta, ToolCallDelta
from llmc.runtime.frontend.prompt import Conversation, Prompt, Sampling, ToolUse
from llmc.runtime.messages.request import RequestError
from llmc.runtime.messages.step import SampledToken
from tests.runtime import scripted

SAMPLED = SampledToken(7, -1.0, ((7, -1.0), (8, -2.0)))  # three logprobs
HELLO = Conversation([Message(role="user", content="Hello")])
SEED = 1


@pytest.fixture
def run(text_model):
    """run(test, **instructions) awaits test(client), with an engine that follows the instructions under SEED."""

    async def with_client(test, instructions):
        engine = scripted.ScriptedEngine()
        engine.rigs[SEED] = instructions
        client = EngineClient([engine], scripted.deployment(text_model), EngineSettings())
        await client.open()
        try:
            return await test(client, instructions)
        finally:
            await client.close()

    return lambda test, **instructions: asyncio.run(with_client(test, instructions))


def submit(client, content=([5],), **fields):
    return client.submit(client.prepare(Prompt(content, Sampling(seed=SEED), **fields)), "test")


def test_events_come_in_the_order_generated(run):
    async def test(client, instructions):
        call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
        instructions["script"] = [*client.tokenize(Prompt([f"A{call}B{call}C"])), 2]
        generation, events = submit(client, HELLO, tools=ToolUse([Tool(function={"name": "f"})])), []
        while updates := await generation.read():
            events += [event for update in updates for event in update.events]
        return events

    events = [event.number if isinstance(event, ToolCallDelta) else event for event in run(test)]
    assert list(dict.fromkeys(events)) == [TextDelta("A"), 0, TextDelta("B"), 1, TextDelta("C"), Finished("tool_calls")]


def test_stats_and_health_follow_a_request(run):
    async def test(client, instructions):
        before, generation = client.stats(), submit(client)
        assert (client.health(), client.stats().requests, client.stats().waiting) == ("ok", 1, 1)
        await generation.outputs()
        return before, client.stats()

    before, after = run(test, script=[7, 7, 2])
    assert (before.totals.generated_tokens, after.totals.generated_tokens, after.totals.prompt_tokens) == (0, 3, 1)
    assert (after.requests, after.running, after.waiting, after.pages_held) == (0, 0, 0, 0)


def test_logprobs_that_wait_to_be_read_are_bounded(run):
    async def test(client, instructions):
        generation = submit(client, top_logprobs=2)
        generation.max_logprobs = 30
        for _ in range(3):  # what has been read does not count
            for _ in range(10):
                generation.choices[0].on_token(7, SAMPLED)
            assert len(await generation.read()) == 10 and client.stats().waiting == 1
        for _ in range(11):
            generation.choices[0].on_token(7, SAMPLED)
        assert client.stats().waiting == 0  # the engine has been told to drop it
        with pytest.raises(RequestError, match="Over 30 logprobs") as raised:
            await generation.outputs()
        assert (raised.value.status, raised.value.param) == (400, "logprobs")

    run(test, hold=True)


@pytest.mark.parametrize("cancel", [False, True])
def test_an_ended_generation_is_freed_without_the_garbage_collector(run, cancel):
    async def test(client, instructions):
        generation = submit(client)
        generation.choices[0].on_token(7, SAMPLED)
        if cancel:
            generation.cancel()
        with contextlib.suppress(RequestError):
            await generation.outputs()
        reference = weakref.ref(generation)
        del generation
        return reference()

    gc.disable()
    try:
        assert run(test, script=[7, 2]) is None
    finally:
        gc.enable()


def test_a_schema_that_fails_in_the_engine_is_still_the_clients_fault(run):
    def wide(count):
        return {"type": "object", "properties": {f"p{number}": {} for number in range(count)}}

    async def test(client, instructions):
        unsampled = submit(client)
        unsampled.choices[0].on_failure(RequestError("No token could be sampled.", status=500))
        generations = [submit(client, output_format={"anyOf": [wide(400), wide(401)]}), unsampled]
        return await asyncio.gather(*(one.outputs() for one in generations), return_exceptions=True)

    assert [(error.status, error.param) for error in run(test)] == [(400, "response_format"), (500, None)]
