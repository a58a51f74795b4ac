"""What a request costs the API process, at a usual size and at ten times that, in each of its dimensions.

    python -m benchmarks.request_cost [MODEL]

This process is the API process, and it hands bodies straight to the server's application. The engine is a real one,
with MODEL's tokenizer and template around one small layer of random weights. Time is the least processor time of all
threads, over several rounds. Memory is the most that was allocated at once, in Python or native code, as memray saw it.

Exits with 1 if ten times the size costs over twelve times as much. The last line of the output is JSON.
"""

import argparse
import asyncio
import contextlib
import gc
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import memray
from starlette.types import ASGIApp, Message

from llmc.compiler.checkpoint.source import Source
from llmc.runtime.client.client import EngineClient, EngineSettings
from llmc.runtime.client.engine_process import EngineProcess
from llmc.runtime.deploy.deployment import prepare
from llmc.runtime.server.api import Api
from llmc.runtime.server.app import make_app

Json = dict[str, Any]
CHAT, RESPONSES, MESSAGES, COMPLETIONS = "/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/completions"
GROWTH, MOST_RATIO = 10, 12
TEXT = "".join(topics.values()) * 2  # Python's manual: prose and code
CONTEXT = 1 << 18
# The window keeps the engine's work small, however long the prompt.
SHAPE = {"model_type": "mistral", "sliding_window": 64, "max_position_embeddings": CONTEXT, "num_hidden_layers": 1}
SHAPE |= {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}


def text(length: int, number: int = 0) -> str:
    return TEXT[number * length : (number + 1) * length]


def chat(route: str, turns: list[Json], **fields: Any) -> Json:
    return {"input" if route == RESPONSES else "messages": turns} | fields


def user(content: Any) -> Json:
    return {"role": "user", "content": content}


def messages(route: str, count: int) -> Json:
    return chat(route, [{"role": ("user", "assistant")[at % 2], "content": text(200, at)} for at in range(count + 1)])


def tools(route: str, count: int, strict: bool = False) -> Json:
    def tool(number: int) -> Json:
        properties = {f"field_{at}": {"type": "string", "description": text(60, 5 * number + at)} for at in range(5)}
        schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        named = {"name": f"tool_{number}", "description": text(300, number), "strict": strict}
        if route == MESSAGES:
            return named | {"input_schema": schema}
        function = named | {"parameters": schema}
        return {"type": "function"} | (function if route == RESPONSES else {"function": function})

    return chat(route, [user("Hello")], tools=[tool(number) for number in range(count)])


def tool_results(route: str, count: int, length: int = 1000) -> Json:
    def exchange(number: int) -> list[Json]:
        name, result, call = f"call_{number}", text(length, number), {"name": "tool_0", "arguments": '{"field_0": "a"}'}
        if route == RESPONSES:
            output = {"type": "function_call_output", "call_id": name, "output": result}
            return [{"type": "function_call", "call_id": name} | call, output]
        if route == MESSAGES:
            use = {"type": "tool_use", "id": name, "name": "tool_0", "input": {"field_0": "a"}}
            answer = {"type": "tool_result", "tool_use_id": name, "content": result}
            return [{"role": "assistant", "content": [use]}, user([answer])]
        asked = {"role": "assistant", "tool_calls": [{"id": name, "type": "function", "function": call}]}
        return [asked, {"role": "tool", "tool_call_id": name, "content": result}]

    turns = [turn for number in range(count) for turn in exchange(number)]
    return tools(route, 1) | chat(route, [user("Hello"), *turns])


def prompt(route: str, length: int, **fields: Any) -> Json:
    return {"prompt": text(length)} | fields if route == COMPLETIONS else chat(route, [user(text(length))], **fields)


def stops(route: str, count: int) -> Json:
    key = "stop_sequences" if route == MESSAGES else "stop"
    return prompt(route, 20, max_tokens=64, **{key: [text(20, number) for number in range(count)]})


def biases(route: str, count: int) -> Json:
    return prompt(route, 20, logit_bias=dict.fromkeys(map(str, range(count)), -1))


def choices(route: str, count: int) -> Json:
    """With all that might be copied for each: a long prompt, its echo, biases and stops."""
    return stops(route, 4) | biases(route, 300) | prompt(route, 8000, n=count, max_tokens=4, echo=route == COMPLETIONS)


