"""The API process's end of the channel to one engine process."""

import asyncio
from collections.abc import Callable
from typing import cast

from llmc.runtime.messages.channel import Decoder, Message, encode


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, on_message: Callable[[Message], None]) -> None:
        self._on_message = on_message
        self._decoder = Decoder()
        self.lost: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()  # the cause, if known

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        for message in self._decoder.feed(data):
            if not self.lost.done():
                self._on_message(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self.lose(None)

    def send(self, *message: object) -> None:
        if not self.transport.is_closing():
            self.transport.write(encode(*message))

    def lose(self, cause: str | None) -> None:
        if not self.lost.done():
            self.lost.set_result(cause)
