"""The ASGI application: every protocol's routes and the operator's, behind the API key and CORS."""

import hmac
import logging
from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from llmc.runtime.client.internal_error import internal_error
from llmc.runtime.messages.request import RequestError
from llmc.runtime.server.api import Api
from llmc.runtime.server.metrics import Metrics
from llmc.runtime.server.protocol import Handler, Protocol
from llmc.runtime.server.protocols.adapters import ADAPTERS
from llmc.runtime.server.protocols.anthropic.routes import ANTHROPIC
from llmc.runtime.server.protocols.openai import OPENAI
from llmc.runtime.server.protocols.pooling import POOLING
from llmc.runtime.server.protocols.responses.routes import RESPONSES
from llmc.runtime.server.responses import error_response, json_response
from llmc.runtime.server.vllm_metrics import VllmMetrics

log = logging.getLogger("llmc")

PROTOCOLS = (OPENAI, RESPONSES, ANTHROPIC, POOLING, ADAPTERS)
error_object = OPENAI.error_object  # for an error that belongs to no protocol's route
_INSTEAD = {"embed": "/v1/embeddings", "score": "/v1/rerank"}  # by the last part of other servers' routes


def make_app(
    api: Api, api_key: str | None = None, allowed_origins: Sequence[str] = (), vllm_metrics: bool = False
) -> ASGIApp:
    metrics = Metrics(api.client)
    if vllm_metrics:
        VllmMetrics(api.client, api.model_name, metrics.registry)

    def guarded(method: str, path: str, handler: Handler, protocol: Protocol) -> Route:
        async def endpoint(request: Request) -> Response:
            try:
                if api_key:
                    _authenticate(request, api_key)
                return await handler(api, request)
            except RequestError as error:
                metrics.count_refusal()
                log.debug("refused a request with %d: %r", error.status, str(error))
                return error_response(protocol.error_object(error), error.status)
            except Exception:
                return error_response(protocol.error_object(internal_error()), 500)

        return Route(path, endpoint, methods=[method])

    async def exposition(api: Api, request: Request) -> Response:
        return Response(metrics.exposition(), media_type="text/plain; version=0.0.4")

    async def health(request: Request) -> Response:
        status = "draining" if api.draining else api.client.health()
        return json_response({"status": status}, 200 if status == "ok" else 503)

    routes = [
        guarded(method, path, handler, protocol)
        for protocol in PROTOCOLS
        for (method, path), handler in protocol.routes.items()
    ]
    routes += [guarded("GET", "/metrics", exposition, OPENAI), Route("/health", health)]
    app = api.budget.around(Starlette(routes=routes, exception_handlers={HTTPException: _no_route}))
    if not allowed_origins:
        return app
    return CORSMiddleware(app, allowed_origins, ["GET", "POST", "DELETE"], ["*"], expose_headers=["x-request-id"])


def _authenticate(request: Request, api_key: str) -> None:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    sent = (key if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
    if not any(hmac.compare_digest(one.strip().encode("latin-1"), api_key.encode()) for one in sent):
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`, or `x-api-key: KEY`."
        raise RequestError(message, status=401, code="invalid_api_key")


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    message = f"{error.detail}: llmc has no route {request.method} {path[:100]!r}."
    if instead := _INSTEAD.get(path.rpartition("/")[2]):
        message += f" Use {instead}."
    elif not path.startswith("/v1/") or path.startswith("/v1/v1/"):
        message += " The routes are under /v1."
    if path.startswith("/v1/v1/"):
        message += " Anthropic's clients add that themselves, so leave it out of their base URL."
    body = error_object(RequestError(message, status=error.status_code, code="unknown_route"))
    return json_response(body, error.status_code, dict(error.headers or {}))
