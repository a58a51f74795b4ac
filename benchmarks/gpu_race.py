"""Races llmc against PyTorch on one GPU, at the shape of Llama-3-8B with random weights. The last line is JSON.

    python -m benchmarks.gpu_race [--libraries FOLDER [--compile-for ARCH]]

For a GPU host that cannot compile, --compile-for fills FOLDER on another host, and runs nothing.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from llmc.runtime.deploy.build_cache import model_folder

SHAPE = Path(__file__).parent / "llama-3-8b"
MODELS = {scheme: (SHAPE, scheme) for scheme in ("q4f16_1", "q4f16_cal", "q0bf16")}
MODELS["awq"] = (SHAPE.with_name("llama-3-8b-awq"), "")
DECODE, PREFILL = "decode_tokens_per_second", "prefill_tokens_per_second"


def last_line(*arguments: str) -> Any:
    output = subprocess.run([sys.executable, "-m", *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def gigabytes(result: dict[str, float]) -> float:
    return result[DECODE] * result["bytes_per_step"] / 1e9


def compile_libraries(libraries: Path, arch: str) -> None:
    for name, (shape, scheme) in MODELS.items():
        folder, output = model_folder(str(shape), scheme, weights=False), libraries / f"{name}.so"
        arguments = [str(folder), "--device", "cuda", "--arch", arch, "-o", str(output)]
        subprocess.run([sys.executable, "-m", "llmc", "compile", *arguments], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--libraries", type=Path)
    parser.add_argument("--compile-for", metavar="ARCH")
    arguments = parser.parse_args()
    libraries = arguments.libraries
    if arguments.compile_for:
        return compile_libraries(libraries or parser.error("--compile-for needs --libraries"), arguments.compile_for)

    def bench(name: str, options: str) -> list[dict[str, float]]:
        shape, scheme = MODELS[name]
        model = [str(shape), "--random-weights", "--device", "cuda"]
        model += ["--quantization", scheme] if scheme else []
        model += ["--model-lib", str(libraries / f"{name}.so")] if libraries else []
        results = last_line("llmc", "bench", *model, "--json", *options.split())["results"]
        print(name, options, [round(result[DECODE] or result[PREFILL]) for result in results], flush=True)
        return results

    one, eight, sixteen, many = bench("q4f16_1", "--batch-sizes 1,8,16,64")
    (sampled,) = bench("q4f16_1", "--batch-sizes 64 --temperature 0.8 --top-p 0.95")
    (prefill,) = bench("q4f16_1", "--batch-sizes 1 --prompt-tokens 2048 --new-tokens 1")
    (long,) = bench("q4f16_1", "--batch-sizes 1 --prompt-tokens 8192")
    (dense,) = bench("q0bf16", "--batch-sizes 1")
    (calibrated,) = bench("q4f16_cal", "--batch-sizes 1")
    (awq,) = bench("awq", "--batch-sizes 1")
    peer = last_line("benchmarks.gpu_peer")

    rows = {  # llmc's rate, and what it is compared with
        "q4f16_1 decode, batch 1": (one[DECODE], "PyTorch int4", peer["int4_decode_b1"]),
        "q4f16_1 decode, batch 16": (sixteen[DECODE], "PyTorch bf16", peer["bf16_decode_b16"]),
        "q4f16_1 decode, batch 64": (many[DECODE], "PyTorch bf16", peer["bf16_decode_b64"]),
        "q4f16_1 prefill, 2048 tokens": (prefill[PREFILL], "PyTorch bf16", peer["bf16_prefill"]),
        "q0bf16 decode, batch 1": (dense[DECODE], "PyTorch bf16", peer["bf16_decode_b1"]),
        "q4f16_1 decode, batch 8": (eight[DECODE], "llmc batch 1", one[DECODE]),
        "q4f16_1 decode, batch 64, top-p": (sampled[DECODE], "llmc greedy", many[DECODE]),
        "q4f16_1 decode, context 8192": (long[DECODE], "llmc at 512", one[DECODE]),
        "q4f16_cal decode, batch 1, GB/s": (gigabytes(calibrated), "q4f16_1", gigabytes(one)),
        "AWQ decode, batch 1, GB/s": (gigabytes(awq), "q4f16_1", gigabytes(one)),
    }
    print(f"{peer['device']}, tokens a second; batch 1 is at {one['bandwidth_share']:.0%} of the memory floor")
    for name, (ours, against, theirs) in rows.items():
        print(f"{name:34}{ours:9,.0f}   {against:14}{theirs:9,.0f}{ours / theirs:7.2f}x")
    results = {
        name: {"llmc": ours, "against": against, "peer": theirs} for name, (ours, against, theirs) in rows.items()
    }
    print(json.dumps({"device": peer["device"], "bandwidth_share": one["bandwidth_share"], "results": results}))


if __name__ == "__main__":
    main()
