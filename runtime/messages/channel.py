"""Messages between the supervisor and its engine process, over a socket pair that only they hold.

Each is a tuple whose first item is its kind.

    to the engine    ("load", deployment as JSON, prefix cache), ("add", requests), ("cancel", request ids),
                     ("adapters", [(slot, file)])
    from the engine  ("ready", limits, worker pids, memory plan), ("started", [(request id, cached tokens)]),
                     ("step", *StepOutput, *SchedulerStats), ("fault", cause, traceback or "")
"""

import pickle
import struct
from typing import Any

Message = tuple[Any, ...]
LENGTH = struct.Struct("<Q")


def encode(*message: Any) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body


class Decoder:
    """Turns bytes, however they were cut, back into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    @property
    def midway(self) -> bool:
        """Whether a message has begun and not ended."""
        return bool(self._buffer)

    def feed(self, data: bytes) -> list[Message]:
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= LENGTH.size and len(buffer) >= (end := LENGTH.size + LENGTH.unpack_from(buffer)[0]):
            messages.append(pickle.loads(buffer[LENGTH.size : end]))
            del buffer[:end]
        return messages
