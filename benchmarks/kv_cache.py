"""Decoding behind long contexts, with a 16-bit KV cache and with an FP8 one.

python -m benchmarks.kv_cache [--model FOLDER] [--batch 32] [--context 8192] [--libraries FOLDER [--compile-for ARCH]]

These are whole steps, with random weights and with sampling. No prompt is read first, so the cache's pages are empty.
For a GPU host that cannot compile, --compile-for fills FOLDER on another host, and runs nothing.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import time
from array import array
from pathlib import Path

import numpy as np

from llmc.runtime.deploy.build_cache import model_folder
from llmc.runtime.deploy.deployment import prepare
from llmc.runtime.executor.executor import Executor
from llmc.runtime.messages.step import PAGE_TOKENS, SamplingParams, Span, pages_for

CACHE_DTYPES = ("auto", "fp8")
WARM_STEPS, STEPS = 5, 40


def library(options: argparse.Namespace, cache_dtype: str) -> Path | None:
    return options.libraries / f"kv-cache-{cache_dtype}.so" if options.libraries else None


def compile_libraries(options: argparse.Namespace) -> None:
    folder = model_folder(str(options.model), options.quantization, weights=False)
    for cache_dtype in CACHE_DTYPES:
        flags = ["--device", options.device, "--arch", options.compile_for, "-o", str(library(options, cache_dtype))]
        flags += ["--overrides", f"kv_cache_dtype={cache_dtype}"]
        subprocess.run([sys.executable, "-m", "llmc", "compile", str(folder), *flags], check=True)


def step_seconds(options: argparse.Namespace, cache_dtype: str) -> float:
    tables = np.random.default_rng(0).permutation(options.batch * pages_for(options.context)).reshape(options.batch, -1)
    sizes = {"max_num_sequence": options.batch, "max_total_seq_length": tables.size * PAGE_TOKENS}
    deployment = prepare(
        options.model,
        model_lib=library(options, cache_dtype),
        device=options.device,
        quantization=options.quantization,
        random_weights=True,
        overrides=sizes | {"kv_cache_dtype": cache_dtype},
    )
    with contextlib.closing(Executor(deployment)) as executor:
        window_pages, times = executor.limits.window_pages_for, []
        spans = [
            Span(number, [number], options.context - 1, pages, SamplingParams(), window_pages(pages), sample=True)
            for number, pages in enumerate(array("i", table) for table in tables)
        ]
        for _ in range(WARM_STEPS + STEPS):
            start = time.perf_counter()
            executor.submit(spans)
            executor.collect()
            times.append(time.perf_counter() - start)
    return statistics.median(times[WARM_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=Path(__file__).parent / "llama-3-8b")
    parser.add_argument("--quantization", default="q4f16_1")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--libraries", type=Path)
    parser.add_argument("--compile-for", metavar="ARCH")
    options = parser.parse_args()
    if options.compile_for:
        return compile_libraries(options) if options.libraries else parser.error("--compile-for needs --libraries")
    times = {cache_dtype: step_seconds(options, cache_dtype) for cache_dtype in CACHE_DTYPES}
    print("| `kv_cache_dtype` | A step, ms | Tokens a second | Ratio |\n|---|---|---|---|")
    for name, seconds in times.items():
        print(f"| `{name}` | {seconds * 1e3:.2f} | {options.batch / seconds:,.0f} | {times['auto'] / seconds:.2f}x |")


if __name__ == "__main__":
    main()
