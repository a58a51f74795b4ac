"""From what the user typed to a checked set of files and settings. Loads no TVM, so faults show at once."""

import contextlib
import functools
import logging
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from llmc.config import CONFIG_FILE, ModelConfig
from llmc.errors import LlmcError
from llmc.files import Frozen, parse
from llmc.heads import HeadsConfig
from llmc.metadata import COMPILE_KEYS, DTYPE_KEYS, SIZE_FIELDS, Metadata, OlderLibraryError, read_metadata
from llmc.overrides import parse_overrides
from llmc.quantization.schemes import describes
from llmc.runtime.deploy import adapters as lora
from llmc.runtime.deploy import build_cache, drafts, older_libraries
from llmc.runtime.deploy.adapters import Adapter
from llmc.runtime.deploy.buffers import DRAFT_CHUNK
from llmc.runtime.deploy.engine_config import EngineConfig
from llmc.runtime.deploy.library_checks import check_format, check_library, choose_gpus
from llmc.runtime.deploy.replicas import check_replicas
from llmc.runtime.deploy.weight_sources import check_weights
from llmc.runtime.system.resources import parse_size
from llmc.targets import choose_target, parse_device
from llmc.weights import WEIGHTS_FILE, StoredWeights

log = logging.getLogger(__name__)

_ENGINE_KEYS = ("gpu_memory_utilization", "max_num_sequence", "max_total_seq_length", "spec_draft_length")
OVERRIDE_KEYS = (*_ENGINE_KEYS, "max_loras", *COMPILE_KEYS)
DRAFT_SIZES = {"tensor_parallel_shards": 1, "prefill_chunk_size": DRAFT_CHUNK}


class Compiled(Frozen):
    """Converted weights, and a library for them."""

    folder: Path
    library: Path
    pins: dict[Path, Path] = Field(default_factory=dict)  # where to read a file as it was at the start; see pins.py
    weights_stamp: str = ""  # likewise from the start

    @functools.cached_property
    def metadata(self) -> Metadata:
        return read_metadata(self.pinned(self.library))

    def pinned(self, path: Path) -> Path:
        return self.pins.get(path, path)

    def stored_weights(self) -> StoredWeights:
        weights = StoredWeights(self.folder, self.pinned(self.folder / WEIGHTS_FILE))
        if self.weights_stamp not in ("", weights.stamp):
            raise LlmcError(f"{weights.path} has been overwritten since the start. Start llmc again to use it.")
        return weights


class Deployment(Compiled):
    name: str  # what the API calls the model, unless told otherwise
    config: ModelConfig
    gpus: tuple[int, ...]  # the GPU of each rank on this host; empty on the CPU
    engine_config: EngineConfig
    random_weights: bool = False
    replicas: int = 1  # engines on this host. Until replicas.py splits it, `gpus` has those of each in turn.
    hosts: int = 1
    controller: tuple[str, int] | None = None  # where the other hosts join
    heads: Compiled | None = None
    draft: "Deployment | None" = None  # runs whole, beside rank 0
    adapters: tuple[Adapter, ...] = ()  # those that it starts with, by slot

    @property
    def local_ranks(self) -> int:
        return self.metadata.size("tensor_parallel_shards") // self.hosts

    @property
    def proposer_metadata(self) -> Metadata | None:
        return proposer.metadata if (proposer := self.heads or self.draft) else None


def read_engine_config(
    mode: str, overrides: Mapping[str, Any], device_memory: str | None, speculative_mode: str = "disable"
) -> EngineConfig:
    fields = {key: value for key, value in overrides.items() if key in EngineConfig.model_fields}
    fields.setdefault("max_num_sequence", overrides.get("max_batch_size"))
    memory = parse_size(device_memory) if device_memory else None
    return parse(
        EngineConfig,
        {"mode": mode, "device_memory": memory, "speculative_mode": speculative_mode, **fields},
        "settings",
    )


