"""The longest pause that streams see when an engine is killed, alone and as one of two replicas.

python -m benchmarks.failover [MODEL] [flags of llmc serve]
"""

import itertools
import json
import os
import signal
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from benchmarks.served import OPENER, Served, family, served

STREAMS, TOKENS = 4, 120


def stream(server: Served, seed: int, under_way: threading.Barrier) -> tuple[str, float]:
    """Its text, and its longest pause in seconds."""
    body = {"prompt": f"Story {seed}:", "max_tokens": TOKENS, "seed": seed, "ignore_eos": True, "stream": True}
    text, times = "", []
    with OPENER.open(urllib.request.Request(f"{server.url}/v1/completions", json.dumps(body).encode())) as events:
        for event in (line for line in events if line.startswith(b"data: {")):
            text += json.loads(event[6:])["choices"][0]["text"]
            times.append(time.perf_counter())
            if len(times) == 10:
                under_way.wait()
    return text, max(later - earlier for earlier, later in itertools.pairwise(times[10:]))


def run(server: Served, kill: bool) -> tuple[list[str], float]:
    engine = family(server.pid)[1]
    killer = threading.Timer(0.3, lambda: kill and os.kill(engine, signal.SIGKILL))
    under_way = threading.Barrier(STREAMS, killer.start)
    with ThreadPoolExecutor(STREAMS) as threads:
        texts, pauses = zip(*threads.map(lambda seed: stream(server, seed, under_way), range(STREAMS)), strict=True)
    return list(texts), max(pauses)


def main() -> None:
    arguments = sys.argv[1:] or ["HuggingFaceTB/SmolLM2-135M-Instruct", "--quantization", "q4f16_1"]
    for replicas in ("1", "2"):
        with served(*arguments, "--data-parallel-size", replicas) as server:
            (expected, usual), (texts, longest) = run(server, kill=False), run(server, kill=True)
        figures = {
            "usual_pause": round(usual, 2),
            "pause_after_kill": round(longest, 2),
            "same_text": texts == expected,
        }
        print(json.dumps({"replicas": int(replicas)} | figures))


if __name__ == "__main__":
    main()