AGENTS, OPENAI = (CHAT, RESPONSES, MESSAGES), (CHAT, COMPLETIONS)
# Each dimension's usual size, its routes, and what makes a body for a route and a size.
DIMENSIONS: dict[str, tuple[int, tuple[str, ...], Callable[[str, int], Json]]] = {
    "messages": (100, AGENTS, messages),
    "tools": (30, AGENTS, tools),
    "strict tools": (30, AGENTS, lambda route, count: tools(route, count, strict=True)),
    "tool results": (30, AGENTS, tool_results),
    "characters of a result": (30_000, AGENTS, lambda route, length: tool_results(route, 1, length)),
    "choices": (8, OPENAI, choices),
    "stops": (6, (*OPENAI, MESSAGES), stops),
    "biases": (100, OPENAI, biases),
    "characters of a prompt": (40_000, (*AGENTS, COMPLETIONS), prompt),
}


async def ask(app: ASGIApp, route: str, body: bytes) -> None:
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    replies = []

    async def send(message: Message) -> None:
        replies.append(message.get("status") or message["body"][:300])

    await app({"type": "http", "method": "POST", "path": route, "headers": []}, incoming.get, send)
    if replies[0] != 200:
        sys.exit(f"{route} answered {replies}")


async def seconds(app: ASGIApp, route: str, body: bytes) -> float:
    gc.collect()
    began = time.process_time()
    await ask(app, route, body)
    return time.process_time() - began


async def peak_bytes(app: ASGIApp, route: str, body: bytes) -> int:
    with tempfile.TemporaryDirectory() as folder:
        gc.collect()
        summary = memray.FileFormat.AGGREGATED_ALLOCATIONS
        with memray.Tracker(record := Path(folder, "record"), trace_python_allocators=True, file_format=summary):
            await ask(app, route, body)
        return memray.FileReader(record).metadata.peak_memory


async def measure(client: EngineClient, rounds: int) -> list[Json]:
    await client.open()
    app, rows = make_app(Api(client)), []
    gc.freeze()  # as the server does
    for name, (usual, routes, make) in DIMENSIONS.items():
        for route in routes:
            fields = {"max_tokens": 1, "temperature": 0, "ignore_eos": True}
            bodies = [json.dumps(fields | make(route, size)).encode() for size in (usual, GROWTH * usual)]
            times = [[await seconds(app, route, body) for body in bodies] for _ in range(rounds)]
            ms = [1e3 * min(column) for column in zip(*times, strict=True)]
            mb = [await peak_bytes(app, route, body) / 1e6 for body in bodies]
            ratios = {"time_ratio": ms[1] / ms[0], "memory_ratio": mb[1] / mb[0]}
            rows.append({"dimension": name, "usual": usual, "route": route, "ms": ms, "mb": mb} | ratios)
            costs = "".join(
                f"{one:9.2f} to{ten:7.2f} {unit} ({ten / one:4.1f}x)" for (one, ten), unit in ((ms, "ms"), (mb, "MB"))
            )
            print(f"{usual:6} {name:23}{route:21}{costs}", flush=True)
    return rows


async def serve_and_measure(checkpoint: Path, rounds: int) -> list[Json]:
    sizes = {"max_total_seq_length": CONTEXT, "max_num_sequence": 128}
    deployment = prepare(checkpoint, device="cpu", quantization="q0f32", random_weights=True, overrides=sizes)
    client = EngineClient([EngineProcess()], deployment, EngineSettings())
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(client.close)
        return await measure(client, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM3-3B", help="no weights are downloaded")
    parser.add_argument("--rounds", type=int, default=7, choices=range(1, 51), metavar="1..50")
    args = parser.parse_args()

    source, names = Source(args.model), ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
    source.fetch(*names)
    with tempfile.TemporaryDirectory() as folder:
        for path in filter(None, map(source.find, names)):
            Path(folder, path.name).symlink_to(path.resolve())
        config = SHAPE | {"vocab_size": source.json("config.json")["vocab_size"], "tie_word_embeddings": True}
        Path(folder, "config.json").write_text(json.dumps(config))
        rows = asyncio.run(serve_and_measure(Path(folder), args.rounds))
    print(json.dumps(rows))
    sys.exit(any(max(row["time_ratio"], row["memory_ratio"]) > MOST_RATIO for row in rows))


if __name__ == "__main__":
    main()
