"""What a protocol is. To add one, write a file in `protocols/` and name it in `app.PROTOCOLS`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from llmc.runtime.client.generation import Usage
from llmc.runtime.client.outputs import Output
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

    @abstractmethod
    def whole(self, outputs: Sequence[Output], usage: Usage) -> Json:
        """May be called in another thread."""

    @abstractmethod
    def error(self, error: RequestError) -> Json:
        """The body that takes the place of `whole`."""

    @abstractmethod
    def opening(self) -> str:
        """Server-sent events, like the three below."""

    @abstractmethod
    def chunks(self, updates: Sequence[Update]) -> str:
        """Runs for every token, so its speed counts."""

    @abstractmethod
    def closing(self, usage: Usage) -> str: ...

    @abstractmethod
    def failure(self, error: RequestError) -> str: ...
