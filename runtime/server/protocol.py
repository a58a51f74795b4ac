"""What a protocol is. To add one, write a file or a package in `protocols/` and name it in `app.PROTOCOLS`."""

import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from llmc.runtime.client.generation import Usage
from llmc.runtime.frontend.events import Update
from llmc.runtime.messages.request import RequestError

if TYPE_CHECKING:
    from llmc.runtime.server.api import Api

Json = dict[str, Any]
Handler = Callable[["Api", Request], Awaitable[Response]]

# ASCII only: some clients also break lines at U+2028 and U+0085. An iterator is written as a list.
dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=list).encode
BATCH = 64  # items


def dumps_gradually(value: Any) -> Iterator[str]:
    """As `dumps`, which keeps the GIL until it is done. An iterator's items are never all in memory at once."""
    if isinstance(value, dict) and value:
        for at, (key, item) in enumerate(value.items()):
            yield f"{',' if at else '{'}{dumps(key)}:"
            yield from dumps_gradually(item)
        yield "}"
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for at, item in enumerate(value):
            yield "," if at else "["
            yield from dumps_gradually(item)
        yield "]"
    elif isinstance(value, Iterator):
        yield "["
        for at, batch in enumerate(iter(lambda: list(itertools.islice(value, BATCH)), [])):
            yield "," * bool(at) + dumps(batch)[1:-1]
        yield "]"
    else:
        yield dumps(value)


class Protocol(NamedTuple):
    routes: Mapping[tuple[str, str], Handler]  # by method and path. A handler may raise RequestError.
    error_object: Callable[[RequestError], Json]


class Reply(ABC):
    """Writes one generation as a protocol's reply: whole, or as `opening`, `chunks` and `closing` or `failure`."""

    id: str  # also names the request in the log and in the x-request-id header
    stream: bool
    nbytes = 0  # that it keeps until the end, besides parts of the request's body
    opens_while_waiting = False  # whether `keep_alive` needs `opening` before it, which otherwise waits for a token

    @abstractmethod
    def whole(self, updates: Sequence[Update], usage: Usage) -> Json:
        """May be called in another thread."""

    @abstractmethod
    def error(self, error: RequestError) -> Json:
        """The body that takes the place of `whole`."""

    @abstractmethod
    def opening(self, usage: Usage) -> str:
        """Server-sent events, like those below."""

    @abstractmethod
    def keep_alive(self) -> str:
        """What tells the client that a silent stream is still there."""

    @abstractmethod
    def chunks(self, updates: Sequence[Update]) -> str:
        """Runs for every token, so its speed counts. May be called in another thread."""

    @abstractmethod
    def closing(self, usage: Usage) -> str: ...

    @abstractmethod
    def failure(self, error: RequestError) -> str: ...


class WholeReply(Reply):
    """One that is never streamed."""

    stream = False

    def _unused(self, *_: Any) -> str:
        raise NotImplementedError

    opening = keep_alive = chunks = closing = failure = _unused  # type: ignore[assignment]
