"""Counts the values in JSON before it is parsed, since one of a few bytes then takes up to 200."""

from collections.abc import Sequence

from llmc.runtime.messages.request import RequestError

MAX_CONTAINERS, MAX_STRINGS, MAX_VALUES = 250_000, 1_000_000, 2_500_000


def count_values(texts: Sequence[bytes | bytearray], subject: str, param: str | None = None) -> int:
    """Refuse texts that together have too many. Returns a bound on their objects and arrays."""

    def check(count: int, limit: int, what: str) -> None:
        if count > limit:
            raise RequestError(f"{subject} has {count} {what}, and the limit is {limit}.", param)

    containers, commas = _count(texts, b"[", b"{"), _count(texts, b",")
    if containers <= MAX_CONTAINERS and commas < MAX_VALUES and _count(texts, b'"') <= 2 * MAX_STRINGS:
        return containers
    # Those marks may lie inside strings, as in source code. With the escapes gone, every quote starts or ends one.
    plain = [bytes(text).replace(b"\\\\", b"").replace(b'\\"', b"") for text in texts]
    check(_count(plain, b'"') // 2, MAX_STRINGS, "strings and keys")
    outside = [b"".join(text.split(b'"')[::2]) for text in plain]
    check(containers := _count(outside, b"[", b"{"), MAX_CONTAINERS, "objects and arrays")
    check(_count(outside, b",") + 1, MAX_VALUES, "values")
    return containers


def _count(texts: Sequence[bytes | bytearray], *marks: bytes) -> int:
    return sum(text.count(mark) for text in texts for mark in marks)
