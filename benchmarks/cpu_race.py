"""Build and serve models on the CPU, and race them against llama.cpp's Q4_0 on the same cores.

    python -m benchmarks.cpu_race [MODEL ...]      (needs the `bench` extra)

decode     one stream of 128 tokens, timed from the first token to the last
prefill    a prompt of 512 tokens and one generated token, timed for the whole request
batch8     8 streams of 128 tokens, timed from the first request to the last reply
decode4k   like decode, after a prompt of 4,096 tokens
memory     megabytes (proportional set size) of all processes, with room for one stream of 512 tokens, and that used

With --quantization Q4_K_M, or another of llama.cpp's types in capitals, both sides run the same GGUF file.

llmc answers over HTTP with prefix reuse off; llama.cpp runs in this process and pays nothing for HTTP. The two take
turns, so that other load hits both alike. Figures are medians. The last line of the output is JSON.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple

import llama_cpp

from benchmarks.cpu_runners import OPENER, Peer, Server
from benchmarks.served import memory_bytes, served
from llmc.targets import choose_target

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
LLMC = [sys.executable, "-m", "llmc"]
TEXT = """time year people way day man thing woman life child world school state family student group
country problem hand part place case week company system program question work number night point home
water room mother area money story fact month book eye job word business issue side kind head house"""


class Case(NamedTuple):
    streams: int
    prompt_tokens: int
    new_tokens: int
    peer_shape: tuple[int, int] = (8, 1024)  # the streams and the context that llama.cpp is set up for


CASES = {
    "decode": Case(1, 8, 128),
    "prefill": Case(1, 512, 1),
    "batch8": Case(8, 8, 128),
    "decode4k": Case(1, 4096, 128, (1, 4352)),
}


def random_prompt(tokens: int) -> str:
    """Each word is one token in common vocabularies."""
    return "".join(f" {word}" for word in random.choices(TEXT.split(), k=tokens))


def rate(runner: Server | Peer, case: Case, prompts: list[str]) -> float:
    """Tokens a second."""
    start = time.perf_counter()
    run = runner.generate(prompts, case.new_tokens)
    seconds = time.perf_counter() - start
    if case.new_tokens == 1:
        return run.computed_prompt_tokens / seconds
    if case.streams == 1:
        return (case.new_tokens - 1) / run.first_to_last_seconds
    return case.streams * case.new_tokens / seconds


def race(server: Server, gguf: Path, case: Case, rounds: int) -> dict[str, float]:
    rates: tuple[list[float], list[float]] = ([], [])
    with contextlib.closing(Peer(gguf, *case.peer_shape)) as peer:
        runners = (server, peer)
        for runner in runners:
            runner.generate([random_prompt(64)], 8)  # warm up
        for turn in range(rounds):
            prompts = [random_prompt(case.prompt_tokens) for _ in range(case.streams)]
            for side in (turn % 2, 1 - turn % 2):
                rates[side].append(rate(runners[side], case, prompts))
    ours, theirs = map(median, rates)
    ratios = [x / y for x, y in zip(*rates, strict=True)]
    figures = {"llmc": ours, "peer": theirs, "ratio": ours / theirs, "lowest": min(ratios), "highest": max(ratios)}
    return {name: round(value, 2) for name, value in figures.items()}


def run_step(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr.strip() or f"{command} failed")


def build(model: str, scheme: str, arch: str, output: Path) -> tuple[Path, Path]:
    """Returns llmc's library, which is always built anew, and the GGUF file. Weights are kept for the next run."""
    name = Path(model).name
    kind = scheme if scheme.isupper() else "Q4_0"
    folder, gguf = output / f"{name}-{scheme}", output / f"{name}-{kind}.gguf"
    source = [gguf] if scheme == kind else [model, "--quantization", scheme]
    print(f"building {folder}", file=sys.stderr)
    if not gguf.exists():  # in a process of its own, which keeps torch and its threads out of the race
        run_step(sys.executable, "-m", "benchmarks.cpu_gguf", model, gguf, kind)
    if not (folder / "weights.safetensors").exists():
        run_step(*LLMC, "convert_weight", *source, "-o", folder)
    run_step(*LLMC, "gen_config", *source, "-o", folder)
    run_step(*LLMC, "compile", folder, "--device", "cpu", "--arch", arch, "-o", folder / f"{arch}.so")
    return folder / f"{arch}.so", gguf


