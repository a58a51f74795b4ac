"""Makes the memory plan: everything that a rank will ever allocate, and the cache that fits beside it."""

import math

from llmc.abi import MIN_INT8_TOKENS
from llmc.errors import LlmcError
from llmc.metadata import Metadata
from llmc.quantization.schemes import MIXED
from llmc.runtime.deploy.buffers import buffer_sizes, draft_limits, journal_shapes, scratch_size
from llmc.runtime.deploy.cache_sizes import SNAPSHOT_SHARE, CacheSizes
from llmc.runtime.deploy.engine_config import EngineConfig
from llmc.runtime.deploy.plan import Line, Plan, budget_of
from llmc.runtime.messages import packing
from llmc.runtime.messages.step import (
    DRAFT_LAG,
    PAGE_TOKENS,
    TILE_SLOTS,
    EngineLimits,
    pages_for,
)
from llmc.runtime.system.resources import MIB, DeviceMemory

LOCAL_SEQUENCES, LOCAL_TOKENS = 4, 8192
LEAST_TOKENS = 1024  # a short conversation. A smaller cache must be asked for.

# What the driver takes on top of our allocations, rounded up from Hopper GPUs under CUDA 13.0.
CONTEXT_BYTES = 640 * MIB  # with cuBLAS's handle
SECOND_LIBRARY_BYTES = 96 * MIB  # its kernels and its own cuBLAS handle
NCCL_BYTES = 512 * MIB
LATE_KERNEL_BYTES = 64 * MIB  # kernels, cuBLAS's above all, are loaded when first used
GRAPH_BYTES_PER_LAYER = 48 << 10
LORA_GRAPH_BYTES_PER_LAYER = 48 << 10  # adapters double a layer's launches
SHARDED_GRAPH_BYTES_PER_LAYER = 320 << 10  # NCCL keeps memory for each call that a graph holds
ALLOCATION_BYTES = 2 * MIB  # both CUDA and huge pages hand memory out in these


def estimated_overhead(metadata: Metadata) -> int:
    """What a rank takes by starting, where it cannot be measured."""
    if metadata.target.device == "cpu":
        return 100 * MIB
    return CONTEXT_BYTES + (NCCL_BYTES if metadata.size("tensor_parallel_shards") > 1 else 0)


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
        Line("weights", metadata.weight_bytes - metadata.encoder_weight_bytes - metadata.int8_copy_bytes),
        *[Line("weights' INT8 copy", metadata.int8_copy_bytes)] * bool(metadata.int8_copy_bytes),
        *vision,
        Line("workspace", metadata.workspace_bytes),
        Line("logits", metadata.logits_bytes),
        Line("kernel and load scratch", buffers.scratch),
        # Two more copies of the inputs and samples lie on the host.
        Line("inputs and sampling", transfers * (1 if cuda else 3) + buffers.counts + buffers.last_tokens),
        Line("alignment", 3 * ALLOCATION_BYTES),
    ]


def _state_lines(metadata: Metadata, limits: EngineLimits, spare_indices: int) -> list[Line]:
    states = limits.max_num_sequence * sum(group.page_bytes for group in metadata.state_groups)
    journals = 4 * sum(map(math.prod, journal_shapes(metadata, spare_indices)))
    return [
        line for line in (Line("recurrent states", states), Line("journal of draft tokens", journals)) if line.nbytes
    ]


def _graph_bytes(metadata: Metadata, limits: EngineLimits, draft_tokens: int) -> int:
    each = SHARDED_GRAPH_BYTES_PER_LAYER if metadata.size("tensor_parallel_shards") > 1 else GRAPH_BYTES_PER_LAYER
    each += LORA_GRAPH_BYTES_PER_LAYER if limits.lora_slots else 0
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
    lines += _state_lines(metadata, limits, engine_config.spare_indices)
    if limits.lora_slots and metadata.lora:
        lines.append(Line("LoRA adapters", limits.lora_slots * metadata.lora.slot_bytes + ALLOCATION_BYTES))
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
    if metadata.int8_copy_bytes and chunk < MIN_INT8_TOKENS:
        raise LlmcError(
            f"activation_dtype=int8 is for steps of {MIN_INT8_TOKENS} tokens or more, and prefill_chunk_size is "
            f"{chunk}. Raise that, or leave activation_dtype out."
        )
    by_mode = {"local": LOCAL_SEQUENCES, "interactive": 1, "server": metadata.size("max_batch_size")}
    if metadata.pooled:  # a single request may bring many texts, which take little memory each
        by_mode = dict.fromkeys(by_mode, by_mode["server"])
    if metadata.whole_prompts:
        context = min(context, chunk)
    sequences = min(
        engine_config.max_num_sequence or by_mode[engine_config.mode], metadata.size("max_batch_size"), chunk
    )
    while True:
        limits = EngineLimits(0, sequences, chunk, context, TILE_SLOTS if metadata.encoder else 0)
        limits = limits._replace(
            lora_slots=engine_config.max_loras, pooled=metadata.pooled, whole_prompts=metadata.whole_prompts
        )
        cache = CacheSizes(metadata, limits, proposer)
        fixed = _fixed_lines(metadata, engine_config, cache.holding(0), memory, proposer)
        left = budget_of(memory, engine_config) - sum(line.nbytes for line in fixed)
        # A batch that only the mode chose shrinks until its recurrent states take no more than they leave.
        if engine_config.max_num_sequence or sequences == 1 or not cache.state_bytes:
            break
        if sequences * cache.state_bytes <= left:
            break
        sequences //= 2
    if engine_config.max_total_seq_length:
        limits = cache.exactly(pages_for(engine_config.max_total_seq_length), left)
    else:
        tokens = {"local": min(context, LOCAL_TOKENS), "interactive": context, "server": sequences * context}
        if metadata.whole_prompts:  # two steps in flight, and the pages that their texts leave partly empty or spare
            tokens = dict.fromkeys(tokens, 2 * (chunk + PAGE_TOKENS * sequences))
        for_snapshots = cache.snapshots_within(left * SNAPSHOT_SHARE) * cache.state_bytes
        limits = cache.within(pages_for(tokens[engine_config.mode]), left - for_snapshots)
        if limits.pages < (least := pages_for(min(context, LEAST_TOKENS))):
            limits = cache.holding(least)
        limits = limits._replace(memory_bound=limits.pages < pages_for(tokens[engine_config.mode]))
    limits = limits._replace(snapshots=cache.snapshots_within(left - cache.nbytes(limits)))
    plan = Plan(metadata, engine_config, memory, limits, fixed, cache)
    if cache.nbytes(limits) > left:
        raise LlmcError(f"{_shortfall(plan, cache.most_exactly(left), proposer)}\n{plan.table()}")
    return plan


