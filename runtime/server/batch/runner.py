"""Sends a job's requests through the server's application, with no socket, enough at a time to fill the batches."""

import asyncio
import json
import signal
from collections.abc import Callable, Iterator

from starlette.types import ASGIApp, Message

from llmc.errors import LlmcError
from llmc.progress import progress
from llmc.runtime.client.client import EngineClient
from llmc.runtime.messages.request import RequestError
from llmc.runtime.server.api import Api
from llmc.runtime.server.app import error_object, make_app
from llmc.runtime.server.batch.job import Job, Task
from llmc.runtime.server.batch.lines import Request
from llmc.runtime.server.protocol import Json

RETRY_SECONDS = 0.5  # when the requests in flight have used up the budget of memory


async def run_job(job: Job, client: EngineClient, replicas: int, on_loaded: Callable[[str], None]) -> None:
    """`on_loaded` gets the memory plan. A signal ends it with an LlmcError."""
    workers, own = [], asyncio.current_task()
    assert own
    for number in (signal.SIGINT, signal.SIGTERM):  # an exception from a handler could be lost in any callback
        asyncio.get_running_loop().add_signal_handler(number, own.cancel)
    try:
        on_loaded(await client.open())
        app, tasks = make_app(Api(client)), job.tasks()
        with progress(f"Running {job.total - job.done:,} requests", job.total - job.done) as advance:
            count = 2 * replicas * client.limits.max_num_sequence
            workers = [asyncio.create_task(_work(job, tasks, app, client, advance)) for _ in range(count)]
            await asyncio.gather(*workers)
    except asyncio.CancelledError:
        raise LlmcError(f"stopped with {job.done:,} of {job.total:,} results. The same command goes on.") from None
    finally:
        for worker in workers:
            worker.cancel()  # or closing would give their requests errors, and those would be recorded
        await asyncio.gather(*workers, return_exceptions=True)
        await client.close()


async def _work(
    job: Job, tasks: Iterator[Task], app: ASGIApp, client: EngineClient, advance: Callable[[int], None]
) -> None:
    for task in tasks:
        if isinstance(task.request, RequestError):
            status, body = task.request.status, error_object(task.request)
        else:
            status, body = await _post(app, task.request)
            while status == 429:
                await asyncio.sleep(RETRY_SECONDS)
                status, body = await _post(app, task.request)
        if status >= 500:
            await asyncio.wait([client.gave_up], timeout=0.1)
            if client.gave_up.done():
                raise LlmcError(client.gave_up.result())
        job.record(task, status, body)
        advance(1)
        await asyncio.sleep(0)  # a run of bad lines must not keep the engine's messages waiting


async def _post(app: ASGIApp, request: Request) -> tuple[int, Json]:
    incoming: asyncio.Queue[Message] = asyncio.Queue()  # once it is empty, the client seems to stay for ever
    incoming.put_nowait({"type": "http.request", "body": json.dumps(request.body, ensure_ascii=False).encode()})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": request.route, "headers": [], "query_string": b""}
    await app(scope, incoming.get, send)
    return sent[0]["status"], json.loads(b"".join(message["body"] for message in sent[1:]))
