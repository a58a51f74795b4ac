"""A request's body, read and parsed within limits."""

import asyncio
from typing import Any

import pydantic_core
from starlette.requests import ClientDisconnect, Request

from llmc.runtime.messages.request import RequestError
from llmc.runtime.server.budget import Claim

MAX_BODY_BYTES = 32 << 20
BODY_WEIGHT = 8  # bytes of the budget for each of a body, which is parsed, rendered and tokenized into copies
BODY_TIMEOUT = 120  # seconds
MAX_JSON_DEPTH = 64
# A value of a few bytes takes up to 200 once it is parsed, so values are counted first.
MAX_CONTAINERS, MAX_STRINGS, MAX_VALUES = 250_000, 1_000_000, 2_500_000


async def read_body(request: Request, limit: int = MAX_BODY_BYTES) -> bytearray:
    """The body counts against the budget from its first byte."""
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
                claim.set(BODY_WEIGHT * len(body))
    except TimeoutError:
        raise RequestError(f"The body did not arrive within {BODY_TIMEOUT} s.", status=408) from None
    except ClientDisconnect:
        raise RequestError("The client left.", status=499) from None
    return body


def parse_body(body: bytes | bytearray) -> dict[str, Any]:
    too_deep = RequestError(f"The JSON is nested more than {MAX_JSON_DEPTH} deep.")
    containers = _count_values(body)
    text = body[3:] if body.startswith(b"\xef\xbb\xbf") else body
    try:
        value = pydantic_core.from_json(text, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise too_deep if "recursion" in str(error) else RequestError(f"The body is not valid JSON: {error}.") from None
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


def _count_values(body: bytes | bytearray) -> int:
    """Refuse a body with too many. Returns a bound on its objects and arrays."""

    def check(count: int, limit: int, what: str) -> None:
        if count > limit:
            raise RequestError(f"The JSON has {count} {what}, and the limit is {limit}.")

    containers = body.count(b"[") + body.count(b"{")
    if containers <= MAX_CONTAINERS and body.count(b",") < MAX_VALUES and body.count(b'"') <= 2 * MAX_STRINGS:
        return containers
    # Those marks may lie inside strings, as in source code. With the escapes gone, every quote starts or ends one.
    plain = bytes(body).replace(b"\\\\", b"").replace(b'\\"', b"")
    check(plain.count(b'"') // 2, MAX_STRINGS, "strings and keys")
    outside = b"".join(plain.split(b'"')[::2])
    check(containers := outside.count(b"[") + outside.count(b"{"), MAX_CONTAINERS, "objects and arrays")
    check(outside.count(b",") + 1, MAX_VALUES, "values")
    return containers
