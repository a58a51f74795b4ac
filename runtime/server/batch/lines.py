"""A batch's input: a request on each line, or the reason why the line holds none."""

import contextlib
import hashlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import pydantic_core

from llmc.errors import LlmcError
from llmc.runtime.messages.request import RequestError
from llmc.runtime.server.body import MAX_BODY_BYTES, parse_body
from llmc.runtime.server.protocol import Json

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings", "/v1/rerank")
MAX_ID_CHARACTERS = 1024


class Line(NamedTuple):
    number: int
    text: bytes  # UTF-8 if the file was valid. One that is too long is cut, a little beyond the limit.

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(self.text).digest()


class Request(NamedTuple):
    route: str
    body: Json


def read_lines(path: Path) -> Iterator[Line]:
    """All but the blank ones."""
    try:
        if path.exists() and not path.is_file():
            raise LlmcError(f"{path} is not a file. The requests are read twice, so save them in one.")
        with path.open("rb") as raw:
            file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "surrogateescape")
            for number, text in enumerate(iter(lambda: file.readline(MAX_BODY_BYTES + 2), ""), 1):
                rest = text
                while rest and not rest.endswith("\n"):
                    rest = file.readline(1 << 20)
                if text := text.lstrip("\ufeff").strip():  # files that were joined have a mark at each one's start
                    yield Line(number, text.encode(errors="surrogateescape"))
    except OSError as error:
        raise LlmcError(f"cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise LlmcError(f"{path} is damaged, or is not text. Save it as UTF-8.") from error


def custom_id(line: Line) -> str | int | None:
    """Also from a line that is cut short or goes wrong after it."""
    for size in (len(line.text), 4096, 256, 64):
        with contextlib.suppress(ValueError):
            fields = pydantic_core.from_json(line.text[:size], allow_partial=True)
            found = fields.get("custom_id") if isinstance(fields, dict) else None
            return found if type(found) in (str, int) and len(str(found)) <= MAX_ID_CHARACTERS else None
    return None


def request_in(line: Line) -> Request:
    """Raises RequestError if there is none."""
    if len(line.text) > MAX_BODY_BYTES:
        raise RequestError(f"It is over the limit of {MAX_BODY_BYTES >> 20} MiB.", status=413)
    fields: dict[str, Any] = parse_body(line.text)
    if type(name := fields.get("custom_id")) not in (str, int) or len(str(name)) > MAX_ID_CHARACTERS:
        raise RequestError(f"custom_id: should be a string of up to {MAX_ID_CHARACTERS} characters.", "custom_id")
    if str(fields.get("method", "POST")).upper() != "POST":
        raise RequestError("method: should be POST.", "method")
    with contextlib.suppress(ValueError):
        if (route := "/v1" + urlsplit(str(fields.get("url"))).path.rstrip("/").removeprefix("/v1")) in ROUTES:
            if not isinstance(body := fields.get("body"), dict):
                raise RequestError("body: should be an object with the request's fields.", "body")
            return Request(route, body | {"stream": False, "stream_options": None, "store": False})
    raise RequestError(f"url: should be one of {', '.join(ROUTES)}.", "url")
