"""`llmc bench`"""

import contextlib
import dataclasses
import json
from collections.abc import Iterable
from typing import Any

import click
from click.core import ParameterSource

from llmc.cli import bench_url
from llmc.cli.options import model_flags
from llmc.errors import LlmcError
from llmc.offline.workloads import WORKLOADS, Workload

COUNT = click.IntRange(min=1)


def _counts(context: click.Context, option: click.Parameter, text: str) -> list[int]:
    return [COUNT(part, option, context) for part in text.split(",")]


def _workloads(context: click.Context, option: click.Parameter, text: str | None) -> list[str]:
    return [click.Choice(WORKLOADS)(part.strip(), option, context) for part in text.split(",")] if text else []


def _refuse_given(names: Iterable[str], reason: str) -> None:
    context = click.get_current_context()
    for name in names:
        if context.get_parameter_source(name) == ParameterSource.COMMANDLINE:
            raise LlmcError(f"--{name.replace('_', '-')} {reason}. Leave it out.")


@click.command("bench", short_help="Measure speed through the engine, or any OpenAI-compatible server's over HTTP.")
@click.argument("model", required=False)
@model_flags
@click.option("--url", help="Time the server at this address, such as http://127.0.0.1:8000. MODEL is then its name.")
@click.option("--workloads", callback=_workloads, help=f"With --url, some of {', '.join(WORKLOADS)}, between commas.")
@click.option("--api-key", help="With --url, the server's key.")
@click.option(
    "--vocab-size", default=30000, show_default=True, type=COUNT, help="With --url, prompts' ids are below it."
)
@click.option("--batch-sizes", default="1,8", show_default=True, callback=_counts, help="Sequences at once.")
@click.option("--prompt-tokens", default=512, show_default=True, type=COUNT)
@click.option("--new-tokens", default=64, show_default=True, type=COUNT, help="1 measures prefill alone.")
@click.option("--temperature", default=0.0, show_default=True, type=click.FloatRange(0, 2))
@click.option("--top-p", default=1.0, show_default=True, type=click.FloatRange(0, 1))
@click.option("--rounds", default=5, show_default=True, type=COUNT)
@click.option("--profile", is_flag=True, help="Add each kernel's time in one prefill and one decode step.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
def command(
    url: str | None,
    workloads: list[str],
    api_key: str | None,
    vocab_size: int,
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

    With --url, time a running server instead: on named workloads, or with --batch-sizes as its numbers of clients.

    \b
    Example:
      llmc bench dist/smol --model-lib dist/smol/lib.so --batch-sizes 1,8 --profile
      llmc bench --url http://127.0.0.1:8000 --workloads one,chat
    """
    if url:
        _refuse_given(["profile", *(name for name in model if name != "model")], "is for a model, and not for --url")
        if workloads:
            _refuse_given(
                ["batch_sizes", "prompt_tokens", "new_tokens", "temperature", "top_p"], "is fixed by --workloads"
            )
        loads = {name: WORKLOADS[name] for name in workloads} or {
            f"batch {size}": Workload(size, [(prompt_tokens, new_tokens)] * size, temperature, top_p)
            for size in batch_sizes
        }
        return bench_url.run(url, model["model"], api_key, loads, rounds, vocab_size, as_json)
    _refuse_given(["workloads", "api_key", "vocab_size"], "needs --url")
    if not model["model"]:
        raise click.UsageError("Give MODEL, or a server's address with --url.")

    from llmc.offline import bench
    from llmc.overrides import parse_overrides
    from llmc.runtime.deploy.deployment import OVERRIDE_KEYS, prepare
    from llmc.runtime.executor.executor import Executor
    from llmc.runtime.messages.step import PAGE_TOKENS, SamplingParams

    largest = max(batch_sizes)
    longest = prompt_tokens + bench.most_new_tokens(largest, prompt_tokens, new_tokens)
    sizes = {"max_num_sequence": largest, "max_total_seq_length": largest * (longest + PAGE_TOKENS)}
    model["overrides"] = sizes | parse_overrides(model["overrides"], OVERRIDE_KEYS)
    deployment = prepare(**model, generating=True)
    sampling, vocabulary = SamplingParams(temperature=temperature, top_p=top_p), deployment.config.tokenizer_size
    with contextlib.closing(Executor(deployment)) as executor:
        bench.check_room(executor.limits, largest, prompt_tokens, new_tokens)
        results = []
        for size in batch_sizes:
            timing = bench.measure(executor, vocabulary, size, prompt_tokens, new_tokens, sampling, rounds)
            read = bench.decode_bytes(
                deployment.metadata, deployment.config.architecture, size, prompt_tokens + new_tokens // 2
            )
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
