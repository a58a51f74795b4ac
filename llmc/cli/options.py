"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

MODE = click.option(
    "--mode",
    type=click.Choice(["local", "interactive", "server"]),
    default="local",
    show_default=True,
    help="Size the batch and cache for a few users, for one, or for as many as fit.",
)


def overrides_option(help: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Several of the flag add up, and of a key's values the last counts."""
    return click.option(
        "--overrides", multiple=True, default=[""], callback=lambda _ctx, _param, given: ";".join(given), help=help
    )


OVERRIDES = overrides_option(
    '"key=value;..." over gpu_memory_utilization, max_num_sequence, max_total_seq_length, prefill_chunk_size, '
    "context_window_size, tensor_parallel_shards, spec_draft_length, max_loras, max_lora_rank, "
    "kv_cache_dtype (fp8 or auto) and activation_dtype (int8 speeds up large steps on an H100 or H200)."
)
DEVICE_MEMORY = click.option("--device-memory", help="Take each rank's device to have this much, such as 24250MiB.")
QUANTIZATION = click.option("--quantization", "-q", help="The scheme for a checkpoint that is not converted yet.")
MODEL_LIB = click.option(
    "--model-lib", type=click.Path(path_type=Path), help="From llmc compile.  [default: built once]"
)
DEVICE = click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda, or GPUs such as cuda:0,1.")

DATA_PARALLEL_SIZE = click.option(
    "--data-parallel-size", "-dp", type=int, default=1, metavar="N", help="Replicas, each with its own shards."
)
LORA_MODULES = click.option(
    "--lora-modules", multiple=True, metavar="NAME=PATH...", help="PEFT adapters to serve too, by folder or Hub name."
)
PREFIX_CACHE_MODE = click.option(
    "--prefix-cache-mode",
    type=click.Choice(["radix", "disable"]),
    default="radix",
    help="Whether prompts that start alike share cache pages.",
)

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def together(*options: Decorator) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


SPECULATIVE_MODE = click.option(
    "--speculative-mode",
    type=click.Choice(["disable", "ngram", "small_draft", "medusa"]),
    default="disable",
    show_default=True,
    help="Propose draft tokens: from the text so far, with a smaller model, or with Medusa heads.",
)
ADDITIONAL_MODELS = click.option(
    "--additional-models", metavar="PATH[,LIB]", help="The smaller model or the heads, and their library if compiled."
)

# Each of these gives keyword arguments of `llmc.runtime.deploy.deployment.prepare`.
_library_flags = together(
    MODEL_LIB,
    DEVICE,
    OVERRIDES,
    QUANTIZATION,
    click.option("--random-weights", is_flag=True, help="Try the model's shape without its weights."),
    SPECULATIVE_MODE,
    ADDITIONAL_MODELS,
)
library_options = together(click.argument("model"), _library_flags)
model_flags = together(_library_flags, MODE, DEVICE_MEMORY)
model_options = together(click.argument("model"), model_flags)
host_options = together(
    click.option("--hosts", type=click.IntRange(1, 8), default=1, help="How many share the shards, the server's too."),
    click.option("--controller", metavar="ADDRESS:PORT", help="Where workers reach the server. Not authenticated."),
)
