"""What LoRA adapters cost: one batch on a base model, and the same batch spread over several adapters.

    python -m benchmarks.lora benchmarks/llama-3-8b --device cuda

Weights and adapters are random. The adapters change every matrix of every layer.
"""

import contextlib
import dataclasses
import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np

from llmc.adapters import ADAPTER_FILE, Factors, save_adapter
from llmc.config import ModelConfig
from llmc.offline import bench
from llmc.runtime.deploy import build_cache
from llmc.runtime.deploy.deployment import prepare
from llmc.runtime.engine.engine import Engine
from llmc.runtime.executor.executor import Executor
from llmc.runtime.messages.request import BASE_MODEL, AdapterRef
from llmc.runtime.messages.step import SamplingParams


def save_random_adapter(folder: Path, config: ModelConfig, rank: int) -> None:
    pool = np.random.default_rng(0).normal(0, 0.01, 1 << 16).astype(config.quantization.dtype)
    matrices = {}
    for spec in (spec for spec in config.architecture.weights() if spec.dense):
        segment = np.repeat(np.arange(len(spec.rows), dtype=np.uint8), [extent.length for extent in spec.rows])
        a, b = np.resize(pool, (len(spec.rows), rank, spec.shape[1])), np.resize(pool, (spec.shape[0], rank))
        matrices[spec.name] = Factors(a, b, segment)
    save_adapter(folder, matrices)


def rates(executor: Executor, batch: int, adapters: int, prompt_tokens: int, new_tokens: int) -> tuple[float, float]:
    """Tokens a second: of the prompts until each has its first token, and of decoding while the batch is whole."""
    engine, vocabulary = Engine(executor, prefix_cache=False), executor.deployment.config.tokenizer_size
    for request in bench.requests(batch, prompt_tokens, new_tokens, vocabulary, SamplingParams()):
        adapter = AdapterRef(request.id % adapters, b"") if adapters else BASE_MODEL
        engine.add(dataclasses.replace(request, adapter=adapter))
    began, whole = time.perf_counter(), []
    while engine.busy:
        output = engine.step()
        assert not output.failed, output.failed
        if len(output.tokens) == batch:
            whole.append(time.perf_counter())
    return batch * prompt_tokens / (whole[0] - began), batch * (len(whole) - 1) / (whole[-1] - whole[0])


@click.command(context_settings={"show_default": True})
@click.argument("model")
@click.option("--device", default="auto")
@click.option("--quantization", default="q4f16_1")
@click.option("--batch-sizes", default="16")
@click.option("--adapters", default=4)
@click.option("--rank", default=16)
@click.option("--prompt-tokens", default=512)
@click.option("--new-tokens", default=128)
def main(
    model: str, device: str, quantization: str, batch_sizes: str, adapters: int, rank: int, **lengths: int
) -> None:
    folder = build_cache.model_folder(model, quantization, weights=False)
    batches = [int(size) for size in batch_sizes.split(",")]
    sizes = {"max_num_sequence": max(batches), "max_total_seq_length": max(batches) * (sum(lengths.values()) + 32)}

    def deployment(overrides: dict[str, int]) -> Any:
        return prepare(folder, device=device, overrides=sizes | overrides, random_weights=True)

    with ThreadPoolExecutor() as threads:  # the two libraries are built at once
        deployments = list(threads.map(deployment, [{}, {"max_loras": adapters, "max_lora_rank": rank}]))
    with contextlib.ExitStack() as stack:
        base, adapted = (stack.enter_context(contextlib.closing(Executor(one))) for one in deployments)
        save_random_adapter(
            work := Path(stack.enter_context(tempfile.TemporaryDirectory())), base.deployment.config, rank
        )
        for slot in range(adapters):
            adapted.load_adapter(slot, work / ADAPTER_FILE)
        for batch in batches:
            turns = [(rates(base, batch, 0, **lengths), rates(adapted, batch, adapters, **lengths)) for _ in range(4)][
                1:
            ]
            for number, phase in enumerate(("prefill", "decode")):
                without, with_them = (statistics.median(turn[side][number] for turn in turns) for side in range(2))
                figures = {
                    "base": round(without, 1),
                    "adapters": round(with_them, 1),
                    "ratio": round(with_them / without, 3),
                }
                click.echo(json.dumps({"batch": batch, "phase": phase} | figures))


if __name__ == "__main__":
    main()
