"""Speed through the engine: scheduler, disco, sampling and tokens delivered, with no prefix reuse."""

import itertools
import random
import time
from array import array
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from llmc.architecture import Architecture, Experts
from llmc.errors import LlmcError
from llmc.metadata import Metadata, Parameter
from llmc.offline.routing import evenly_touched
from llmc.runtime.engine.engine import Engine
from llmc.runtime.engine.speculation.modes import make_speculator
from llmc.runtime.engine.speculation.speculator import Speculator
from llmc.runtime.executor.executor import Executor
from llmc.runtime.messages.request import EngineRequest
from llmc.runtime.messages.step import PAGE_TOKENS, EngineLimits, SamplingParams, Span, pages_for, window_span


@dataclass(frozen=True)
class Timing:
    """Medians over rounds, but for the latencies, which are over all tokens."""

    batch: int
    prompt_tokens: int
    prefill_tokens_per_second: float  # until every sequence has its first token
    decode_tokens_per_second: float  # from then until the first one ends; 0 if there is no such time
    first_token_ms: float
    first_token_p99_ms: float
    per_token_ms: float
    per_token_p99_ms: float
    tokens_per_step: float  # for each sequence; over 1 if draft tokens were right


def requests(
    batch: int, prompt_tokens: int, new_tokens: int, vocabulary: int, sampling: SamplingParams
) -> list[EngineRequest]:
    ids = range(vocabulary)
    return [
        EngineRequest(number, random.choices(ids, k=prompt_tokens), new_tokens, sampling) for number in range(batch)
    ]


class Gap(NamedTuple):
    """Between two steps in which all sequences decode."""

    seconds: float
    tokens: float  # that the later one gave each sequence


def _round(
    model: Executor, speculator: Speculator | None, work: list[EngineRequest], decode_steps: int
) -> tuple[list[float], list[Gap]]:
    """Seconds to each first token, and the gaps."""
    engine = Engine(model, prefix_cache=False, speculator=speculator)
    first, full_steps = dict[int, float](), list[tuple[float, float]]()
    began = time.perf_counter()
    for request in work:
        engine.add(request)
    while engine.busy:
        step_output = engine.step()
        now = time.perf_counter() - began
        if step_output.failed:
            raise RuntimeError(step_output.failed[0][1])
        if len(first) < len(work):
            first = {request_id: now for request_id, _, _ in step_output.tokens} | first
        if len({request_id for request_id, _, _ in step_output.tokens}) == len(work):
            full_steps.append((now, len(step_output.tokens) / len(work)))
        if len(full_steps) > decode_steps:
            for request in work:
                engine.cancel(request.id)
    gaps = [Gap(later - earlier, tokens) for (earlier, _), (later, tokens) in itertools.pairwise(full_steps)]
    return list(first.values()), gaps


def _rate(gaps: list[Gap]) -> float:
    return sum(gap.tokens for gap in gaps) / sum(gap.seconds for gap in gaps) if gaps else 0.0


