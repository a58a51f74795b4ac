import contextlib
import dataclasses
import json
from typing import Any

import click

from llmc.cli.options import model_options

COUNT = click.IntRange(min=1)


def _counts(context: click.Context, option: click.Parameter, text: str) -> list[int]:
    return [COUNT(part, option, context) for part in text.split(",")]


@click.command("bench", short_help="Measure prefill and decode speed through the engine.")
@model_options
@click.option("--batch-sizes", default="1,8", show_default=True, callback=_counts, help="Sequences at once.")
@click.option("--prompt-tokens", default=512, show_default=True, type=COUNT)
@click.option("--new-tokens", default=64, show_default=True, type=COUNT, help="1 measures prefill alone.")
@click.option("--temperature", default=0.0, show_default=True, type=click.FloatRange(0, 2))
@click.option("--top-p", default=1.0, show_default=True, type=click.FloatRange(0, 1))
@click.option("--rounds", default=5, show_default=True, type=COUNT)
@click.option("--profile", is_flag=True, help="Add each kernel's time in one prefill and one decode step.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
def command(
    batch_sizes: list[int],
    prompt_tokens: int,
    new_tokens: int,
    temperature: float,
    top_p: float,
    rounds: int,
    profile: bool,
    as_json: bool,
    **model: Any,
) -> None:
    """Time MODEL on random prompts. The batch and the cache are sized for the run.

    \b
    Example:
      llmc bench dist/smol --model-lib dist/smol/lib.so --batch-sizes 1,8 --profile
    """
    from llmc.offline import bench
    from llmc.overrides import parse_overrides
    from llmc.runtime.deploy.deployment import OVERRIDE_KEYS, prepare
    from llmc.runtime.executor.executor import Executor
    from llmc.runtime.messages.step import PAGE_TOKENS, SamplingParams

    largest = max(batch_sizes)
    longest = prompt_tokens + bench.most_new_tokens(largest, prompt_tokens, new_tokens)
    sizes = {"max_num_sequence": largest, "max_total_seq_length": largest * (longest + PAGE_TOKENS)}
    model["overrides"] = sizes | parse_overrides(model["overrides"], OVERRIDE_KEYS)
    deployment = prepare(**model)
    sampling, vocabulary = SamplingParams(temperature=temperature, top_p=top_p), deployment.config.tokenizer_size
    with contextlib.closing(Executor(deployment)) as executor:
        bench.check_room(executor.limits, largest, prompt_tokens, new_tokens)
        results = []
        for size in batch_sizes:
            timing = bench.measure(executor, vocabulary, size, prompt_tokens, new_tokens, sampling, rounds)
            read = bench.decode_bytes(deployment.metadata, size, prompt_tokens + new_tokens // 2)
            results.append(dataclasses.asdict(timing) | {"bytes_per_step": read})
            if profile:
                results[-1]["profile_ms"] = bench.profile(executor, size, prompt_tokens, sampling)
        bandwidth = executor.bandwidth()
    for result in results:
        steps_per_second = result["decode_tokens_per_second"] / result["batch"] / result["tokens_per_step"]
        result["bandwidth_share"] = result["bytes_per_step"] * steps_per_second / bandwidth
    target = deployment.metadata.target
    summary = {
        "device": target.device,
        "arch": target.arch,
        "speculative_mode": deployment.engine_config.speculative_mode,
        "bandwidth_bytes_per_second": bandwidth,
        "results": results,
    }
    click.echo(json.dumps(summary) if as_json else _table(summary))


def _table(summary: dict[str, Any]) -> str:
    lines = [
        f"{summary['arch']}, memory bandwidth {summary['bandwidth_bytes_per_second'] / 1e9:.0f} GB/s",
        "batch  prefill tok/s  decode tok/s  first token ms (p99)  per token ms (p99)  of bandwidth",
    ]
    row = (
        "{batch:5}  {prefill_tokens_per_second:13,.0f}  {decode_tokens_per_second:12,.1f}  {first_token_ms:11.1f} "
        "{first_token_p99_ms:8.1f}  {per_token_ms:10.2f} {per_token_p99_ms:7.2f}  {bandwidth_share:12.0%}"
    )
    if summary["speculative_mode"] != "disable":
        lines[-1], row = lines[-1] + "  tokens a step", row + "  {tokens_per_step:13.2f}"
    lines += [row.format(**result) for result in summary["results"]]
    for result in summary["results"]:
        for phase, kernels in result.get("profile_ms", {}).items():
            lines.append(f"\nOne {phase} step, " + ("one prompt" if phase == "prefill" else f"batch {result['batch']}"))
            lines += [f"  {name:28}{ms:9.3f} ms{ms / sum(kernels.values()):6.0%}" for name, ms in kernels.items()]
    return "\n".join(lines)
