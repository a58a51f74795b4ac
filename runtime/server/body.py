"""A request's body, read and parsed within limits."""

import asyncio
from typing import Any

import pydantic_core
from starlette.requests import ClientDisconnect, Request

from llmc.runtime.messages.request import RequestError

MAX_BODY_BYTES = 32 << 20
MAX_JSON_DEPTH = 64
BODY_TIMEOUT = 120  # seconds


async def read_body(request: Request, limit: int = MAX_BODY_BYTES) -> bytes:
    too_large = RequestError(f"The body is over the limit of {limit >> 20} MiB.", status=413)
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise RequestError(f"The body did not arrive within {BODY_TIMEOUT} s.", status=408) from None
    except ClientDisconnect:
        raise RequestError("The client left.", status=499) from None
    return bytes(body)


def parse_body(body: bytes) -> dict[str, Any]:
    too_deep = RequestError(f"The JSON is nested more than {MAX_JSON_DEPTH} deep.")
    try:
        value = pydantic_core.from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise too_deep if "recursion" in str(error) else RequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise RequestError("The body should be a JSON object.")
    if body.count(b"[") + body.count(b"{") > MAX_JSON_DEPTH:
        level: list[Any] = [value]
        for _ in range(MAX_JSON_DEPTH):
            level = [
                item
                for holder in level
                for item in (holder.values() if isinstance(holder, dict) else holder)
                if isinstance(item, dict | list)
            ]
        if level:
            raise too_deep
    return value
