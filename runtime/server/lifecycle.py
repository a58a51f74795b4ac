"""A server's life: load, listen, drain, stop."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from llmc.errors import LlmcError
from llmc.runtime.client.client import EngineClient
from llmc.runtime.messages.request import RequestError
from llmc.runtime.server.port import listen

if TYPE_CHECKING:
    from llmc.runtime.server.api import Api
    from llmc.runtime.server.http_server import HttpServer

log = logging.getLogger("llmc")


@dataclass(frozen=True)
class HttpSettings:
    model_name: str | None = None
    api_key: str | None = None
    allowed_origins: Sequence[str] = ()
    allow_lora_updates: bool = False
    model_aliases: Sequence[str] = ()
    vllm_metrics: bool = False


def serve(client: EngineClient, listener: socket.socket, settings: HttpSettings) -> None:
    """Run until a signal says to stop. Raises LlmcError if the engine cannot start, or fails too often."""
    try:
        from uvloop import new_event_loop
    except ImportError:
        from asyncio import new_event_loop  # type: ignore[assignment]
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(Lifecycle(client, listener, settings).run())


class Lifecycle:
    _api: "Api"
    _http: "HttpServer"

    def __init__(self, client: EngineClient, listener: socket.socket, settings: HttpSettings) -> None:
        self._client, self._listener, self._settings = client, listener, settings
        self._hurried = False

    async def run(self) -> None:
        client = self._client
        try:
            if (plan := await self._load()) is None:
                return
            log.info("%s", plan)
            gc.freeze()
            self._handle_signals(self._on_signal)
            client.gave_up.add_done_callback(lambda _: self._http.closing.set())
            client.on_end.append(lambda _: self._close_if_drained())
            log.info("Serving %s at %s", self._api.model_name, listen(self._listener))
            await self._http.serve([self._listener])
            if client.gave_up.done():
                raise LlmcError(client.gave_up.result())
        finally:
            await client.close(0 if self._hurried else 2)

    async def _load(self) -> str | None:
        """The memory plan, or None if a signal came first."""
        loading = asyncio.create_task(self._client.open(meanwhile=self._build_app))
        self._handle_signals(loading.cancel)
        await asyncio.wait([loading])
        return None if loading.cancelled() else loading.result()

    def _build_app(self) -> None:
        from llmc.runtime.server.api import Api
        from llmc.runtime.server.app import make_app
        from llmc.runtime.server.http_server import HttpServer

        settings = self._settings
        self._api = Api(self._client, settings.model_name, settings.allow_lora_updates, settings.model_aliases)
        self._http = HttpServer(make_app(self._api, settings.api_key, settings.allowed_origins, settings.vllm_metrics))

    def _handle_signals(self, handler: Callable[[], object]) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, handler)

    def _on_signal(self) -> None:
        if not self._api.draining:
            self._api.draining = True
            requests = self._client.stats().requests
            log.info("Stopping once %d requests have finished. Signal again to stop at once.", requests)
            return self._close_if_drained()
        self._hurried = self._http.force_exit = True
        self._client.abort_all(RequestError("The server was stopped.", status=503))
        for connection in list(self._http.server_state.connections):  # after the errors have been written
            asyncio.get_running_loop().call_later(0.05, connection.transport.abort)
        self._http.closing.set()

    def _close_if_drained(self) -> None:
        if self._api.draining and not self._client.stats().requests:
            self._http.closing.set()
