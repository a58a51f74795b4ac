"""`llmc plan`"""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING

import click

from llmc.cli.options import (
    ADDITIONAL_MODELS,
    DATA_PARALLEL_SIZE,
    DEVICE_MEMORY,
    MODE,
    OVERRIDES,
    QUANTIZATION,
    SPECULATIVE_MODE,
)
from llmc.cli.vllm.command import VllmCommand

if TYPE_CHECKING:
    from llmc.config import ModelConfig
    from llmc.metadata import Metadata

log = logging.getLogger(__name__)


def _converted_folder(model: str) -> Path | None:
    from llmc.config import CONFIG_FILE

    path = Path(model)
    return path.parent if path.name == CONFIG_FILE else path if (path / CONFIG_FILE).exists() else None


def _model_config(model: str, quantization: str | None, dtype: str | None = None) -> "ModelConfig":
    from llmc.compiler.gen_config.config import read_config
    from llmc.config import ModelConfig
    from llmc.runtime.deploy.deployment import check_dtype, check_quantization
    from llmc.runtime.deploy.origins import model_origin

    path = Path(model)
    if not _converted_folder(model):
        config = read_config(model, quantization or model_origin(model).default_scheme(dtype))
    else:
        check_quantization(path, config := ModelConfig.load(path), quantization)
    check_dtype(model, config, dtype)
    return config


def _check_draft(model: str, config: "ModelConfig", source: str, draft: "ModelConfig") -> None:
    """Only converted folders say how large the tokenizer is. A checkpoint's vocab_size may include padding."""
    from llmc.runtime.deploy.drafts import check_same_vocabulary

    folder, draft_folder = _converted_folder(model), _converted_folder(source)
    ours, theirs = config.architecture.vocab_size, draft.architecture.vocab_size
    if folder and draft_folder:
        check_same_vocabulary(folder, config, draft_folder, draft, source)
    elif ours != theirs:
        log.warning(
            f"Note: vocab_size is {theirs} in {source} and {ours} in the model. "
            "`llmc serve` will refuse the draft unless their tokenizers have the same tokens."
        )


def _plan_heads(source: str, config: "ModelConfig", model: "Metadata") -> "Metadata":
    """The library that `llmc serve` would build for Medusa heads."""
    from llmc.compiler.compile import plan_library
    from llmc.compiler.convert.heads.convert import heads_config
    from llmc.compiler.convert.heads.published import read_heads
    from llmc.heads import HeadsConfig
    from llmc.runtime.deploy.drafts import check_heads, scheme_like

    heads = HeadsConfig.find(Path(source).expanduser())
    heads = heads or heads_config(read_heads(source), scheme_like(config.quantization))
    check_heads(heads, config, source)
    return plan_library(heads, model.target, {"tensor_parallel_shards": model.size("tensor_parallel_shards")})[1]


@click.command("plan", cls=VllmCommand, short_help="Show the memory plan, for a device that you need not have.")
@click.argument("model")
@QUANTIZATION
@click.option("--device", help="cpu or cuda.  [default: cuda with --device-memory, otherwise this host's]")
@DEVICE_MEMORY
@MODE
@OVERRIDES
@DATA_PARALLEL_SIZE
@SPECULATIVE_MODE
@ADDITIONAL_MODELS
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON, in bytes for each shard.")
def command(
    model: str,
    quantization: str | None,
    device: str | None,
    device_memory: str | None,
    mode: str,
    overrides: str,
    speculative_mode: str,
    additional_models: str | None,
    as_json: bool,
    data_parallel_size: int,
    dtype: str | None,
) -> None:
    """Plan the memory that `llmc serve MODEL` would take. MODEL is a converted folder, a checkpoint, its config.json
    or a Hub name; no weights are read.

    \b
    Example:
      llmc plan config.json --quantization q4f16_1 --device-memory 24250MiB --mode server
    """
    from llmc.compiler.compile import plan_library
    from llmc.errors import LlmcError
    from llmc.metadata import OlderLibraryError, read_metadata
    from llmc.overrides import parse_overrides
    from llmc.runtime.deploy import deployment, planner
    from llmc.runtime.deploy.adapters import lora_overrides
    from llmc.runtime.deploy.drafts import additional_model
    from llmc.runtime.deploy.replicas import check_replicas
    from llmc.runtime.system import resources
    from llmc.targets import choose_target, cuda_gpus, parse_device

    given = parse_overrides(overrides, deployment.OVERRIDE_KEYS)
    given |= lora_overrides(given)
    engine_config = deployment.read_engine_config(mode, given, device_memory, speculative_mode)
    source, library = additional_model(speculative_mode, additional_models, engine_config.spec_draft_length)
    config = _model_config(model, quantization, dtype)
    draft = None
    if source and speculative_mode == "small_draft":
        draft = _model_config(source, None)
        _check_draft(model, config, source, draft)

    kind, gpus = parse_device(device or ("cuda" if device_memory else "auto"))
    check_replicas(data_parallel_size, 1, gpus)
    if len(gpus) > 1:  # as `llmc serve` has it
        given.setdefault("tensor_parallel_shards", len(gpus) // data_parallel_size)
    # Memory does not depend on which GPU it is.
    target = choose_target(kind, "sm_90" if kind == "cuda" else None)
    _, metadata = plan_library(config, target, deployment.compile_overrides(config, given))
    proposer, draft_sizes = None, deployment.DRAFT_SIZES
    try:
        proposer = read_metadata(library) if library else None
    except OlderLibraryError as older:  # `llmc serve` would build it again
        draft_sizes = older.recipe.overrides
    if not proposer and draft:
        _, proposer = plan_library(draft, metadata.target, deployment.compile_overrides(draft, draft_sizes))
    elif not proposer and speculative_mode == "medusa":
        proposer = _plan_heads(source or model, config, metadata)
    if engine_config.device_memory:
        total = engine_config.device_memory
    elif target.device == "cpu":
        total = resources.available_host_memory() // (metadata.size("tensor_parallel_shards") * data_parallel_size)
    elif max(gpus, default=0) < len(cuda_gpus()):
        total = min(cuda_gpus()[gpu].memory // max(1, gpus.count(gpu)) for gpu in gpus or (0,))
    else:
        raise LlmcError("that GPU is not on this host. Give its size with --device-memory, such as 24250MiB.")
    memory = resources.DeviceMemory(total, total, planner.estimated_overhead(metadata), False)
    plan = planner.make_plan(metadata, engine_config, memory, proposer)
    click.echo(json.dumps(plan.as_json(), indent=2) if as_json else plan.table())
