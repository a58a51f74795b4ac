"""A request's body, read and parsed within limits."""

import asyncio
from typing import Any

import pydantic_core
from starlette.requests import ClientDisconnect, Request

from llmc.runtime.frontend.json_counts import count_values
from llmc.runtime.messages.request import RequestError
from llmc.runtime.server.budget import Claim

MAX_BODY_BYTES = 32 << 20
BODY_WEIGHT = 8  # bytes of the budget for each of a body, which is parsed, rendered and tokenized into copies
BODY_TIMEOUT = 120  # seconds
MAX_JSON_DEPTH = 64


async def read_body(request: Request, limit: int = MAX_BODY_BYTES) -> bytearray:
    """The body counts against the budget from its first byte, and with its full weight once it has all come."""
    claim: Claim = request.scope["claim"]

    def check(size: int) -> None:
        if size > limit:
            raise RequestError(f"The body is over the limit of {limit >> 20} MiB.", status=413)
        claim.check(BODY_WEIGHT * size)

    if (encoding := request.headers.get("content-encoding", "identity").lower()) not in ("identity", ""):
        raise RequestError(f"The body has the encoding {encoding[:32]!r}. Send it uncompressed.", status=415)
    if (declared := request.headers.get("content-length", "")).isdecimal():
        check(int(declared))
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT):
            async for chunk in request.stream():
                check(len(body) + len(chunk))
                body += chunk
                claim.set(len(body))
    except TimeoutError:
        raise RequestError(f"The body did not arrive within {BODY_TIMEOUT} s.", status=408) from None
    except ClientDisconnect:
        raise RequestError("The client left.", status=499) from None
    claim.resize(BODY_WEIGHT * len(body))
    return body


def parse_body(body: bytes | bytearray) -> dict[str, Any]:
    too_deep = RequestError(f"The JSON is nested more than {MAX_JSON_DEPTH} deep.")
    containers = count_values([body], "The JSON")
    text = body[3:] if body.startswith(b"\xef\xbb\xbf") else body
    try:
        value = pydantic_core.from_json(text, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise (
            too_deep if "recursion" in str(error) else RequestError(f"The body is not valid JSON in UTF-8: {error}.")
        ) from None
    if not isinstance(value, dict):
        raise RequestError("The body should be a JSON object.")
    if containers > MAX_JSON_DEPTH:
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
