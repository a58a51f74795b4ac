"""What the server keeps from one request for a later one, in memory."""

import threading
from collections import OrderedDict

MAX_STORED_BYTES = 64 << 20
ENTRY_BYTES = 400  # for the key and the bookkeeping
Key = tuple[str, str]  # the kind of thing, and its id


class Store:
    """The least recently used entries make room for new ones. Any thread may use it."""

    def __init__(self, capacity: int = MAX_STORED_BYTES) -> None:
        self.capacity, self.size = capacity, 0
        self._entries: OrderedDict[Key, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def put(self, key: Key, value: bytes) -> None:
        """Each key is put once. What could never fit is not kept."""
        if len(value) + ENTRY_BYTES > self.capacity:
            return
        with self._lock:
            self._entries[key] = value
            self.size += len(value) + ENTRY_BYTES
            while self.size > self.capacity:
                self.size -= len(self._entries.popitem(last=False)[1]) + ENTRY_BYTES

    def get(self, key: Key) -> bytes | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def delete(self, key: Key) -> None:
        with self._lock:
            if (value := self._entries.pop(key, None)) is not None:
                self.size -= len(value) + ENTRY_BYTES
