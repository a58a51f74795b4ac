"""The memory plan: everything that a rank will ever allocate, and the cache that fits beside it."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pydantic import Field

from llmc.abi import SAMPLED_TOKEN
from llmc.errors import LlmcError
from llmc.files import Frozen
from llmc.metadata import ALIGNMENT, ITEM_BYTES, Metadata, round_up
from llmc.runtime.deploy.cache_sizes import CacheSizes
from llmc.runtime.messages import packing
from llmc.runtime.messages.step import (
    ADAPTIVE_DRAFT_TOKENS,
    DRAFT_LAG,
    MAX_DRAFTING_SEQUENCES,
    MAX_TREE_TOKENS,
    PAGE_TOKENS,
    TILE_SLOTS,
    EngineLimits,
    WindowPool,
    pages_for,
)
from llmc.runtime.system.resources import MIB, DeviceMemory

Mode = Literal["local", "interactive", "server"]
SpeculativeMode = Literal["disable", "ngram", "small_draft", "medusa"]
LOCAL_SEQUENCES, LOCAL_TOKENS = 4, 8192
DRAFT_CHUNK = 256  # a draft model reads so many tokens between two steps, at most

# What the driver takes on top of our allocations, rounded up from Hopper GPUs under CUDA 13.0.
CONTEXT_BYTES = 640 * MIB  # with cuBLAS's handle
SECOND_LIBRARY_BYTES = 96 * MIB  # its kernels and its own cuBLAS handle
NCCL_BYTES = 512 * MIB
LATE_KERNEL_BYTES = 64 * MIB  # kernels, cuBLAS's above all, are loaded when first used
GRAPH_BYTES_PER_LAYER = 48 << 10
SHARDED_GRAPH_BYTES_PER_LAYER = 320 << 10  # NCCL keeps memory for each call that a graph holds
ALLOCATION_BYTES = 2 * MIB  # both CUDA and huge pages hand memory out in these


class EngineConfig(Frozen):
    """What the user asked for. None leaves the choice to the mode."""

    mode: Mode = "local"
    gpu_memory_utilization: float = 0.85
    device_memory: int | None = None
    max_num_sequence: int | None = None
    max_total_seq_length: int | None = None
    prefill_chunk_size: int | None = None
    context_window_size: int | None = None
    speculative_mode: SpeculativeMode = "disable"
    spec_draft_length: int = Field(default=0, lt=MAX_TREE_TOKENS)  # 0 lets it adapt

    @property
    def draft_tokens(self) -> int:
        """The most for one sequence in a step."""
        return 0 if self.speculative_mode == "disable" else self.spec_draft_length or ADAPTIVE_DRAFT_TOKENS

    @property
    def spare_indices(self) -> int:
        return 0 if self.speculative_mode == "disable" else packing.SPARE_INDICES


class Buffers(NamedTuple):
    """The bytes of a rank's buffers besides weights and cache. The worker allocates exactly these."""

    workspace: int
    scratch: int
    inputs: int
    samples: int
    counts: int
    last_tokens: int
    pixels: int = 0  # these three are a vision encoder's
    encoder_cache: int = 0
    embeddings: int = 0


def scratch_size(metadata: Metadata) -> int:
    """For the kernels, and for the weights to pass through as they load."""
    widest_strip = max(parameter.shape[1] for parameter in metadata.parameters if parameter.kind == "matrix")
    return round_up(max(metadata.scratch_bytes, widest_strip + 3 * ALIGNMENT), ALIGNMENT)


def draft_limits(draft: Metadata, limits: EngineLimits) -> EngineLimits:
    """A draft model has a page for each of the model's."""
    chunk = min(DRAFT_CHUNK, draft.size("prefill_chunk_size"))
    sequences = min(limits.max_num_sequence, MAX_DRAFTING_SEQUENCES, draft.size("max_batch_size"), chunk)
    context = min(limits.context_window_size, draft.size("context_window_size"))
    pools = tuple(WindowPool(group.window, limits.pages) for group in draft.cache_groups if group.kind == "window")
    return EngineLimits(limits.pages, sequences, chunk, context, window_pools=pools)


