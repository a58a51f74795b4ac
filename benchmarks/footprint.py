"""What a CPU server costs besides its arithmetic.

    python -m benchmarks.footprint [MODEL] [--model-lib LIB]

start      from launching `llmc serve`, with its library compiled, to the first completion's reply
memory     of all its processes, with the cache full and a grammar used, beyond the plan's weights and cache
idle       processor time of all its processes while no request comes
scheduler  the engine loop's time for a decode step, with a model that does nothing

The start is a median, and the scheduler's time a mean. The last line of the output is JSON.
"""

import argparse
import json
import random
import re
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, median

from benchmarks.served import Served, family, memory_bytes, served
from llmc.runtime.deploy.deployment import prepare
from llmc.runtime.engine.engine import Engine
from llmc.runtime.messages.request import EngineRequest
from llmc.runtime.messages.step import EngineLimits, SampledToken, Span

IDLE_SECONDS = 10
PROMPT_TOKENS, STEPS, TURNS = 512, 64, 60
LOADS = [(32, 0), (32, 10_000), (320, 0), (320, 10_000)]  # running, waiting


def processor_seconds(server: Served) -> float:
    threads = (path for pid in family(server.pid) for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def start_seconds(arguments: Sequence[str | Path]) -> float:
    began = time.perf_counter()
    with served(*arguments) as server:
        server.post("/v1/completions", prompt="Hello", max_tokens=1)
        return time.perf_counter() - began


def memory_and_idling(arguments: Sequence[str | Path]) -> dict[str, float]:
    with served(*arguments) as server:

        def planned(pattern: str) -> float:
            return float(re.findall(pattern, server.log)[0].replace(",", ""))

        weights, cache = (planned(rf"{line}\s+([\d,.]+) MiB") * 2**20 for line in ("weights", "KV cache"))
        for _ in range(int(planned(r"([\d,]+) tokens at")) // PROMPT_TOKENS + 1):
            server.post("/v1/completions", prompt=random.choices(range(256), k=PROMPT_TOKENS), max_tokens=1)
        messages = [{"role": "user", "content": "Describe a cat in JSON."}]
        server.post("/v1/chat/completions", messages=messages, max_tokens=16, response_format={"type": "json_object"})
        pss, rss = memory_bytes(server.pid, "Pss"), memory_bytes(server.pid, "Rss")
        before = processor_seconds(server)
        time.sleep(IDLE_SECONDS)
        idle = (processor_seconds(server) - before) / IDLE_SECONDS
    sizes = {"weights": weights, "cache": cache, "pss": pss, "pss_beyond": pss - weights - cache}
    sizes["rss_beyond"] = rss - weights - cache  # counts shared libraries in full, once for each process
    return {f"{name}_mb": round(size / 1e6) for name, size in sizes.items()} | {"idle_percent": round(100 * idle, 3)}


class NoModel:
    overlap_scheduling = False

    def __init__(self, limits: EngineLimits) -> None:
        self.limits = limits
        self._samples: deque[int] = deque()

    def submit(self, spans: Sequence[Span]) -> None:
        self._samples.append(sum(span.sample for span in spans))

    def collect(self) -> list[SampledToken]:
        return [SampledToken(1)] * self._samples.popleft()


def step_microseconds() -> dict[str, float]:
    """The loads take many short turns: a virtual core's speed can halve from one moment to the next."""
    engines = []
    for running, waiting in LOADS:
        engine = Engine(NoModel(EngineLimits(running * 512, running, 8192, 8192)))
        for number in range(running + waiting):
            engine.add(EngineRequest(number, [number] * PROMPT_TOKENS, 8192))
        while len(engine.step().tokens) < running:
            pass
        engines.append(engine)
    times: list[list[float]] = [[] for _ in LOADS]
    for _ in range(TURNS):
        for engine, load, spent in zip(engines, LOADS, times, strict=True):
            began = time.thread_time()
            for _ in range(STEPS):  # several pages' worth, so that taking and hashing them is counted
                engine.step()
            spent.append((time.thread_time() - began) / STEPS)
            assert engine.scheduler.stats[:2] == load
    return {
        f"step_us_{running}_running_{waiting}_waiting": round(mean(spent) * 1e6, 1)
        for (running, waiting), spent in zip(LOADS, times, strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--model-lib", type=Path)
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 51), metavar="1..50")
    args = parser.parse_args()

    built = prepare(args.model, model_lib=args.model_lib, device="cpu")
    arguments = [built.folder, "--model-lib", built.library, "--device", "cpu"]
    figures = {"start_seconds": round(median(start_seconds(arguments) for _ in range(args.rounds)), 2)}
    figures |= memory_and_idling(arguments) | step_microseconds()
    for name, value in figures.items():
        print(f"{name:40}{value:>10}")
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
