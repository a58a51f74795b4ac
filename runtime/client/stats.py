"""What the engine client reports about its work."""

from dataclasses import dataclass


@dataclass(slots=True)
class Totals:
    """Counters that carry on across restarts of the engine."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    encoded_tiles: int = 0
    preemptions: int = 0
    restarts: int = 0


@dataclass(frozen=True, slots=True)
class EngineStats:
    """A snapshot."""

    totals: Totals
    ready: int  # engines that are not restarting
    running: int  # sequences in the batch
    waiting: int  # sequences that are queued or preempted
    pages: int
    pages_held: int
    requests: int  # in flight; each has a sequence for each of its choices
    oldest_request_age: float  # seconds
