"""How fast a GPU reads each imported format at batch 1, beside q4f16_1. The last line is JSON.

    python -m benchmarks.gpu_formats [--libraries FOLDER] [--compile-for ARCH] [--profile]

The model is Llama-3-8B's shape, with random weights. --compile-for only fills FOLDER.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.gpu_race import DECODE, PREFILL, SHAPE, gigabytes, last_line
from llmc.compiler.gen_config.config import read_config
from llmc.weight_format import FLOAT, FP8, NVFP4, MatrixFormat, WeightFormat

Q4_K, Q6_K = MatrixFormat.of_bits(4, zeros=True), MatrixFormat.of_bits(6, group=16)


def q4_k_m(layers: int) -> WeightFormat:
    """llama.cpp gives Q6_K to the head, and to `v` and `down` in the outer eighths of the layers and every third."""
    edge = layers // 8
    wider = (n for n in range(layers) if not edge <= n < layers - edge or (n - edge) % 3 == 2)
    matrices = {f"layers.{n}.{kind}": Q6_K for n in wider for kind in ("qkv.from2", "down")}
    return WeightFormat(name="gguf_q4_k_m", dtype="float16", default=Q4_K, matrices=matrices | {"head": Q6_K})


def as_published(name: str, format: MatrixFormat) -> WeightFormat:
    return WeightFormat(name=name, dtype="bfloat16", default=format, matrices=dict.fromkeys(("embed", "head"), FLOAT))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--libraries", type=Path, default=Path("dist/bench/formats"))
    parser.add_argument("--compile-for", metavar="ARCH")
    parser.add_argument("--profile", action="store_true", help="add each kernel's time to the JSON")
    arguments = parser.parse_args()
    config = read_config(str(SHAPE), "q4f16_1")
    formats = [config.quantization, q4_k_m(config.architecture.num_layers)]
    formats += [as_published("fp8", FP8), as_published("nvfp4", NVFP4)]

    def built(format: WeightFormat) -> Path:
        folder = arguments.libraries / format.name
        if arguments.compile_for or not (folder / "lib.so").exists():
            folder.mkdir(parents=True, exist_ok=True)
            config.model_copy(update={"quantization": format}).save(folder)
            options = ["--device", "cuda", "--arch", arguments.compile_for or "native", "-o", str(folder / "lib.so")]
            subprocess.run([sys.executable, "-m", "llmc", "compile", str(folder), *options], check=True)
        return folder

    with ThreadPoolExecutor() as pool:
        folders = list(pool.map(built, formats))
    if arguments.compile_for:
        return
    results = {}
    for folder in folders:
        options = ["--model-lib", str(folder / "lib.so"), "--random-weights", "--device", "cuda", "--batch-sizes", "1"]
        options += ["--rounds", "3", "--json", *["--profile"] * arguments.profile]
        result = results[folder.name] = last_line("llmc", "bench", str(folder), *options)["results"][0]
        read, ratio = gigabytes(result), gigabytes(result) / gigabytes(results["q4f16_1"])
        rates = f"{result[DECODE]:6.0f} tok/s{read:7.0f} GB/s{ratio:6.2f}x{result[PREFILL]:8.0f} tok/s of prefill"
        print(f"{folder.name:12}{rates}", flush=True)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