def buffer_sizes(metadata: Metadata, limits: EngineLimits, spare_indices: int = 0) -> Buffers:
    seq_indices = limits.max_num_sequence + spare_indices
    sizes = Buffers(
        workspace=metadata.workspace_bytes + metadata.logits_bytes,
        scratch=scratch_size(metadata),
        inputs=4 * packing.most_words(limits, metadata.logit_stride, spare_indices),
        samples=SAMPLED_TOKEN.struct.size * limits.prefill_chunk_size,
        counts=4 * seq_indices * metadata.logit_stride,
        last_tokens=4 * seq_indices,
    )
    if limits.tile_slots and (encoder := metadata.encoder):
        sizes = sizes._replace(
            workspace=sizes.workspace + encoder.workspace_bytes,
            pixels=3 * encoder.tile_size**2,
            encoder_cache=math.prod(encoder.cache_shape) * ITEM_BYTES[metadata.dtype],
            embeddings=4 * limits.tile_slots * encoder.tile_tokens * metadata.hidden_size,
        )
    return Buffers(*(round_up(size, ALIGNMENT) for size in sizes))


class Line(NamedTuple):
    name: str
    nbytes: int
    estimate: bool = False


class _Pool(NamedTuple):
    name: str
    pages: int
    page_bytes: int


@dataclass(frozen=True)
class Plan:
    metadata: Metadata
    engine_config: EngineConfig
    memory: DeviceMemory
    limits: EngineLimits
    fixed: tuple[Line, ...]  # all but the cache
    cache: CacheSizes

    @property
    def budget(self) -> int:
        return _budget(self.memory, self.engine_config)

    @property
    def lines(self) -> tuple[Line, ...]:
        return (*self.fixed, *(Line(pool.name, pool.pages * pool.page_bytes) for pool in self._pools))

    @property
    def _pools(self) -> list[_Pool]:
        windows = zip(self.cache.windows, self.limits.window_pools, strict=True)
        return [
            _Pool("KV cache", self.limits.pages, self.cache.page_bytes),
            *(_Pool(f"KV cache, window {pool.window}", pool.pages, group.page_bytes) for group, pool in windows),
        ]

    @property
    def total(self) -> int:
        return sum(line.nbytes for line in self.lines)

    def as_json(self) -> dict[str, Any]:
        """Sizes are bytes, and per shard."""
        return {
            "device": self.metadata.target.device,
            "tensor_parallel_shards": self.metadata.size("tensor_parallel_shards"),
            "device_bytes": self.memory.total,
            "budget_bytes": self.budget,
            "total_bytes": self.total,
            "lines": [{"name": name, "bytes": nbytes, "estimate": estimate} for name, nbytes, estimate in self.lines],
            "kv_cache_tokens": self.limits.pages * PAGE_TOKENS,
            "kv_bytes_per_token": self.cache.page_bytes // PAGE_TOKENS,
            "kv_windows": [
                {
                    "window": pool.window,
                    "tokens": pool.pages * PAGE_TOKENS,
                    "bytes_per_token": group.page_bytes // PAGE_TOKENS,
                }
                for group, pool in zip(self.cache.windows, self.limits.window_pools, strict=True)
            ],
            "full_context_sequences": self.cache.whole_contexts(self.limits),
            "kv_cache_dtype": self.metadata.cache_groups[0].dtype,
            "padding_share": round(self.metadata.padding_share, 4),
            "max_num_sequence": self.limits.max_num_sequence,
            "prefill_chunk_size": self.limits.prefill_chunk_size,
            "context_window_size": self.limits.context_window_size,
        }

    def table(self) -> str:
        metadata, limits, engine_config = self.metadata, self.limits, self.engine_config
        shards = metadata.size("tensor_parallel_shards")
        each = f", for each of {shards} shards" if shards > 1 else ""
        basis = f"{engine_config.gpu_memory_utilization:g} of {self.memory.total / MIB:,.0f} MiB"
        if self.budget == self.memory.free:
            basis = f"all that is free, less than {basis}"
        dtype = metadata.cache_groups[0].dtype
        notes = {
            **{
                name: f"{pages * PAGE_TOKENS:,} tokens at {nbytes // PAGE_TOKENS:,} bytes ({dtype})"
                for name, pages, nbytes in self._pools
            },
            "weights": f"{metadata.padding_share:.1%} is padding and copies" if metadata.padding_share > 0.001 else "",
            "budget": basis,
        }
        rows = [
            f"  {name:<24}{nbytes / MIB:>11,.1f} MiB  {'estimate' if estimate else notes.get(name, '')}".rstrip()
            for name, nbytes, estimate in (*self.lines, Line("total", self.total), Line("budget", self.budget))
        ]
        heading = f"Memory plan on {metadata.target.device} ({metadata.target.arch}){each}, mode {engine_config.mode}"
        settings = (
            f"  max_num_sequence {limits.max_num_sequence}, prefill_chunk_size {limits.prefill_chunk_size}, "
            f"context_window_size {limits.context_window_size}"
        )
        if self.cache.windows:
            settings += f"\n  The cache holds {self.cache.whole_contexts(limits)} sequence(s) as long as the context."
        return "\n".join((heading, *rows, settings))


