"""The sizes of a rank's buffers, on which the plan and the worker must agree."""

import math
from typing import NamedTuple

from llmc.abi import SAMPLED_TOKEN
from llmc.metadata import ALIGNMENT, ITEM_BYTES, Metadata, round_up
from llmc.runtime.messages import packing
from llmc.runtime.messages.step import (
    MAX_DRAFTING_SEQUENCES,
    MAX_TREE_TOKENS,
    EngineLimits,
    WindowPool,
)

DRAFT_CHUNK = 256  # a draft model reads so many tokens between two steps, at most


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


def result_bytes(metadata: Metadata) -> int:
    """Of what a step gives for each of its rows."""
    return 4 * metadata.hidden_size if metadata.pooled else SAMPLED_TOKEN.struct.size


def journal_shapes(metadata: Metadata, spare_indices: int) -> list[tuple[int, ...]]:
    """For each group of states. Without speculation they are empty."""
    return [group.journal_shape(MAX_TREE_TOKENS if spare_indices else 0) for group in metadata.state_groups]


def draft_limits(draft: Metadata, limits: EngineLimits) -> EngineLimits:
    """A draft model has a page for each of the model's."""
    chunk = min(DRAFT_CHUNK, draft.size("prefill_chunk_size"))
    sequences = min(limits.max_num_sequence, MAX_DRAFTING_SEQUENCES, draft.size("max_batch_size"), chunk)
    context = min(limits.context_window_size, draft.size("context_window_size"))
    pools = tuple(WindowPool(group.window, limits.pages) for group in draft.cache_groups if group.kind == "window")
    return EngineLimits(limits.pages, sequences, chunk, context, window_pools=pools, shared_kv=draft.shared_kv)


def buffer_sizes(metadata: Metadata, limits: EngineLimits, spare_indices: int = 0) -> Buffers:
    seq_indices = limits.max_num_sequence + spare_indices
    sizes = Buffers(
        workspace=metadata.workspace_bytes + metadata.logits_bytes,
        scratch=scratch_size(metadata),
        inputs=4 * packing.most_words(limits, metadata.logit_stride, spare_indices),
        samples=result_bytes(metadata) * (limits.max_num_sequence if metadata.pooled else limits.prefill_chunk_size),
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
