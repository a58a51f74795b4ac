"""The routes of the Messages API."""

from starlette.requests import Request
from starlette.responses import Response

from llmc.runtime.frontend.prompt import Prompt
from llmc.runtime.frontend.validation import parse_request
from llmc.runtime.server.api import Api
from llmc.runtime.server.protocol import Json, Protocol, Reply
from llmc.runtime.server.protocols.anthropic.reply import MessagesReply, error_object
from llmc.runtime.server.protocols.anthropic.request import MessagesRequest
from llmc.runtime.server.responses import json_response


def _read(api: Api, body: Json) -> tuple[Prompt, Reply]:
    fields = parse_request(MessagesRequest, body)
    prompt = api.for_model(fields.to_prompt(), fields.model)
    return prompt, MessagesReply(prompt.adapter or api.model_name, fields.stream)


async def _create(api: Api, request: Request) -> Response:
    return await api.generate(request, lambda body: _read(api, body))


async def _count_tokens(api: Api, request: Request) -> Response:
    count, _ = await api.process(request, lambda body: _read(api, body), lambda one: len(api.client.tokenize(one)))
    return json_response({"input_tokens": count})


ANTHROPIC = Protocol(
    routes={("POST", "/v1/messages"): _create, ("POST", "/v1/messages/count_tokens"): _count_tokens},
    error_object=error_object,
)