@contextlib.contextmanager
def serving(library: Path) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--device", "cpu", "--port", str(port), "--prefix-cache-mode", "disable"]
    options += ["--overrides", "max_num_sequence=8;max_total_seq_length=8192"]
    log, url = library.with_suffix(".log"), f"http://127.0.0.1:{port}"
    with log.open("w") as file:
        command = [*LLMC, "serve", str(library.parent), "--model-lib", str(library), *options]
        process = subprocess.Popen(command, stdout=file, stderr=file)
    try:
        while not is_healthy(url):
            if process.poll() is not None:
                raise SystemExit(f"the server did not start:\n{log.read_text()}")
            time.sleep(0.1)
        yield Server(url)
    finally:
        process.terminate()
        process.wait()


def memory(library: Path, gguf: Path) -> dict[str, float]:
    prompt, sizes = random_prompt(500), "max_num_sequence=1;max_total_seq_length=512"
    with served(library.parent, "--model-lib", library, "--device", "cpu", "--overrides", sizes) as server:
        server.post("/v1/completions", prompt=prompt, max_tokens=8)
        ours = memory_bytes(server.pid, "Pss")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        peer = process.submit(peer_memory, gguf, prompt).result()
    ratios = dict.fromkeys(("ratio", "lowest", "highest"), round(ours / peer, 2))
    return {"llmc": round(ours / 1e6), "peer": round(peer / 1e6), **ratios}


def peer_memory(gguf: Path, prompt: str) -> int:
    with contextlib.closing(Peer(gguf, 1, 512)) as peer:
        peer.generate([prompt], 8)
        return memory_bytes(os.getpid(), "Pss")


def is_healthy(url: str) -> bool:
    try:
        OPENER.open(f"{url}/health", timeout=30).close()
    except OSError:
        return False
    return True


def machine(arch: str) -> dict[str, object]:
    name = re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    peer = f"llama-cpp-python {llama_cpp.__version__}: {llama_cpp.llama_print_system_info().decode().strip()}"
    return {"cpu": name[1] if name else "unknown", "cores": len(os.sched_getaffinity(0)), "arch": arch, "peer": peer}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "models", nargs="*", default=MODELS, help="folders or Hub names of SmolLM2, or of Granite 3 with experts"
    )
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "memory"], default=["decode", "prefill", "batch8"])
    parser.add_argument("--quantization", default="q4f16_1")
    parser.add_argument("--arch", default="native", help="llmc's instruction set; the peer keeps its own")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("dist/bench"), help="where the models are kept")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    arch = choose_target("cpu", args.arch).arch
    built = {Path(model).name: build(model, args.quantization, arch, args.output) for model in args.models}
    print(f"{'model':32}{'case':10}{'llmc tok/s':>11}{'llama.cpp':>11}{'ratio':>8}   rounds")
    results: dict[str, dict[str, dict[str, float]]] = {name: {} for name in built}

    def report(name: str, case: str, row: dict[str, float]) -> None:
        results[name][case] = row
        rates = "{llmc:11.1f}{peer:11.1f}{ratio:7.2f}x   {lowest:.2f} to {highest:.2f}".format(**row)
        print(f"{name:32}{case:10}{rates}", flush=True)

    for name, (library, gguf) in built.items():
        if timed := [case for case in args.cases if case in CASES]:
            with serving(library) as server:
                for case in timed:
                    report(name, case, race(server, gguf, CASES[case], args.rounds))
        if "memory" in args.cases:
            report(name, "memory", memory(library, gguf))
    print(json.dumps({**machine(arch), "quantization": args.quantization, "rounds": args.rounds, "results": results}))


if __name__ == "__main__":
    main()