def estimated_overhead(metadata: Metadata) -> int:
    """What a rank takes by starting, where it cannot be measured."""
    if metadata.target.device == "cpu":
        return 100 * MIB
    return CONTEXT_BYTES + (NCCL_BYTES if metadata.size("tensor_parallel_shards") > 1 else 0)


def _budget(memory: DeviceMemory, engine_config: EngineConfig) -> int:
    return min(int(memory.total * engine_config.gpu_memory_utilization), memory.free)


def _library_lines(metadata: Metadata, limits: EngineLimits, spare_indices: int) -> list[Line]:
    buffers, cuda = buffer_sizes(metadata, limits, spare_indices), metadata.target.device == "cuda"
    transfers = buffers.inputs + buffers.samples
    vision = [Line("encoder weights", metadata.encoder_weight_bytes)] if metadata.encoder else []
    if limits.tile_slots and metadata.encoder:
        vision.append(
            Line("encoder workspace", metadata.encoder.workspace_bytes + buffers.pixels + buffers.encoder_cache)
        )
        vision.append(Line("image embeddings", buffers.embeddings))
    return [
        Line("weights", metadata.weight_bytes - metadata.encoder_weight_bytes),
        *vision,
        Line("workspace", metadata.workspace_bytes),
        Line("logits", metadata.logits_bytes),
        Line("kernel and load scratch", buffers.scratch),
        # Two more copies of the inputs and samples lie on the host.
        Line("inputs and sampling", transfers * (1 if cuda else 3) + buffers.counts + buffers.last_tokens),
        Line("alignment", 3 * ALLOCATION_BYTES),
    ]


def _graph_bytes(metadata: Metadata, limits: EngineLimits, draft_tokens: int) -> int:
    each = SHARDED_GRAPH_BYTES_PER_LAYER if metadata.size("tensor_parallel_shards") > 1 else GRAPH_BYTES_PER_LAYER
    return len(packing.graph_shapes(limits, draft_tokens)) * metadata.cache_layers * each


def _proposer_line(proposer: Metadata, limits: EngineLimits) -> Line:
    if proposer.heads:
        buffers = proposer.logits_bytes + scratch_size(proposer)
        return Line("Medusa heads", proposer.weight_bytes + buffers + 2 * ALLOCATION_BYTES)
    limits = draft_limits(proposer, limits)
    nbytes = sum(line.nbytes for line in _library_lines(proposer, limits, 0))
    if proposer.target.device == "cuda":
        nbytes += _graph_bytes(proposer, limits, DRAFT_LAG - 1) + SECOND_LIBRARY_BYTES
    return Line("draft model", nbytes)


def _fixed_lines(
    metadata: Metadata,
    engine_config: EngineConfig,
    limits: EngineLimits,
    memory: DeviceMemory,
    proposer: Metadata | None,
) -> tuple[Line, ...]:
    lines = _library_lines(metadata, limits, engine_config.spare_indices)
    if proposer:
        lines.append(_proposer_line(proposer, limits))
    if metadata.target.device == "cpu":
        return (*lines, Line("process", memory.overhead, not memory.measured))
    graphs = _graph_bytes(metadata, limits, engine_config.draft_tokens)
    libraries = "context, cuBLAS, NCCL" if metadata.size("tensor_parallel_shards") > 1 else "context and cuBLAS"
    late = Line("graphs and kernels", graphs + LATE_KERNEL_BYTES, True)
    return (*lines, Line(libraries, memory.overhead, not memory.measured), late)


