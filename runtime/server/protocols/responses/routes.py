"""The routes of the Responses API."""

from functools import partial

import pydantic_core
from starlette.requests import Request
from starlette.responses import Response

from llmc.runtime.frontend.prompt import Prompt
from llmc.runtime.frontend.validation import parse_request
from llmc.runtime.server.api import Api
from llmc.runtime.server.protocol import Json, Protocol, Reply
from llmc.runtime.server.protocols.openai import error_object
from llmc.runtime.server.protocols.responses.items import History, history_so_far, not_stored, save, stored_size
from llmc.runtime.server.protocols.responses.reply import ResponsesReply
from llmc.runtime.server.protocols.responses.request import ResponsesRequest
from llmc.runtime.server.protocols.responses.tools import flatten
from llmc.runtime.server.responses import json_response


def _read(api: Api, body: Json) -> tuple[Prompt, Reply]:
    fields, history = parse_request(ResponsesRequest, body), History(api.store)
    items, tools = [history.resolved(item) for item in fields.input], flatten(fields.tools)
    prompt = fields.to_prompt([*history.before(fields.previous_response_id), *items], [tool for tool, _ in tools])
    prompt = api.for_model(prompt, fields.model)
    to_store = history_so_far(fields.previous_response_id, items) if fields.store else None

    def on_result(response: Json) -> None:
        if to_store is not None:
            save(api.store, to_store, response)

    callees = {tool.function.name: callee for tool, callee in tools}
    reply = ResponsesReply(fields, prompt.adapter or api.model_name, callees, on_result)
    reply.nbytes = len(to_store or b"")
    return prompt, reply


async def _create(api: Api, request: Request) -> Response:
    return await api.generate(request, partial(_read, api), stored=partial(stored_size, api.store))


async def _render(api: Api, request: Request) -> Response:
    """The prompt's tokens, by which vllm-router finds the server that has it cached. Nothing is run or stored."""

    def respond(prompt: Prompt) -> Response:
        return json_response({"token_ids": api.client.tokenize(prompt)})

    response, _ = await api.process(request, partial(_read, api), respond, stored=partial(stored_size, api.store))
    return response


def _stored(api: Api, id: str) -> bytes:
    if (stored := api.store.get(("response", id))) is None:
        raise not_stored(id, None)
    return stored


async def _retrieve(api: Api, request: Request) -> Response:
    return Response(_stored(api, request.path_params["id"]), media_type="application/json")


async def _delete(api: Api, request: Request) -> Response:
    id = request.path_params["id"]
    items = [("item", item["id"]) for item in pydantic_core.from_json(_stored(api, id))["output"]]
    for key in (("response", id), ("history", id), *items):
        api.store.delete(key)
    return json_response({"id": id, "object": "response", "deleted": True})


RESPONSES = Protocol(
    routes={
        ("POST", "/v1/responses"): _create,
        ("POST", "/v1/responses/render"): _render,
        ("GET", "/v1/responses/{id}"): _retrieve,
        ("DELETE", "/v1/responses/{id}"): _delete,
    },
    error_object=error_object,
)
