"""The HTTP routes."""

import asyncio
import hmac
import logging
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from llmc.runtime.client.client import EngineClient
from llmc.runtime.client.generation import Generation
from llmc.runtime.client.internal_error import internal_error
from llmc.runtime.frontend.processor import PreparedRequest
from llmc.runtime.frontend.requests import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    TokenizeRequest,
    parse_request,
)
from llmc.runtime.messages.request import RequestError, longest_sequence
from llmc.runtime.server.body import parse_body, read_body
from llmc.runtime.server.metrics import Metrics
from llmc.runtime.server.protocols.openai import ChatReply, CompletionReply, Reply, dumps, error_object

log = logging.getLogger("llmc")
Result = TypeVar("Result")
Handler = Callable[[Request], Awaitable[Response]]

INLINE_BYTES = 4096  # a body this small is prepared faster than it could be handed to a thread
MAX_UNREAD_TOKENS = 16384  # of one stream, beyond what the sockets buffer
MAX_UNSENT_LOGPROBS = 1 << 22  # of one request, with the alternatives; each takes over 100 bytes
MAX_TOKENIZE_BYTES = 4 << 20
MAX_PIXEL_BYTES = 1 << 30  # of the tiles of all requests in flight; a small file can make megabytes of them
ESCAPED_LETTER = re.compile(rb"\\u00[5-7]")  # JSON can spell "image_url" with these
STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(dumps(value), status, headers, "application/json")


def error_response(error: RequestError) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}
    # The openai client repeats a failed request unless told not to, and this one could bring the engine down again.
    return json_response(error_object(error), error.status, headers.get(error.status, {"x-should-retry": "false"}))


class GenerationResponse(Response):
    """Answers with a generation, streamed or whole, and cancels it if the client leaves first."""

    def __init__(self, generation: Generation, reply: Reply, stream: bool) -> None:
        self.media_type, self.background = "text/event-stream", None
        self.init_headers(STREAM_HEADERS | {"x-request-id": generation.id})
        self._generation, self._reply, self._stream = generation, reply, stream
        generation.max_logprobs = MAX_UNSENT_LOGPROBS

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self._generation.cancel()

        watcher = asyncio.create_task(cancel_on_disconnect())
        try:
            if self._stream:
                await self._send_events(send)
            else:
                await (await self._whole())(scope, receive, send)
        finally:
            watcher.cancel()
            self._generation.cancel()

    async def _whole(self) -> Response:
        try:
            outputs = await self._generation.outputs()
        except RequestError as error:
            return error_response(error)

        def respond() -> Response:
            return json_response(self._reply.whole(outputs), headers={"x-request-id": self._generation.id})

        large = sum(len(output.logprobs) for output in outputs) > 256
        return await asyncio.to_thread(respond) if large else respond()

    async def _send_events(self, send: Send) -> None:
        generation, reply = self._generation, self._reply
        generation.max_unread = MAX_UNREAD_TOKENS
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        opening = reply.opening()  # goes with the first token, so that clients can time that by the first chunk
        try:
            while deltas := await generation.read():
                body, opening = (opening + reply.events(deltas)).encode(), ""
                await send({"type": "http.response.body", "body": body, "more_body": True})
            closing = reply.closing()
        except RequestError as error:
            closing = f"data: {dumps(error_object(error))}\n\ndata: [DONE]\n\n"
        await send({"type": "http.response.body", "body": closing.encode()})