def most_new_tokens(batch: int, prompt_tokens: int, new_tokens: int) -> int:
    """The first sequences decode while the last prompts are read, so they need room to go on for longer."""
    return new_tokens + (batch - 1) * -(-prompt_tokens // 64)


def check_room(limits: EngineLimits, batch: int, prompt_tokens: int, new_tokens: int) -> None:
    """The whole batch must run at once, or the figures would be those of a smaller one."""
    if prompt_tokens + new_tokens > limits.context_window_size:
        raise LlmcError(
            f"{prompt_tokens} + {new_tokens} tokens do not fit the context window of {limits.context_window_size}. "
            "Lower --prompt-tokens or --new-tokens."
        )
    if batch > limits.max_num_sequence:
        raise LlmcError(
            f"a batch of {batch} does not fit a step, which takes {limits.max_num_sequence} sequences. "
            "Lower --batch-sizes, or raise max_num_sequence and prefill_chunk_size."
        )
    if (pages := batch * pages_for(prompt_tokens + new_tokens)) > limits.pages:
        raise LlmcError(
            f"a batch of {batch} needs a cache of {pages * PAGE_TOKENS} tokens, not {limits.pages * PAGE_TOKENS}. "
            "Raise max_total_seq_length, or leave it out."
        )
    for pool in limits.window_pools:
        if batch * min(pages_for(prompt_tokens + new_tokens), window_span(pool.window)) > pool.pages:
            raise LlmcError(f"a batch of {batch} does not fit the cache of the windowed layers. Lower --batch-sizes.")


def measure(
    model: Executor,
    vocabulary: int,
    batch: int,
    prompt_tokens: int,
    new_tokens: int,
    sampling: SamplingParams,
    rounds: int,
) -> Timing:
    allowed, speculator = most_new_tokens(batch, prompt_tokens, new_tokens), make_speculator(model)
    runs = [
        _round(model, speculator, requests(batch, prompt_tokens, allowed, vocabulary, sampling), new_tokens - 1)
        for _ in range(rounds + 1)
    ][1:]  # the first warms up
    firsts = np.concatenate([first for first, _ in runs]) * 1e3
    gaps = [gap for _, some in runs for gap in some] or [Gap(0.0, 1.0)]
    per_token = [gap.seconds / gap.tokens * 1e3 for gap in gaps]
    return Timing(
        batch=batch,
        prompt_tokens=prompt_tokens,
        prefill_tokens_per_second=float(np.median([batch * prompt_tokens / max(first) for first, _ in runs])),
        decode_tokens_per_second=float(np.median([batch * _rate(some) for _, some in runs])),
        first_token_ms=float(np.median(firsts)),
        first_token_p99_ms=float(np.percentile(firsts, 99)),
        per_token_ms=float(np.median(per_token)),
        per_token_p99_ms=float(np.percentile(per_token, 99)),
        tokens_per_step=float(np.mean([gap.tokens for gap in gaps])),
    )


def decode_bytes(metadata: Metadata, arch: Architecture, batch: int, context: int) -> int:
    """What a rank must read in a decode step. Of a table that is only looked up in, that is next to nothing.

    Of a layer's experts, it is as many as the batch chooses if its routing is even.
    """

    def read(parameter: Parameter) -> int:
        spec = arch.layer(int(parameter.name.split(".")[1])).feed_forward if parameter.experts else None
        share = evenly_touched(spec.count, spec.top_k, batch) / spec.count if isinstance(spec, Experts) else 1
        return round(share * parameter.nbytes)

    tables = ("positions", "embed.layers", *["embed"] * (not arch.tied_embeddings))
    weights = sum(read(part) for one in metadata.parameters if one.name not in tables for part in one.as_stored())
    sources = [arch.kv_source(layer) for layer in range(arch.num_layers)]  # a shared cache is read by each sharer
    cache = sum(
        (PAGE_TOKENS if group.kind == "state" else min(context, group.window or context))
        * (group.page_bytes // len(group.layers) * sum(source in group.layers for source in sources))
        for group in metadata.cache_groups
    )
    return weights - metadata.encoder_weight_bytes - metadata.int8_copy_bytes + batch * cache // PAGE_TOKENS


def profile(
    executor: Executor, batch: int, prompt_tokens: int, sampling: SamplingParams
) -> dict[str, dict[str, float]]:
    """Milliseconds by kernel, for one prompt's first chunk and for the batch's first decode step."""
    check_room(executor.limits, batch, prompt_tokens, 1)  # no scheduler hands these pages out
    count = prompt_tokens // PAGE_TOKENS + 1
    pages = [array("i", range(seq_index * count, (seq_index + 1) * count)) for seq_index in range(batch)]
    chunk = min(prompt_tokens, executor.limits.prefill_chunk_size)

    def span(seq_index: int, count: int, start: int) -> Span:
        window_pages = executor.limits.window_pages_for(pages[seq_index])  # they may overlap, as only time is read
        return Span(seq_index, [0] * count, start, pages[seq_index], sampling, window_pages, sample=True)

    steps = {"prefill": [span(0, chunk, 0)], "decode": [span(number, 1, prompt_tokens) for number in range(batch)]}
    return {name: {kernel: s * 1e3 for kernel, s in executor.profile(spans).items()} for name, spans in steps.items()}
