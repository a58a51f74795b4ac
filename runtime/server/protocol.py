"""What a protocol is. To add one, write a file or a package in `protocols/` and name it in `app.PROTOCOLS`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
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

# ASCII only: some clients also break lines at U+2028 and U+0085.
dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class Protocol(NamedTuple):
    routes: Mapping[tuple[str, str], Handler]  # by method and path. A handler may raise RequestError.
    error_object: Callable[[RequestError], Json]


class Reply(ABC):
    """Writes one generation as a protocol's reply: whole, or as `opening`, `chunks` and `closing` or `failure`."""

    id: str  # also names the request in the log and in the x-request-id header
    stream: bool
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
        """Runs for every token, so its speed counts."""

    @abstractmethod
    def closing(self, usage: Usage) -> str: ...

    @abstractmethod
    def failure(self, error: RequestError) -> str: ...