def make_plan(
    metadata: Metadata, engine_config: EngineConfig, memory: DeviceMemory, proposer: Metadata | None = None
) -> Plan:
    """Raises if it cannot fit, with the table and the settings that would. `proposer` is heads or a draft model."""
    if engine_config.device_memory:
        memory = memory._replace(total=min(memory.total, engine_config.device_memory))
    context = engine_config.context_window_size or metadata.size("context_window_size")
    chunk = engine_config.prefill_chunk_size or metadata.size("prefill_chunk_size")
    by_mode = {"local": LOCAL_SEQUENCES, "interactive": 1, "server": metadata.size("max_batch_size")}[
        engine_config.mode
    ]
    sequences = min(engine_config.max_num_sequence or by_mode, metadata.size("max_batch_size"), chunk)
    limits = EngineLimits(0, sequences, chunk, context, TILE_SLOTS if metadata.encoder else 0)
    cache = CacheSizes(metadata, limits, proposer)
    fixed = _fixed_lines(metadata, engine_config, cache.holding(0), memory, proposer)
    left = _budget(memory, engine_config) - sum(line.nbytes for line in fixed)
    if engine_config.max_total_seq_length:
        limits = cache.holding(pages_for(engine_config.max_total_seq_length))
    else:
        tokens = {"local": min(context, LOCAL_TOKENS), "interactive": context, "server": sequences * context}
        limits = cache.within(pages_for(tokens[engine_config.mode]), left)
    plan = Plan(metadata, engine_config, memory, limits, fixed, cache)
    if cache.nbytes(limits) > left:
        raise LlmcError(f"{_shortfall(plan, cache.most_held(left), proposer)}\n{plan.table()}")
    return plan


def _shortfall(plan: Plan, fit: int, proposer: Metadata | None) -> str:
    memory, remedies = plan.memory, []
    if fit > 0:
        remedies.append(f"max_total_seq_length={fit * PAGE_TOKENS} or less")
    # With no cache size asked for, fitting means room for a short conversation, not for one page.
    pages = plan.limits.pages if plan.engine_config.max_total_seq_length else 1 + pages_for(1024)

    def needs(sequences: int) -> tuple[int, int]:
        """The bytes of all but the cache, and of the cache, for a batch of this size."""
        sizes = CacheSizes(plan.metadata, plan.limits._replace(max_num_sequence=sequences), proposer)
        fixed = _fixed_lines(plan.metadata, plan.engine_config, limits := sizes.holding(pages), memory, proposer)
        return sum(line.nbytes for line in fixed), sizes.nbytes(limits)

    sequences = plan.limits.max_num_sequence
    others, cache = needs(sequences)
    need = others + cache
    if need <= min(memory.free, memory.total):
        remedies.append(f"gpu_memory_utilization={-(-need * 100 // memory.total) / 100:g} or more")
    elif need <= memory.total:
        remedies.append(f"freeing {(need - memory.free) / MIB:,.0f} MiB that other programs hold")
    while sequences := sequences // 2:
        if sum(needs(sequences)) <= plan.budget:
            remedies.append(f"max_num_sequence={sequences}")
            break
    if plan.metadata.target.device == "cuda" and (more := _enough_shards(plan, cache)):
        remedies.append(f"about tensor_parallel_shards={more}, a GPU to each")
    if not remedies or plan.total - plan.budget < plan.metadata.workspace_bytes:
        sizes = "prefill_chunk_size" + (" or context_window_size" if plan.metadata.target.device == "cpu" else "")
        remedies.append(f"a library compiled with a smaller {sizes}, or in a smaller quantization")
    return (
        f"the model needs {plan.total / MIB:,.0f} MiB and the budget is {plan.budget / MIB:,.0f} MiB. "
        f"Try {'; or '.join(remedies)}."
    )


def _enough_shards(plan: Plan, cache: int) -> int | None:
    """The fewest that should fit. The cache and attention's weights shrink only by whole KV heads."""
    metadata = plan.metadata
    shards, kv_heads = (
        metadata.size("tensor_parallel_shards"),
        min(value for key, value in metadata.fingerprint.items() if key.endswith(".kv_heads")),
    )
    spare = plan.budget - sum(line.nbytes for line in plan.fixed) + metadata.weight_bytes
    if shards == 1:
        graphs = len(packing.graph_shapes(plan.limits, plan.engine_config.draft_tokens)) * metadata.cache_layers
        spare -= NCCL_BYTES + graphs * (SHARDED_GRAPH_BYTES_PER_LAYER - GRAPH_BYTES_PER_LAYER)
    attention = sum(parameter.nbytes for parameter in metadata.parameters if parameter.name.endswith((".qkv", ".out")))
    for more in range(shards + 1, 9):
        by_heads = (attention + cache) * math.ceil(kv_heads / more) / math.ceil(kv_heads / shards)
        if by_heads + (metadata.weight_bytes - attention) * shards / more <= spare:
            return more
    return None
