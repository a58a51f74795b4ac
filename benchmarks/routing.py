"""Counts the distinct experts that a decode step touches, beside what even routing gives. The last line is JSON.

    python -m benchmarks.routing benchmarks/qwen3-30b-a3b --random-weights [--library LIB [--compile-for ARCH]]

Random weights that sent every token to the same few experts would flatter any timing made with them. The requests are
those of `llmc bench --url`. Each batch is generated, and then read again through a library that returns its routers'
logits. --compile-for only builds that library, for a GPU host without TVM's compiler.
"""

import argparse
import contextlib
import json
import random
import tempfile
from pathlib import Path

import numpy as np

from llmc.architecture import Experts
from llmc.config import ModelConfig
from llmc.offline.routing import ROUTER_LOGITS, chosen_experts, evenly_touched
from llmc.offline.windows import chunks
from llmc.offline.workloads import WORKLOADS
from llmc.runtime.deploy.build_cache import model_folder
from llmc.runtime.deploy.deployment import prepare
from llmc.runtime.engine.engine import Engine
from llmc.runtime.executor.executor import Executor
from llmc.runtime.messages.request import EngineRequest
from llmc.runtime.messages.step import SamplingParams
from llmc.targets import choose_target
from llmc.weights import StoredWeights

BATCHES = {1: "one", 16: "sixteen", 64: "crowd", 256: "crowd"}  # sequences, and the workload that they come from
SIZES = {"max_batch_size": 256, "prefill_chunk_size": 1024}


def generate(executor: Executor, batch: int, shorten: int) -> tuple[list[list[int]], int]:
    """Each sequence's tokens, and how many of them are its prompt."""
    workload, rng = WORKLOADS[BATCHES[batch]], random.Random(batch)
    prompt_tokens, new_tokens = (length // shorten for length in workload.lengths[0])
    ids = range(100, min(30000, executor.deployment.config.tokenizer_size))
    prompts = [rng.choices(ids, k=prompt_tokens) for _ in range(batch)]
    sampling = {"temperature": workload.temperature, "top_p": workload.top_p}
    requests = [EngineRequest(n, p, new_tokens, SamplingParams(seed=n, **sampling)) for n, p in enumerate(prompts)]
    answers = Engine(executor, prefix_cache=False).generate(requests)
    return [prompt + list(answers[number]) for number, prompt in enumerate(prompts)], prompt_tokens


def measure(executor: Executor, batch: int, shorten: int) -> dict[str, float]:
    deployment = executor.deployment
    arch = deployment.config.architecture
    layers = {n: spec for n in range(arch.num_layers) if isinstance(spec := arch.layer(n).feed_forward, Experts)}
    stored = (
        None if deployment.random_weights else StoredWeights(deployment.folder)
    )  # a random bias is the same for all
    texts, first = generate(executor, batch, shorten)
    steps = np.arange(len(texts[0]) - first)[:, None]
    touched = {number: np.zeros((len(steps), spec.count), bool) for number, spec in layers.items()}
    for text in texts:
        captured = [executor.capture([span]) for span in chunks(text, 0, len(text), executor.limits)]
        for number, spec in layers.items():
            logits = np.concatenate([chunk[ROUTER_LOGITS.format(number)] for chunk in captured])[first:]
            bias = stored[f"layers.{number}.score_bias.weight"] if stored and spec.score_bias else None
            touched[number][steps, chosen_experts(spec, logits, bias)] = True
    means = [marks.sum(1).mean() for marks in touched.values()]
    return {
        "touched": float(np.mean(means)),
        "even": float(np.mean([evenly_touched(spec.count, spec.top_k, batch) for spec in layers.values()])),
        "worst_layer": float(min(means)),
        # Experts that the last step read too may still be in the processor's cache.
        "new": float(np.mean([(marks[1:] & ~marks[:-1]).sum(1).mean() for marks in touched.values()])),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--quantization")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--device", default="cuda", choices=("cpu", "cuda"))
    parser.add_argument("--library", type=Path, help="It is built if it is not there.")
    parser.add_argument("--compile-for", metavar="ARCH")
    parser.add_argument("--batches", type=int, nargs="+", choices=BATCHES, default=list(BATCHES))
    parser.add_argument("--shorten", type=int, default=1, help="Divides the lengths of prompts and answers.")
    arguments = parser.parse_args()
    if arguments.compile_for and not arguments.library:
        parser.error("--compile-for needs --library")
    folder = model_folder(arguments.model, arguments.quantization, weights=not arguments.random_weights)
    with tempfile.TemporaryDirectory() as temporary:
        library = arguments.library or Path(temporary, "lib.so")
        if arguments.compile_for or not library.exists():
            from llmc.compiler.compile import compile_library

            target = choose_target(arguments.device, arguments.compile_for)
            compile_library(ModelConfig.load(folder), target, library, SIZES, capture=ROUTER_LOGITS.format("*"))
        if arguments.compile_for:
            return
        largest = max(arguments.batches)
        limits = {"max_num_sequence": largest, "max_total_seq_length": 2048 + largest * 1024 // arguments.shorten}
        options = {"device": arguments.device, "random_weights": arguments.random_weights, "overrides": limits}
        with contextlib.closing(Executor(prepare(folder, model_lib=library, **options))) as executor:
            print("sequences  experts a layer  even routing  worst layer  new since the last step")
            results = {}
            for batch in arguments.batches:
                results[batch] = row = measure(executor, batch, arguments.shorten)
                print("{:9}{touched:17.1f}{even:14.1f}{worst_layer:13.1f}{new:25.1f}".format(batch, **row), flush=True)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
