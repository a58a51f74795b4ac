"""uvicorn, fitted to a server that handles its own signals and sleeps when idle."""

import asyncio
import contextlib
import select
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol, RequestResponseCycle

FLUSH_SECONDS = 5  # for finished replies to reach slow clients at shutdown
KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep a connection, so that they close it first
HEADER_SECONDS = 30  # from a connection's opening, or a later request's first byte, to the end of its headers
MAX_HEADER_BYTES = 64 << 10
HANGUP_SECONDS = 0.5  # between looks at a connection that is not being read


class Connection(H11Protocol):
    """h11 limits the size of headers and keeps the body of a request that offers an upgrade. This adds a deadline."""

    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._time_headers(True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._time_headers(False)
        super().connection_lost(exc)

    def handle_events(self) -> None:
        super().handle_events()
        answering = self.cycle is not None and not self.cycle.response_complete
        unread = len(self.conn.trailing_data[0])
        # No other timer runs while a head is arriving, or the rest of a body that has been refused.
        self._time_headers(not answering and (unread > 0 or self.timeout_keep_alive_task is None))
        if answering and not self.cycle.more_body:
            # uvicorn stops reading at a pipelined request, and would miss the client's leaving.
            if unread < MAX_HEADER_BYTES:
                self.flow.resume_reading()
            else:
                self._watch_for_hangup(self.cycle)

    def _watch_for_hangup(self, cycle: RequestResponseCycle) -> None:
        """Without reading, since what the client has sent ahead is in no budget."""
        if cycle.response_complete or self.transport.is_closing():
            return
        poll = select.poll()
        poll.register(self.transport.get_extra_info("socket").fileno(), select.POLLRDHUP)
        if poll.poll(0):
            self.transport.close()
        else:
            self.loop.call_later(HANGUP_SECONDS, self._watch_for_hangup, cycle)

    def _time_headers(self, waiting: bool) -> None:
        if waiting and not self._header_timer:
            self._header_timer = self.loop.call_later(HEADER_SECONDS, self.transport.close)
        elif not waiting and self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            http=Connection,
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=FLUSH_SECONDS,
        )
        config.load()
        super().__init__(config)
        self.closing = asyncio.Event()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        await self.closing.wait()  # uvicorn's own wakes ten times a second
