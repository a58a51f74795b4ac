"""HTTP responses for any protocol: JSON, errors, and a generation's reply, whole or streamed."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from llmc.runtime.client.generation import Generation
from llmc.runtime.client.internal_error import internal_error
from llmc.runtime.messages.request import RequestError
from llmc.runtime.server.budget import Claim
from llmc.runtime.server.pacing import PAUSE_SECONDS, Pacer
from llmc.runtime.server.protocol import Json, Reply, dumps, dumps_gradually

MAX_UNREAD_TOKENS = 16384  # of one stream, beyond what the sockets buffer
MAX_UNSENT_LOGPROBS = 1 << 22  # of one request, with the alternatives; each takes over 100 bytes
LARGE_BYTES = 256 << 10  # of updates; more take over a millisecond to write
KEEP_ALIVE_SECONDS = 10  # a stream is never silent for twice this
STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}
ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(dumps(value), status, headers, "application/json")


def error_response(body: Json, status: int) -> Response:
    # Clients repeat a failed request unless told not to, and this one could bring the engine down again.
    return json_response(body, status, ERROR_HEADERS.get(status, {"x-should-retry": "false"}))


class GenerationResponse(Response):
    """Answers with a generation, and cancels it if the client leaves first."""

    def __init__(
        self,
        generation: Generation,
        reply: Reply,
        claim: Claim,
        write: Callable[[int, Callable[[], Any]], Awaitable[Any]],
        pacer: Pacer,
    ) -> None:
        """`write` calls a function in the thread that suits updates of so many bytes."""
        self.media_type, self.background = "text/event-stream", None
        self.init_headers(STREAM_HEADERS | {"x-request-id": reply.id})
        self._generation, self._reply, self._write, self._pacer = generation, reply, write, pacer
        self._silent_ticks = 0
        generation.max_logprobs = MAX_UNSENT_LOGPROBS
        fixed = claim.size - generation.prepared.echo_bytes  # which come again as updates
        generation.on_unread = lambda nbytes: claim.resize(max(claim.size, fixed + nbytes), answering=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._generation.cancel()

        watcher = asyncio.create_task(cancel_on_disconnect())
        try:
            if self._reply.stream:
                await self._stream(send)
            else:
                await (await self._whole())(scope, receive, send)
        finally:
            watcher.cancel()
            self._generation.cancel()

    async def _whole(self) -> Response:
        generation, reply = self._generation, self._reply

        def respond() -> Response:
            whole, body = reply.whole(updates, generation.usage), bytearray()
            for piece in dumps_gradually(whole) if generation.read_bytes > LARGE_BYTES else [dumps(whole)]:
                body += piece.encode()
            return Response(memoryview(body), 200, {"x-request-id": reply.id}, "application/json")

        try:
            updates = await generation.read_all()
            response: Response = await self._write(generation.read_bytes, respond)
            return response
        except RequestError as error:
            return error_response(reply.error(error), error.status)
        except Exception:
            return error_response(reply.error(internal_error()), 500)

    async def _stream(self, send: Send) -> None:
        generation, reply = self._generation, self._reply
        generation.max_unread = MAX_UNREAD_TOKENS
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        opened = False
        self._tick()
        self._pacer.streams += 1
        try:
            while (updates := await generation.read()) or not generation.ended:
                text = ""
                # The opening goes with the first token if it can, so that clients can time that by the first chunk.
                if not opened and (updates or reply.opens_while_waiting):
                    text, opened = reply.opening(generation.usage), True
                if generation.read_bytes > LARGE_BYTES:
                    text += await self._write(generation.read_bytes, functools.partial(reply.chunks, updates))
                else:
                    text += reply.chunks(updates)
                if not updates or (not text and self._silent_ticks > 1):
                    text += reply.keep_alive()
                if text:
                    self._silent_ticks = 0
                    await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
                    if updates and self._pacer.should_pause(len(updates)):
                        await generation.pause(PAUSE_SECONDS)
            closing = reply.closing(generation.usage)
        except RequestError as error:
            opening = reply.opening(generation.usage) if reply.opens_while_waiting and not opened else ""
            closing = opening + reply.failure(error)
        except Exception:
            generation.abort(bug := internal_error())
            closing = reply.failure(bug)
        finally:
            self._timer.cancel()
            self._pacer.streams -= 1
        await send({"type": "http.response.body", "body": closing.encode()})

    def _tick(self) -> None:
        """One timer for the stream, since setting one for each token would cost more than writing the token."""
        self._silent_ticks += 1
        if self._silent_ticks > 1:
            self._generation.wake()
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._tick)
