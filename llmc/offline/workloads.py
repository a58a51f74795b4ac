"""Loads for `llmc bench --url`. Their lengths are fixed, so that every server gets the same work."""

import math
import random
from typing import NamedTuple


class Workload(NamedTuple):
    clients: int  # each sends its next request when its last has ended
    lengths: list[tuple[int, int]]  # of each request's prompt and answer, in tokens
    temperature: float = 0.0
    top_p: float = 1.0


def _chat_lengths(count: int) -> list[tuple[int, int]]:
    """Log-normal: prompts average about 700 tokens, and answers about 240."""
    rng = random.Random(1)

    def length(mean_log: float, spread: float, longest: int) -> int:
        return min(longest, 8 + math.floor(rng.lognormvariate(mean_log, spread)))

    return [(length(6.1, 0.95, 4000), length(5.2, 0.75, 1000)) for _ in range(count)]


WORKLOADS = {
    "one": Workload(1, [(512, 512)] * 2),
    "sixteen": Workload(16, [(512, 512)] * 16),
    "chat": Workload(128, _chat_lengths(640), 0.8, 0.95),
    "crowd": Workload(256, [(128, 256)] * 512, 0.8, 0.95),
    "long": Workload(1, [(15000, 128)] * 2),
}