class Api:
    def __init__(self, client: EngineClient, *, model_name: str | None, api_key: str | None) -> None:
        self.draining = False
        self._client, self._supervisor, self._processor = client, client.supervisor, client.processor
        self.name, self._check_name = model_name or client.deployment.name, model_name is not None
        self._api_key = api_key.encode() if api_key else None
        self._created = int(time.time())
        self._metrics = Metrics(client)
        self._threads = ThreadPoolExecutor(2, "prepare")
        self._image_threads = ThreadPoolExecutor(2, "images") if client.deployment.config.vision else None

    def app(self, allowed_origins: Sequence[str]) -> ASGIApp:
        routes = [
            Route("/v1/chat/completions", self._guarded(self._chat), methods=["POST"]),
            Route("/v1/completions", self._guarded(self._completions), methods=["POST"]),
            Route("/v1/models", self._guarded(self._models)),
            Route("/v1/models/{name:path}", self._guarded(self._model)),
            Route("/tokenize", self._guarded(self._tokenize), methods=["POST"]),
            Route("/detokenize", self._guarded(self._detokenize), methods=["POST"]),
            Route("/metrics", self._guarded(self._exposition)),
            Route("/health", self._health),
        ]
        app = Starlette(routes=routes, exception_handlers={HTTPException: _no_route})
        if not allowed_origins:
            return app
        return CORSMiddleware(app, allowed_origins, ["GET", "POST"], ["*"], expose_headers=["x-request-id"])

    def _guarded(self, handler: Handler) -> Handler:
        async def guarded(request: Request) -> Response:
            try:
                self._authenticate(request)
                return await handler(request)
            except RequestError as error:
                self._metrics.count_refusal()
                log.debug("refused a request with %d: %r", error.status, str(error))
                return error_response(error)
            except Exception:
                return error_response(internal_error())

        return guarded

    def _authenticate(self, request: Request) -> None:
        if self._api_key:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if not (hmac.compare_digest(key.strip().encode("latin-1"), self._api_key) and scheme.lower() == "bearer"):
                message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
                raise RequestError(message, status=401, code="invalid_api_key")

    async def _prepare(self, body: bytes, work: Callable[[dict[str, Any]], Result]) -> Result:
        """Parse and tokenize where it cannot hold up the streams. Even a short schema can be slow to check."""
        threads = self._threads
        if self._image_threads and (b'"image_url"' in body or ESCAPED_LETTER.search(body)):
            threads = self._image_threads  # text does not queue behind images
        elif len(body) <= INLINE_BYTES and b'"response_format"' not in body and b'"tools"' not in body:
            return work(parse_body(body))
        return await asyncio.get_running_loop().run_in_executor(threads, lambda: work(parse_body(body)))

    async def _chat(self, request: Request) -> Response:
        def work(value: dict[str, Any]) -> tuple[GenerationRequest, PreparedRequest]:
            fields = parse_request(ChatRequest, value)
            self._check_model(fields.model)
            return fields, self._processor.chat(fields, self._supervisor.limits)

        return await self._generate(request, work, ChatReply)

    async def _completions(self, request: Request) -> Response:
        def work(value: dict[str, Any]) -> tuple[GenerationRequest, PreparedRequest]:
            fields = parse_request(CompletionRequest, value)
            self._check_model(fields.model)
            return fields, self._processor.completion(fields, self._supervisor.limits)

        return await self._generate(request, work, CompletionReply)

    async def _generate(
        self,
        request: Request,
        work: Callable[[dict[str, Any]], tuple[GenerationRequest, PreparedRequest]],
        kind: type[Reply],
    ) -> Response:
        self._check_open()
        self._client.check_room()
        fields, prepared = await self._prepare(await read_body(request), work)
        self._check_open()  # a drain that began meanwhile is not waiting for this request
        if prepared.pixel_bytes:
            self._check_pixel_room(prepared)
        generation = self._client.begin(prepared)
        include_usage = bool(fields.stream_options and fields.stream_options.include_usage)
        return GenerationResponse(generation, kind(generation, self.name, include_usage), fields.stream)

    def _check_open(self) -> None:
        if self.draining:
            raise RequestError("The server is shutting down.", status=503)

    def _check_pixel_room(self, prepared: PreparedRequest) -> None:
        held = sum(generation.prepared.pixel_bytes for generation in self._client.generations)
        if held and held + prepared.pixel_bytes > MAX_PIXEL_BYTES:
            message = f"The images in the queue have reached the limit, {MAX_PIXEL_BYTES >> 20} MiB. Retry shortly."
            raise RequestError(message, status=429, code="queue_full")

    def _check_model(self, name: str | None) -> None:
        if self._check_name and name not in (None, self.name):
            raise self._unknown_model(name or "")

    def _unknown_model(self, name: str) -> RequestError:
        message = f"There is no model {name[:100]!r}. This server has {self.name!r}."
        return RequestError(message, "model", status=404, code="model_not_found")

    def _card(self) -> dict[str, Any]:
        card = {"id": self.name, "object": "model", "created": self._created, "owned_by": "llmc"}
        return card | {"max_model_len": longest_sequence(self._supervisor.limits)}

    async def _models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._card()]})

    async def _model(self, request: Request) -> Response:
        if request.path_params["name"] != self.name:
            raise self._unknown_model(request.path_params["name"])
        return json_response(self._card())

    async def _tokenize(self, request: Request) -> Response:
        def work(value: dict[str, Any]) -> Response:
            tokens = self._processor.tokenize(parse_request(TokenizeRequest, value), self._supervisor.limits)
            longest = longest_sequence(self._supervisor.limits)
            return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": longest})

        return await self._prepare(await read_body(request, MAX_TOKENIZE_BYTES), work)

    async def _detokenize(self, request: Request) -> Response:
        def work(value: dict[str, Any]) -> Response:
            return json_response({"prompt": self._processor.detokenize(parse_request(DetokenizeRequest, value).tokens)})

        return await self._prepare(await read_body(request, MAX_TOKENIZE_BYTES), work)

    async def _exposition(self, request: Request) -> Response:
        return Response(self._metrics.exposition(), media_type="text/plain; version=0.0.4")

    async def _health(self, request: Request) -> Response:
        if self.draining:
            status = "draining"
        elif not self._supervisor.ready:
            status = "restarting"
        else:
            status = "stopped" if self._supervisor.process.find_stopped() else "ok"
        return json_response({"status": status}, 200 if status == "ok" else 503)


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.scope['path'][:100]!r}. The OpenAI routes are under /v1."
    body = error_object(RequestError(message, status=error.status_code))
    return json_response(body, error.status_code, dict(error.headers or {}))
