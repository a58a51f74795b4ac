"""Tells a stream when to gather its tokens for a moment, since a write costs more than the token in it."""

import time

BUSY_TOKENS_PER_SECOND = 4000  # of all streams together; writing each of so many alone takes a sixth of a core
PAUSE_SECONDS = 0.05


class Pacer:
    """Shared by all streams. The rate is that of the last window of about PAUSE_SECONDS."""

    def __init__(self) -> None:
        self.streams = 0  # that are open; each counts itself
        self._window_start, self._tokens, self._busy = time.monotonic(), 0, False

    def should_pause(self, written_tokens: int) -> bool:
        """Called after each write."""
        self._tokens += written_tokens
        if (seconds := time.monotonic() - self._window_start) >= PAUSE_SECONDS:
            self._busy = self._tokens >= BUSY_TOKENS_PER_SECOND * seconds
            self._window_start, self._tokens = self._window_start + seconds, 0
        return self._busy and self.streams > 1
