"""Times any OpenAI-compatible server, through streamed completions of random token ids. No prefix is ever reused."""

import asyncio
import json
import multiprocessing
import os
import random
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import aiohttp
import numpy as np

from llmc.errors import LlmcError
from llmc.offline.workloads import Workload

MOST_PROCESSES = 4  # one cannot read a fast server's streams quickly enough
SILENCE = 600  # seconds for which a server may send nothing
WARM_UP_TOKENS = 16
PERCENTILES = (50, 90, 99)


class Server(NamedTuple):
    url: str  # up to /v1
    model: str
    api_key: str | None


class Stream(NamedTuple):
    """Times are of the monotonic clock, which all processes share."""

    sent: float
    chunks: list[float]  # when each one with a choice came
    tokens: int


def find_server(url: str, model: str | None, api_key: str | None) -> Server:
    """Without `model`, the first that the server lists."""
    server = Server(url.rstrip("/").removesuffix("/v1"), model or "", api_key)
    if not server.url.startswith(("http://", "https://")):
        raise LlmcError(f"--url takes an address such as http://127.0.0.1:8000, not {url!r}.")

    async def first_model() -> str:
        async with _session(server) as session, session.get(f"{server.url}/v1/models") as reply:
            await _check_status(reply)
            return str(json.loads(await reply.read())["data"][0]["id"])

    return server if model else server._replace(model=_run(first_model(), server))


def measure(server: Server, workload: Workload, rounds: int, vocabulary: int) -> dict[str, Any]:
    """The rate is a median over rounds, and the percentiles are over all their requests. Ids are below `vocabulary`."""
    processes = min(MOST_PROCESSES, workload.clients, len(os.sched_getaffinity(0)))
    warm_up = [(prompt, min(answer, WARM_UP_TOKENS)) for prompt, answer in workload.lengths[: workload.clients]]
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:

        def one_round(lengths: list[tuple[int, int]]) -> list[Stream]:
            bodies = [_body(server, workload, prompt, answer, vocabulary) for prompt, answer in lengths]
            start = time.monotonic() + 0.3  # by when every process has its share
            shares = [
                pool.submit(_drive, server, len(range(at, workload.clients, processes)), bodies[at::processes], start)
                for at in range(processes)
            ]
            return [stream for share in shares for stream in share.result()]

        one_round(warm_up)
        return summarize([one_round(workload.lengths) for _ in range(rounds)])


def summarize(rounds: Sequence[Sequence[Stream]]) -> dict[str, Any]:
    def rate(streams: Sequence[Stream]) -> float:
        seconds = max(stream.chunks[-1] for stream in streams) - min(stream.sent for stream in streams)
        return sum(stream.tokens for stream in streams) / seconds

    def percentiles(seconds: Sequence[float]) -> dict[str, float]:
        return {f"p{share}": 1e3 * float(np.percentile(seconds or [0], share)) for share in PERCENTILES}

    streams = [stream for some in rounds for stream in some]
    return {
        "tokens_per_second": float(np.median([rate(some) for some in rounds])),
        "first_token_ms": percentiles([stream.chunks[0] - stream.sent for stream in streams]),
        "per_token_ms": percentiles([(s.chunks[-1] - s.chunks[0]) / (s.tokens - 1) for s in streams if s.tokens > 1]),
        "pause_ms": percentiles([gap for stream in streams for gap in np.diff(stream.chunks).tolist()]),
    }


def _body(server: Server, workload: Workload, prompt: int, answer: int, vocabulary: int) -> dict[str, Any]:
    return {
        "model": server.model,
        "prompt": random.choices(range(min(100, vocabulary // 2), vocabulary), k=prompt),  # low ids are often special
        "max_tokens": answer,
        "ignore_eos": True,
        "temperature": workload.temperature,
        "top_p": workload.top_p,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def _drive(server: Server, clients: int, bodies: list[dict[str, Any]], start: float) -> list[Stream]:
    waiting, streams = iter(bodies), []

    async def client(session: aiohttp.ClientSession) -> None:
        for body in waiting:
            streams.append(await _complete(session, server, body))

    async def all_clients() -> None:
        async with _session(server) as session:
            await asyncio.sleep(start - time.monotonic())
            await asyncio.gather(*(client(session) for _ in range(clients)))

    _run(all_clients(), server)
    return streams


async def _complete(session: aiohttp.ClientSession, server: Server, body: dict[str, Any]) -> Stream:
    sent, events = time.monotonic(), []
    async with session.post(f"{server.url}/v1/completions", json=body) as reply:
        await _check_status(reply)
        async for line in reply.content:
            if line.startswith(b"data:") and b"[DONE]" not in line[:13]:
                events.append((time.monotonic(), line))
    # Only the last event is parsed, so that the client stays cheaper than the server.
    last = json.loads(events[-1][1][5:]) if events else {}
    if "error" in last:
        raise LlmcError(f"the server failed a request: {json.dumps(last['error'])[:300]}")
    if (tokens := (last.get("usage") or {}).get("completion_tokens")) != body["max_tokens"]:
        raise LlmcError(
            f"an answer had {tokens or 'no count of its'} tokens, and {body['max_tokens']} were asked for. The server "
            "must honour ignore_eos and stream_options.include_usage, and have room for the prompt and its answer."
        )
    return Stream(sent, [at for at, _ in (events if last.get("choices") else events[:-1])], tokens)


def _session(server: Server) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"authorization": f"Bearer {server.api_key}"} if server.api_key else None,
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=SILENCE),
    )


async def _check_status(reply: aiohttp.ClientResponse) -> None:
    if reply.status != 200:
        said = (await reply.content.read(300)).decode(errors="replace")
        hint = " Give its key with --api-key." if reply.status == 401 else ""
        raise LlmcError(f"{reply.url} answered {reply.status}.{hint} It said {said!r}")


def _run(work: Any, server: Server) -> Any:
    try:
        return asyncio.run(work)
    except (aiohttp.ClientError, TimeoutError) as error:
        raise LlmcError(f"cannot talk to {server.url}: {error or 'it timed out'}.") from None
    except (ValueError, LookupError, TypeError) as error:
        raise LlmcError(f"{server.url} does not answer as OpenAI's API does: {error!r}.") from None
