"""Serves Llama-3-8B's shape with random weights on one GPU, and times it over HTTP. The last line is JSON.

    python -m benchmarks.serving_race [--peer vllm=http://127.0.0.1:9001] [--model-lib LIB]

Start each peer beforehand on the same shape and GPU, with 256 sequences and 20 GB of cache. The servers take turns.
A vLLM with dummy weights needs benchmarks/vllm_weights.py, or it multiplies zeros and so gets a higher clock.
"""

import argparse
import json
import socket
import subprocess
import sys
import time

from benchmarks.gpu_race import SHAPE, last_line
from llmc.offline.workloads import WORKLOADS

LIMITS = "max_num_sequence=256;max_total_seq_length=152576"  # 20 GB, at 131,072 bytes a token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=URL")
    parser.add_argument("--model", default=str(SHAPE))
    parser.add_argument("--quantization", default="q4f16_1")
    parser.add_argument("--overrides", default="", help="further ones, such as activation_dtype=int8")
    parser.add_argument("--model-lib", help="compiled with --overrides max_batch_size=256")
    parser.add_argument("--workloads", default=",".join(WORKLOADS))
    parser.add_argument("--rounds", default="3")
    arguments = parser.parse_args()

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve = ["serve", arguments.model, "--random-weights", "--device", "cuda", "--mode", "server", "--port", str(port)]
    serve += ["--quantization", arguments.quantization, "--log-level", "warning"]
    serve += ["--overrides", LIMITS, "--overrides", arguments.overrides]
    serve += ["--model-lib", arguments.model_lib] if arguments.model_lib else []
    urls = {"llmc": f"http://127.0.0.1:{port}"} | dict(peer.split("=", 1) for peer in arguments.peer)
    results: dict[str, dict] = {name: {} for name in urls}
    with subprocess.Popen([sys.executable, "-m", "llmc", *serve]) as server:
        try:
            wait_until_open(server, port)
            for workload in arguments.workloads.split(","):
                for name, url in urls.items():
                    flags = ["--url", url, "--workloads", workload, "--rounds", arguments.rounds, "--json"]
                    result = results[name][workload] = last_line("llmc", "bench", *flags)["results"][workload]
                    rate, first = result["tokens_per_second"], result["first_token_ms"]["p50"]
                    print(f"{workload:9}{name:10}{rate:9,.0f} tok/s, first token after {first:,.0f} ms", flush=True)
        finally:
            server.terminate()
    print(json.dumps(results))


def wait_until_open(server: "subprocess.Popen[bytes]", port: int) -> None:
    while server.poll() is None:
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)
    raise SystemExit("llmc did not start")


if __name__ == "__main__":
    main()