def _shortfall(plan: Plan, fit: int, proposer: Metadata | None) -> str:
    memory, remedies = plan.memory, []
    if fit > 0:
        remedies.append(f"max_total_seq_length={fit * PAGE_TOKENS} or less")
    # With no cache size asked for, fitting means room for a short conversation, not for one page.
    pages = plan.limits.pages if plan.engine_config.max_total_seq_length else 1 + pages_for(LEAST_TOKENS)

    def needs(sequences: int) -> tuple[int, int]:
        """The bytes of all but the cache, and of the cache, for a batch of this size."""
        sizes = CacheSizes(plan.metadata, plan.limits._replace(max_num_sequence=sequences), proposer)
        fixed = _fixed_lines(plan.metadata, plan.engine_config, limits := sizes.holding(pages), memory, proposer)
        return sum(line.nbytes for line in fixed), sizes.nbytes(limits)

    sequences = plan.limits.max_num_sequence
    others, cache = needs(sequences)
    need = others + cache
    if 0 < plan.total - plan.budget <= plan.metadata.int8_copy_bytes:
        remedies.append("activation_dtype=auto, which needs no INT8 copy")
    if need <= min(memory.free, memory.total):
        share = -(-need * 100 // memory.total) / 100
        remedies.append(f"gpu_memory_utilization={share:g} {'or more' if share < 1 else '(all of it)'}")
    elif need <= memory.total:
        remedies.append(f"freeing {(need - memory.free) / MIB:,.0f} MiB that other programs hold")
    while sequences := sequences // 2:
        if sum(needs(sequences)) <= plan.budget:
            remedies.append(f"max_num_sequence={sequences}")
            break
    if plan.metadata.target.device == "cuda" and (more := _enough_shards(plan, cache)):
        remedies.append(f"tensor_parallel_shards={more} or so, with a GPU for each")
    where = " Each key=value goes in --overrides." if any("=" in remedy for remedy in remedies) else ""
    if plan.metadata.fingerprint.get("quantization.name") in MIXED:
        remedies.append("--quantization q4f16_1, which is smaller")
    if not remedies or plan.total - plan.budget < plan.metadata.workspace_bytes:
        sizes = "prefill_chunk_size" + (" or context_window_size" if plan.metadata.target.device == "cpu" else "")
        remedies.append(f"a library compiled with a smaller {sizes}, or in a smaller quantization")
    return (
        f"the model needs {plan.total / MIB:,.0f} MiB and the budget is {plan.budget / MIB:,.0f} MiB. "
        f"Try {'; or '.join(remedies)}.{where}"
    )


def _enough_shards(plan: Plan, cache: int) -> int | None:
    """The fewest that should fit. The cache and attention's weights shrink only by whole KV heads."""
    metadata = plan.metadata
    shards = metadata.size("tensor_parallel_shards")
    kv_heads = min((value for key, value in metadata.fingerprint.items() if key.endswith(".kv_heads")), default=1)
    spare = plan.budget - sum(line.nbytes for line in plan.fixed) + metadata.weight_bytes
    if shards == 1:
        graphs = len(packing.graph_shapes(plan.limits, plan.engine_config.draft_tokens)) * metadata.cache_layers
        spare -= NCCL_BYTES + graphs * (SHARDED_GRAPH_BYTES_PER_LAYER - GRAPH_BYTES_PER_LAYER)
    attention = sum(
        one.nbytes for one in metadata.parameters if one.name.removesuffix(".int8_copy").endswith((".qkv", ".out"))
    )
    for more in range(shards + 1, 9):
        by_heads = (attention + cache) * math.ceil(kv_heads / more) / math.ceil(kv_heads / shards)
        if by_heads + (metadata.weight_bytes - attention) * shards / more <= spare:
            return more
    return None
