"""`make soak`: 100,000 requests of every kind on two shards, while ranks are killed and clients misbehave."""

import asyncio
import collections
import contextlib
import json
import os
import random
import signal
import time

import aiohttp
import pytest

from tests import hybrids, tiny
from tests.compiler.nn.test_experts import QWEN3
from tests.runtime.server.harness import Server
from tests.runtime.server.test_connections import post
from tests.runtime.server.test_soak import resident_kib

MODELS = {
    "dense": {},
    "experts": {"model_type": "qwen3_moe", **QWEN3},
    "hybrid": {"model_type": "qwen3_5_text", **hybrids.QWEN3_5},
}
REQUESTS = 33_334  # to each model, after the warm-up
WARM_UP, DISTINCT, CLIENTS, KILLS = 3000, 300, 96, 6
SIZES = "max_num_sequence=64;prefill_chunk_size=256;max_total_seq_length=4096"  # so that pages are evicted
HUNG_SECONDS = 600
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
# Where the protocols put what the model said. Ids, times and counts of cached tokens differ from run to run.
SAID = {"text", "content", "delta", "arguments", "partial_json", "finish_reason", "stop_reason", "status"}
SAID |= {"tokens", "token_logprobs", "logprob", "completion_tokens", "output_tokens"}


def some_request(draw):
    """Short ones, mostly, and many with a prefix in common."""
    start = draw.choice([0, 0, 0, draw.randrange(400)])
    text = tiny.TEXT[start : start + draw.choice([5, 10, 20, 40, 40, 300])] + str(draw.randrange(100))
    messages = [{"role": "user", "content": text}]
    options = [
        {"stop": ["e", " th"]},
        {"logit_bias": {str(draw.randrange(512)): 5 for _ in range(20)}},
        {"repetition_penalty": 1.3, "top_p": 0.9},
        {"guided_json": SCHEMA},
        {"bad_words": ["the"], "min_tokens": 1},
        *[{}] * 5,
    ]
    shared = {"seed": draw.randrange(1000), "temperature": draw.choice([0, 1]), "max_tokens": draw.randint(1, 5)}
    shared |= {"stream": draw.random() < 0.5} | draw.choice(options)
    forced = {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}, "guided_json": None}
    kinds = [
        (8, "/v1/completions", {"prompt": text}),
        (2, "/v1/completions", {"prompt": [text, text[:3]], "n": 2}),
        (2, "/v1/completions", {"prompt": text, "echo": True, "logprobs": 2}),
        (8, "/v1/chat/completions", {"messages": messages, "logprobs": draw.random() < 0.3}),
        (6, "/v1/responses", {"input": text, "store": False}),
        (6, "/v1/messages", {"messages": messages}),
        (0.3, "/v1/messages", {"messages": messages} | forced),
        (1, "/tokenize", {"messages": messages}),
    ]
    ((_, path, body),) = draw.choices(kinds, [weight for weight, *_ in kinds])
    return path, shared | body


def said(text):
    """A reply's values, by choice and place. Those of a stream are joined, as its chunks may be cut anywhere."""
    found = collections.defaultdict(str)

    def visit(value, place):
        if isinstance(value, dict):
            assert not value.get("error"), text
            for key, item in value.items():
                visit(item, (*place, value.get("index"), value.get("type"), key))
        elif isinstance(value, list):
            for item in value:
                visit(item, place)
        elif place[-1] in SAID and value not in (None, "", "in_progress"):  # a keep-alive repeats the last
            found[place] += str(value)

    for event in [text] if text[0] == "{" else [line[6:] for line in text.split("\n") if line.startswith("data: {")]:
        visit(json.loads(event), ())
    assert found, text
    return found


class Crowd:
    def __init__(self, server, session):
        self.server, self.session, self.draw = server, session, random.Random(0)
        self.requests = [some_request(self.draw) for _ in range(DISTINCT)]
        self.counts = collections.Counter()

    async def learn_answers(self):
        self.answers = [await self.ask(*request) for request in self.requests]

    async def run(self, requests, kills):
        """The kills are spread over the first three quarters, so that the last engine has time to show a leak."""
        numbers, share = iter(range(requests)), requests * 3 // 4 // kills
        kill_at = {share * kill + self.draw.randrange(share // 2, share) for kill in range(kills)}

        async def client():
            for number in numbers:
                if number in kill_at:
                    os.kill(self.draw.choice(self.server.ranks), signal.SIGKILL)
                async with asyncio.timeout(HUNG_SECONDS):
                    kind = await self.one_request()
                self.counts[kind] += 1

        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        await asyncio.to_thread(self.server.wait_until_idle)

    async def one_request(self):
        chance, number = self.draw.random(), self.draw.randrange(DISTINCT)
        path, body = self.requests[number]
        if chance < 0.03:
            await self.leave(path, body)
            return "left"
        if chance < 0.04:
            await self.send_too_much(path)
            return "oversized"
        assert await self.ask(path, body) == self.answers[number], body
        return "answered"

    async def ask(self, path, body):
        async with self.session.post(path, json=body) as reply:
            text = await reply.text()
        assert reply.status == 200, text
        return said(text)

    async def leave(self, path, body):
        """In the middle of the body, after it, or at the first token."""
        data, when = post(path, body | {"stream": True, "max_tokens": 200, "ignore_eos": True}), self.draw.randrange(3)
        async with self.connection() as (reader, writer):
            writer.write(data if when else data[:-10])
            if when == 2 and path != "/tokenize":
                await reader.readuntil(b"data: ")

    async def send_too_much(self, path):
        """Too many bytes, of which only the start is sent, or now and then too many values."""
        if self.draw.random() < 0.9:
            data, status = post(path, {"unknown": "a" * 100_000}, 40 << 20), b"413"
        else:
            data, status = post(path, {"messages": [{}] * 260_000}), b"400"
        async with self.connection() as (reader, writer):
            writer.write(data)
            assert (await reader.readline()).split()[1] == status

    @contextlib.asynccontextmanager
    async def connection(self):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.server.port)
        with contextlib.closing(writer):
            yield reader, writer


async def soak(server):
    """How the requests ended, and the processes' memory after the warm-up and at the end."""
    no_timeout = aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(server.url, timeout=no_timeout) as session:
        crowd = Crowd(server, session)
        await crowd.learn_answers()
        await crowd.run(WARM_UP, kills=1)
        warm, crowd.counts = resident_kib(server), collections.Counter()
        await crowd.run(REQUESTS, KILLS)
    return crowd.counts, warm, resident_kib(server)


@pytest.mark.soak
@pytest.mark.timeout(7200)
@pytest.mark.parametrize("model", MODELS)
def test_no_request_is_lost_hung_or_changed_and_no_memory_leaks(build, model):
    built, began = build(shards=2, **MODELS[model]), time.monotonic()
    with Server([built.folder, "--model-lib", built.library], "--overrides", SIZES, rigged=False) as server:
        counts, warm, end = asyncio.run(soak(server))
        metrics = server.metrics()
        print(
            f"\n{model}: {dict(counts)} in {time.monotonic() - began:.0f} s, {metrics['restarts_total']:.0f} restarts; "
            f"resident KiB: {warm} after the warm-up, {end} at the end"
        )
        assert counts.total() == REQUESTS and metrics["restarts_total"] == 1 + KILLS
        assert server.log.count("was killed by SIGKILL") == 1 + KILLS  # and so no request was blamed for a crash
        assert "Traceback" not in server.log and end < 1.05 * warm
