"""What every protocol's handlers share: the model's name, and the way from a request's body to a generation."""

import asyncio
import dataclasses
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response

from llmc.errors import LlmcError
from llmc.runtime.client.client import EngineClient
from llmc.runtime.frontend.pooling_requests import TextsRequest
from llmc.runtime.frontend.prepared import PreparedRequest
from llmc.runtime.frontend.prompt import Prompt
from llmc.runtime.messages.request import RequestError
from llmc.runtime.server.body import BODY_WEIGHT, MAX_BODY_BYTES, parse_body, read_body
from llmc.runtime.server.budget import Budget, Claim
from llmc.runtime.server.pacing import Pacer
from llmc.runtime.server.protocol import Json, Reply
from llmc.runtime.server.responses import GenerationResponse
from llmc.runtime.server.store import Store

Result = TypeVar("Result")
Extra = TypeVar("Extra")
Threads = ThreadPoolExecutor | None  # None: the caller's own
StoredSize = Callable[[Json], int]  # the bytes in the store that a body names

INLINE_BYTES = 4096  # a body this small is prepared faster than it could be handed to a thread
SMALL_BODY_BYTES = 256 << 10
REPLY_WEIGHT = 64  # bytes of updates that take as long to write as one of a body takes to prepare


class Api:
    def __init__(
        self,
        client: EngineClient,
        model_name: str | None = None,
        allow_lora_updates: bool = False,
        aliases: Sequence[str] = (),
    ) -> None:
        """With a `model_name`, or with room for adapters, requests for any other model are refused."""
        self.client, self.model_name = client, model_name or client.model_name
        self.base_names = (self.model_name, *aliases)
        self.started_at = int(time.time())
        self.draining = False
        self.store, self.budget = Store(), Budget()
        self._pacer = Pacer()
        self._check_name = model_name is not None or client.adapters.slots > 0  # a typo must not get the base model
        self.allow_lora_updates = allow_lora_updates
        if taken := [name for name in self.base_names if name in client.adapters]:
            raise LlmcError(f"an adapter cannot have the name of the base model, {taken[0]!r}.")
        # Each kind of work has threads of its own, so that light requests never queue behind heavy ones.
        self._light_threads = ThreadPoolExecutor(2, "prepare")
        self._schema_threads = ThreadPoolExecutor(2, "schemas")
        self._heavy_threads = ThreadPoolExecutor(1, "large")
        self._image_threads = ThreadPoolExecutor(2, "images")

    async def generate(
        self, request: Request, read: Callable[[Json], tuple[Prompt, Reply]], *, stored: StoredSize | None = None
    ) -> Response:
        """Answer a request for a generation. `read` translates its body, and may be called in another thread."""
        self._check_open()
        self.client.check_queue()
        prepared, reply = await self.process(request, read, self.client.prepare, stored=stored)
        return self._submit(request, prepared, reply)

    async def pool(self, request: Request, read: Callable[[Json], tuple[TextsRequest, Reply]]) -> Response:
        """Likewise for a request to embed or rerank."""
        self._check_open()
        self.client.check_queue()
        fields, reply = await self.parse(request, read, MAX_BODY_BYTES)
        adapter, threads = self.adapter_for(fields.model), self._threads_for(fields.characters)
        prepared = await _run_for(request, threads, lambda: self.client.prepare_pooled(fields, adapter))
        return self._submit(request, prepared, reply)

    def _submit(self, request: Request, prepared: PreparedRequest, reply: Reply) -> Response:
        self._check_open()  # a drain that began meanwhile is not waiting for this request
        claim: Claim = request.scope["claim"]
        # The reply and the parsers keep parts of the body, such as tools. Images have a limit of their own.
        kept = 0 if prepared.pixel_bytes else 2 * claim.size // BODY_WEIGHT
        claim.resize(kept + prepared.nbytes + reply.nbytes)
        return GenerationResponse(self.client.submit(prepared, reply.id), reply, claim, self._write, self._pacer)

    async def process(
        self,
        request: Request,
        read: Callable[[Json], tuple[Prompt, Extra]],
        work: Callable[[Prompt], Result],
        *,
        limit: int = MAX_BODY_BYTES,
        stored: StoredSize | None = None,
    ) -> tuple[Result, Extra]:
        """Read a body and `work` on its prompt, where that cannot hold up the streams.

        Even a small body may stand for a long conversation. `stored` measures that, and it then counts as body.
        """
        body = await read_body(request, limit)
        size = len(body)
        if stored:
            threads = self._threads_for(max(size, INLINE_BYTES + 1))
            size += await _run_for(request, threads, lambda: stored(parse_body(body)))
            request.scope["claim"].resize(BODY_WEIGHT * size)
        first = self._threads_for(size)

        def read_and_try() -> tuple[Extra, Threads, Callable[[], Result]]:
            prompt, extra = read(parse_body(body))
            if (threads := self._threads_for(max(size, prompt.characters), prompt)) not in (first, None):
                return extra, threads, lambda: work(prompt)
            result = work(prompt)  # at once, so that parsed bodies do not pile up in the queue
            return extra, None, lambda: result

        extra, second, rest = await _run_for(request, first, read_and_try)
        return await _run_for(request, second, rest), extra

    async def parse(self, request: Request, work: Callable[[Json], Result], limit: int) -> Result:
        """As `process`, for a body that holds no prompt."""
        body = await read_body(request, limit)
        return await _run_for(request, self._threads_for(len(body)), lambda: work(parse_body(body)))

    async def _write(self, nbytes: int, work: Callable[[], Result]) -> Result:
        """Write a reply from updates that take so many bytes, where that cannot hold up the streams."""
        return await _run(self._threads_for(nbytes // REPLY_WEIGHT), work)

    def _threads_for(self, size: int, prompt: Prompt | None = None) -> Threads:
        if prompt and prompt.images:
            return self._image_threads
        if size > SMALL_BODY_BYTES:
            return self._heavy_threads
        if prompt and (prompt.tools.offered or prompt.output_format is not None):  # even short schemas can be slow
            return self._schema_threads
        return self._light_threads if size > INLINE_BYTES else None

    @property
    def model_names(self) -> list[str]:
        return [*self.base_names, *self.client.adapters.names]

    def for_model(self, prompt: Prompt, name: str | None) -> Prompt:
        return dataclasses.replace(prompt, adapter=name) if self.adapter_for(name) else prompt

    def adapter_for(self, name: str | None) -> str | None:
        """The adapter that a request's `model` names, or None for the base model."""
        if name in self.client.adapters:
            return name
        if self._check_name and name not in (None, *self.base_names):
            raise self.unknown_model(name or "")
        return None

    def unknown_model(self, name: str) -> RequestError:
        message = f"There is no model {name[:100]!r}. This server has {', '.join(map(repr, self.model_names))}."
        return RequestError(message, "model", status=404, code="model_not_found")

    def _check_open(self) -> None:
        if self.draining:
            raise RequestError("The server is shutting down.", status=503)


async def _run(threads: Threads, work: Callable[[], Result]) -> Result:
    return await asyncio.get_running_loop().run_in_executor(threads, work) if threads else work()


async def _run_for(request: Request, threads: Threads, work: Callable[[], Result]) -> Result:
    """As `_run`, but the work leaves the queue if the client does. The request's body must have been read."""
    if not threads:
        return work()
    result = asyncio.get_running_loop().run_in_executor(threads, work)
    disconnect = asyncio.ensure_future(request.receive())  # no other message follows a body
    try:
        await asyncio.wait((result, disconnect), return_when=asyncio.FIRST_COMPLETED)
        if not result.done():
            raise RequestError("The client left.", status=499)
        return result.result()
    finally:
        result.cancel()
        disconnect.cancel()