def compile_overrides(config: ModelConfig, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """What a library must be built with to honour these run-time overrides."""
    sizes = {key: overrides[key] for key in SIZE_FIELDS if key in overrides}
    if (context := sizes.get("context_window_size", 0)) > config.context_window_size:
        log.warning("Note: a context of %d tokens is beyond the %d in its config.", context, config.context_window_size)
    if overrides.get("max_num_sequence", 0) > sizes.get("max_batch_size", config.max_batch_size):
        sizes["max_batch_size"] = overrides["max_num_sequence"]
    dtypes = {key: overrides[key] for key in DTYPE_KEYS if overrides.get(key, "auto") != "auto"}
    rank = {key: overrides[key] for key in ["max_lora_rank"] if key in overrides}
    return {key: value for key, value in sizes.items() if value != getattr(config, key)} | dtypes | rank


def check_quantization(folder: Path, config: ModelConfig, quantization: str | None) -> None:
    if quantization and not describes(quantization, config.quantization):
        raise LlmcError(f"{folder} is in {config.quantization.name}, not {quantization}. Leave out --quantization.")


def check_dtype(model: str | Path, config: ModelConfig, dtype: str | None) -> None:
    if dtype not in (None, (format := config.quantization).dtype):
        raise LlmcError(f"{model} is in {format.name}, which computes in {format.dtype}. Leave out --dtype {dtype}.")


def prepare(
    model: str | Path,
    *,
    model_lib: str | Path | None = None,
    device: str = "auto",
    mode: str = "local",
    overrides: str | Mapping[str, Any] | None = "",
    quantization: str | None = None,
    random_weights: bool = False,
    device_memory: str | None = None,
    dtype: str | None = None,
    data_parallel_size: int = 1,
    hosts: int = 1,
    controller: str | None = None,
    speculative_mode: str = "disable",
    additional_models: str | Path | None = None,
    lora_modules: lora.Named | None = None,
    allow_lora_updates: bool = False,
    generating: bool = False,
) -> Deployment:
    """`model` is a converted folder, a checkpoint or a Hub name. What is missing is built once, into the cache.

    `dtype` is the float type that it must compute in; a 16-bit checkpoint with no scheme then stays unquantized.
    `generating` refuses a model that embeds or reranks.
    """
    given = parse_overrides(overrides, OVERRIDE_KEYS)
    engine_config, (kind, gpus) = read_engine_config(mode, given, device_memory, speculative_mode), parse_device(device)
    proposer, proposer_lib = drafts.additional_model(
        speculative_mode, additional_models, engine_config.spec_draft_length
    )
    address, sources = _controller_address(controller, hosts), lora.named_sources(lora_modules)
    check_replicas(data_parallel_size, hosts, gpus)
    if model_lib:  # a file that is no library is better found before a download than after
        with contextlib.suppress(OlderLibraryError):
            read_metadata(Path(model_lib))
    folder = build_cache.model_folder(
        str(model), quantization, not random_weights, Path(model_lib) if model_lib else None, dtype
    )
    _refuse_heads(folder, model)
    config = ModelConfig.load(folder)
    weights = None if random_weights else StoredWeights(folder)
    if config.pooling and (speculative_mode != "disable" or generating):
        raise LlmcError(f"{model} generates no text, which this needs. It can {config.pooling.task}: use `llmc serve`.")
    check_quantization(folder, config, quantization)
    check_dtype(model, config, dtype)
    if weights:
        check_format(folder, config.quantization, weights.format)
        if config.architecture.tied_embeddings and weights.has_head:
            raise LlmcError(
                f"the weights in {folder} have a head, and the config has none. Run `llmc gen_config` again."
            )
    adapters = tuple(lora.prepare_adapter(name, source, folder) for name, source in sources.items())
    given |= lora.lora_overrides(given, adapters, allow_lora_updates)
    engine_config = engine_config.model_copy(update={"max_loras": given.get("max_loras", 0)})

    if model_lib:
        library = older_libraries.runnable(Path(model_lib), folder, config)
    else:
        if len(gpus) > 1:
            given.setdefault("tensor_parallel_shards", len(gpus) // data_parallel_size * hosts)
        library = build_cache.library(folder, config, choose_target(device), compile_overrides(config, given))
    metadata = read_metadata(library)
    check_library(library, metadata, config, given, kind)
    lora.check_room(library, metadata, given.get("max_lora_rank", 0))
    if (shards := metadata.size("tensor_parallel_shards")) % hosts:
        raise LlmcError(f"{hosts} hosts cannot share {shards} shard(s). Set tensor_parallel_shards to a multiple.")
    if weights:
        check_weights(metadata, weights)
    deployment = Deployment(
        name=str(model),
        folder=folder.absolute(),
        config=config,
        library=library.absolute(),
        gpus=choose_gpus(library, metadata, gpus, shards // hosts, data_parallel_size),
        engine_config=engine_config,
        random_weights=random_weights,
        replicas=data_parallel_size,
        hosts=hosts,
        controller=address,
        adapters=adapters,
    )
    if speculative_mode == "medusa":
        heads = drafts.prepare_heads(proposer or str(model), proposer_lib, config, metadata, random_weights)
        return deployment.model_copy(update={"heads": Compiled(folder=heads[0], library=heads[1])})
    if proposer:
        return deployment.model_copy(update={"draft": _prepare_draft(deployment, proposer, proposer_lib)})
    return deployment


def _refuse_heads(folder: Path, model: str | Path) -> None:
    if not (folder / CONFIG_FILE).exists() and HeadsConfig.find(folder):
        raise LlmcError(
            f"{model} holds Medusa heads, not a model. Give them as --speculative-mode medusa --additional-models PATH."
        )


def _prepare_draft(main: Deployment, model: str, library: Path | None) -> Deployment:
    folder = build_cache.model_folder(model, None, not main.random_weights, library)
    _refuse_heads(folder, model)
    config = ModelConfig.load(folder)
    if config.architecture.has_state:
        raise LlmcError(
            f"{model} has recurrent layers, so it cannot be a draft model: its state cannot take wrong tokens back. "
            "Use one with only attention, or --speculative-mode ngram."
        )
    drafts.check_same_vocabulary(main.folder, main.config, folder, config, model)
    device = f"cuda:{main.gpus[0]}" if main.gpus else "cpu"
    sizes = {"tensor_parallel_shards": 1} if library else DRAFT_SIZES
    return prepare(
        folder, model_lib=library, device=device, overrides=sizes, random_weights=main.random_weights, generating=True
    )


def _controller_address(text: str | None, hosts: int) -> tuple[str, int] | None:
    if (hosts > 1) != bool(text):
        raise LlmcError("--hosts above 1 and --controller ADDRESS:PORT go together.")
    if not text:
        return None
    name, _, port = text.rpartition(":")
    if not (name and port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        raise LlmcError(f"--controller takes ADDRESS:PORT, such as 10.0.0.1:9400, not {text!r}.")
    try:
        return socket.gethostbyname(name), int(port)
    except (OSError, UnicodeError) as error:
        raise LlmcError(f"--controller: {name!r} is not an IPv4 address or the name of one.") from error
