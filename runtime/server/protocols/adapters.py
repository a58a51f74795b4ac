"""vLLM's routes for loading and unloading LoRA adapters."""

from typing import Any

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from llmc.runtime.frontend.validation import Fields, parse_request
from llmc.runtime.messages.request import RequestError
from llmc.runtime.server.api import Api
from llmc.runtime.server.protocol import Protocol
from llmc.runtime.server.protocols.openai import error_object
from llmc.runtime.server.responses import json_response

MAX_BYTES = 16 << 10


class Unload(Fields):
    lora_name: str


class Load(Unload):
    lora_path: str = Field(min_length=1, pattern=r"^[^\x00]*$")
    load_inplace: bool = False  # take the place of one that has the name


async def _fields(api: Api, request: Request, kind: type[Unload]) -> Any:
    if not api.allow_lora_updates:
        raise RequestError("Adapters can be changed only on a server started with --allow-lora-updates.", status=403)
    return await api.parse(request, lambda body: parse_request(kind, body), MAX_BYTES)


async def _load(api: Api, request: Request) -> Response:
    fields = await _fields(api, request, Load)
    if fields.lora_name in api.base_names:
        raise RequestError("lora_name: that is the name of the base model.", "lora_name")
    await api.client.load_adapter(fields.lora_name, fields.lora_path, replace=fields.load_inplace)
    return json_response({"id": fields.lora_name, "object": "model", "loaded": True})


async def _unload(api: Api, request: Request) -> Response:
    fields = await _fields(api, request, Unload)
    api.client.unload_adapter(fields.lora_name)
    return json_response({"id": fields.lora_name, "object": "model", "loaded": False})


ADAPTERS = Protocol(
    routes={("POST", "/v1/load_lora_adapter"): _load, ("POST", "/v1/unload_lora_adapter"): _unload},
    error_object=error_object,
)
