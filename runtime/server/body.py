"""A request's body, read and parsed within limits."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import pydantic_core
from starlette.requests import ClientDisconnect, Request

from llmc.runtime.messages.request import RequestError

MAX_BODY_BYTES = 32 << 20
MAX_HELD_BYTES = 128 << 20  # of all the bodies that are arriving, or waiting to be prepared
SMALL_BODY_BYTES = 256 << 10
SMALL_RESERVE_BYTES = 64 << 20  # more, for small bodies only, so that large ones cannot shut them out
BODY_TIMEOUT = 120  # seconds
MAX_JSON_DEPTH = 64
# A value of a few bytes takes up to 200 once it is parsed, so values are counted first.
MAX_CONTAINERS, MAX_STRINGS, MAX_VALUES = 250_000, 1_000_000, 2_500_000


class Bodies:
    """One budget for the bodies of all requests. For the event loop's thread only."""

    def __init__(self) -> None:
        self.held = 0  # bytes

    @contextlib.asynccontextmanager
    async def read(self, request: Request, limit: int = MAX_BODY_BYTES) -> AsyncIterator[bytearray]:
        """The body counts against the budget from its first byte until the block ends."""
        body = bytearray()
        try:
            await self._receive(request, limit, body)
            yield body
        finally:
            self.held -= len(body)

    async def _receive(self, request: Request, limit: int, body: bytearray) -> None:
        if (encoding := request.headers.get("content-encoding", "identity").lower()) not in ("identity", ""):
            raise RequestError(f"The body has the encoding {encoding[:32]!r}. Send it uncompressed.", status=415)
        if (declared := request.headers.get("content-length", "")).isdecimal():
            self._check(int(declared), int(declared), limit)
        try:
            async with asyncio.timeout(BODY_TIMEOUT):
                async for chunk in request.stream():
                    self._check(len(body) + len(chunk), len(chunk), limit)
                    body += chunk
                    self.held += len(chunk)
        except TimeoutError:
            raise RequestError(f"The body did not arrive within {BODY_TIMEOUT} s.", status=408) from None
        except ClientDisconnect:
            raise RequestError("The client left.", status=499) from None

    def _check(self, size: int, more: int, limit: int) -> None:
        """Whether a body of `size` bytes can take `more` of the budget."""
        if size > limit:
            raise RequestError(f"The body is over the limit of {limit >> 20} MiB.", status=413)
        if self.held + more > MAX_HELD_BYTES + SMALL_RESERVE_BYTES * (size <= SMALL_BODY_BYTES):
            message = f"The bodies of waiting requests have reached the limit, {MAX_HELD_BYTES >> 20} MiB."
            raise RequestError(f"{message} Retry shortly.", status=429, code="queue_full")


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
