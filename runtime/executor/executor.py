"""The Model that the engine drives: a library on its ranks, sized by the memory plan."""

import dataclasses
import json
from array import array
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from llmc.adapters import read_adapter
from llmc.errors import LlmcError
from llmc.runtime.deploy.buffers import draft_limits
from llmc.runtime.deploy.deployment import Deployment
from llmc.runtime.deploy.planner import make_plan
from llmc.runtime.executor.edits import Edits
from llmc.runtime.executor.host import WorkerError
from llmc.runtime.executor.ranks import Ranks
from llmc.runtime.executor.sole_rank import SoleRank
from llmc.runtime.messages import packing
from llmc.runtime.messages.step import (
    DRAFT_LAG,
    PAGE_TOKENS,
    EngineLimits,
    SampledToken,
    SamplingParams,
    Span,
    pages_for,
)
from llmc.runtime.system.resources import DeviceMemory
from llmc.runtime.worker.identity import library_digest, weights_digest

__all__ = ["Executor", "WorkerError"]


def _start_ranks(deployment: Deployment) -> Ranks | SoleRank:
    """A CPU's step can take many seconds, in which the caller's thread must stay free to be interrupted."""
    alone = deployment.gpus and deployment.local_ranks * deployment.hosts == 1
    return SoleRank(deployment) if alone else Ranks(deployment)


class Executor:
    def __init__(self, deployment: Deployment, limits: EngineLimits | None = None) -> None:
        """`limits` are for a draft model, whose memory is in another's plan."""
        self.deployment, self._metadata = deployment, deployment.metadata
        self.overlap_scheduling = self._metadata.target.device == "cuda"
        self.graphs: tuple[packing.Shape, ...] = ()
        self._last_spans: Sequence[Span] = ()
        self._biases: dict[int, Sequence[tuple[int, float]]] = {}  # by seq_index, the one that the ranks have
        self.draft: Executor | None = None
        self._in_flight: deque[list[int]] = deque()
        self._ranks = _start_ranks(deployment)
        try:
            self._start(limits)
            if deployment.draft:
                self.draft = Executor(deployment.draft, draft_limits(deployment.draft.metadata, self.limits))
        except BaseException:
            self.close()
            raise

    @property
    def worker_pids(self) -> list[int]:
        """Of ranks 1 and up."""
        return self._ranks.pids

    @property
    def alarm(self) -> int:
        return self._ranks.alarm

    def submit(self, spans: Sequence[Span]) -> None:
        step = self._prepare(spans)
        self._in_flight.append(step.top_logprobs)
        self._ranks.send(
            "start" if self.overlap_scheduling else "run", step.words, *step.shape, reply=not self.overlap_scheduling
        )

    def collect(self) -> list[Any]:
        words = self._ranks.call("finish") if self.overlap_scheduling else self._ranks.receive()
        unpack = packing.unpack_vectors if self.limits.pooled else packing.unpack_samples
        return unpack(words, self._in_flight.popleft())

    def keep(self, span: Span, path: Sequence[int]) -> None:
        self._edits.keep(span, path)

    def load_adapter(self, slot: int, path: Path) -> None:
        """Behind the steps in flight. The ranks are sent the factors, so other hosts need no copy of the file."""
        assert self._metadata.lora
        numbers = {matrix.name: number for number, matrix in enumerate(self._metadata.lora.matrices)}
        for name, factors in read_adapter(path):
            self._ranks.call("write_adapter", slot, numbers.pop(name), *(part.tobytes() for part in factors))
        for number in numbers.values():
            self._ranks.call("write_adapter", slot, number, b"", b"", b"")

    def run_head(
        self, head: int, wanted: Mapping[int, tuple[SamplingParams, int]], top: int
    ) -> dict[int, SampledToken]:
        """With no step in flight: a Medusa head's samples for those of the sequences that sampled in the last."""
        if not (rows := {seq_index: row for seq_index, row in self._last_rows().items() if seq_index in wanted}):
            return {}
        step = packing.pack_rows(
            list(rows.values()), [wanted[seq_index] for seq_index in rows], top, self.limits.max_num_sequence
        )
        samples = packing.unpack_samples(self._ranks.call("run_head", head, step.words, *step.shape), step.top_logprobs)
        return dict(zip(rows, samples, strict=True))

    def features(self) -> dict[int, np.ndarray]:
        """With no step in flight: by seq_index, the normed hidden state from which the last step sampled."""
        if not (rows := self._last_rows()):
            return {}
        step = packing.pack_rows(list(rows.values()), (), 0, 0)
        return dict(zip(rows, self._ranks.call("features", step.words, *step.shape), strict=True))

    def logits(self, spans: Sequence[Span]) -> np.ndarray:
        """Run a step, with none in flight, and give float32 [samples, vocabulary] in place of its samples."""
        arch = self.deployment.config.architecture
        step = self._prepare(spans)
        logits = self._ranks.call("inspect", step.words, *step.shape)["logits"]
        logits = logits[: len(step.top_logprobs), : arch.vocab_size]
        return arch.logit_softcap * np.tanh(logits / arch.logit_softcap) if arch.logit_softcap else logits

    def capture(self, spans: Sequence[Span]) -> dict[str, np.ndarray]:
        """Run a step on a library built with `capture`, and give those activations. They must be float32.

        `stream` is among them: the residual stream after the last layer.
        """
        step = self._prepare(spans, all_rows=True)
        captured = self._ranks.call("activations", step.words, *step.shape)
        specs = self.deployment.config.architecture.weights()
        columns = {spec.name: spec.shape[1] for spec in specs if spec.is_matrix and not spec.heads}  # without padding
        return {name: array[:, : columns.get(name)] for name, array in captured.items()}

    def profile(self, spans: Sequence[Span]) -> dict[str, float]:
        """Run a step kernel by kernel, and give each one's seconds on rank 0, the longest first."""
        step = self._prepare(spans)
        return self._ranks.call("profile", step.words, *step.shape)

    def bandwidth(self) -> float:
        """Bytes a second that rank 0 gets from its memory. On a GPU this keeps a gigabyte outside the plan."""
        return self._ranks.call("bandwidth")

    def check_finite(self) -> None:
        """Sample one token, so that a model that can answer no request does not start."""
        pages = array("i", [0])
        self.submit([Span(0, [0], 0, pages, SamplingParams(), self.limits.window_pages_for(pages), sample=True)])
        (result,) = self.collect()
        finite = np.isfinite(np.frombuffer(result, np.float32)).all() if self.limits.pooled else result.token >= 0
        if not finite:
            overflows = self._metadata.dtype == "float16"
            remedy = "Its values overflow float16: use a scheme in bf16 or f32" if overflows else "Check its checkpoint"
            raise LlmcError(f"{self.deployment.name} gives logits that are not finite, so it cannot answer. {remedy}.")

    def close(self) -> None:
        self._ranks.close()
        if self.draft:
            self.draft.close()

    def _prepare(self, spans: Sequence[Span], all_rows: bool = False) -> packing.PackedStep:
        if self.limits.tile_slots:
            spans = [self._with_embeddings(span) if span.tiles else span for span in spans]
        if all_rows:
            spans = [dataclasses.replace(s, sample=False, targets=[-1] * len(s.tokens)) for s in spans]
        step = packing.pack_step(spans, self.limits, self.graphs, self._input_words)
        if not 0 < step.shape.tokens <= self.limits.prefill_chunk_size or len(spans) > self.limits.max_num_sequence:
            raise ValueError(f"a step of {step.shape} does not fit {self.limits}")
        if self.limits.has_state and not self.deployment.engine_config.spare_indices and any(s.parents for s in spans):
            raise ValueError("recurrent layers take draft tokens only in a speculative mode, which has a journal")
        self._send_edits()  # before a new history: a seq_index may have changed hands
        for span in spans:
            if span.bias and span.bias is not self._biases.get(span.seq_index):
                start = packing.bias_start(self._input_words, span.seq_index)
                self._ranks.send("set_bias", start, packing.pack_bias(span.bias))
                self._biases[span.seq_index] = span.bias
            if span.history is not None:
                self._ranks.send("set_history", span.seq_index, *(array("i", ids).tobytes() for ids in span.history))
        self._edits.begin(spans, step.spare_indices)
        self._send_edits()
        self._last_spans = spans
        return step

    def _with_embeddings(self, span: Span) -> Span:
        """Encode its fresh tiles, and give it the ids that stand for their slots' rows."""
        tokens, vocabulary = list(span.tokens), self.deployment.config.architecture.vocab_size
        for tile, slot, fresh in span.tiles:
            if fresh:
                # Pixels do not fit in a pipe. Were the next sent before this is taken, a failure would go unheard.
                self._ranks.call("encode", slot, tile.pixels)
            first_id = vocabulary + slot * (tile.end - tile.start)
            for position in range(max(tile.start, span.start), min(tile.end, span.start + len(tokens))):
                tokens[position - span.start] = first_id + position - tile.start
        return dataclasses.replace(span, tokens=tokens)

    def _send_edits(self) -> None:
        if lists := self._edits.take():
            self._ranks.send("edit", *lists)

    def _last_rows(self) -> dict[int, int]:
        """By seq_index, the row of the last step's hidden states that its last token was sampled from."""
        rows, first = {}, 0
        for span in self._last_spans:
            if span.sample:
                rows[span.seq_index] = first + len(span.targets) + self._edits.leaves.get(span.seq_index, 0)
            first += span.sample_count
        return rows

    def _start(self, limits: EngineLimits | None) -> None:
        deployment, ranks = self.deployment, self._ranks
        devices = ranks.call_all("identify", library_digest(deployment), weights_digest(deployment))
        ranks.call_all("open", "\n".join(devices))
        if ranks.count > 1:
            ranks.call_all("connect", ranks.call("new_address"))
        if not limits:
            self.plan = make_plan(
                self._metadata, deployment.engine_config, self._memory(), deployment.proposer_metadata
            )
        self.limits = limits or self.plan.limits
        self._edits = Edits(self.limits)
        spare_indices = deployment.engine_config.spare_indices
        self._input_words = packing.most_words(self.limits, self._metadata.logit_stride, spare_indices)
        ranks.call_all("load", json.dumps(self.limits))
        for slot, adapter in enumerate(deployment.adapters):
            self.load_adapter(slot, deployment.pinned(adapter.path))
        if self.overlap_scheduling:
            self._warm_up(DRAFT_LAG - 1 if limits else deployment.engine_config.draft_tokens)

    def _memory(self) -> DeviceMemory:
        """All ranks hold the same, so the plan is for the least that any has."""
        memories = [DeviceMemory(*json.loads(memory)) for memory in self._ranks.call_all("memory")]
        total, free = min(memory.total for memory in memories), min(memory.free for memory in memories)
        return DeviceMemory(total, free, max(memory.overhead for memory in memories), memories[0].measured)

    def _warm_up(self, draft_tokens: int) -> None:
        """Load the kernels that steps of every size use, and capture the graphs, before any user waits."""
        limits = self.limits
        longest = min(limits.prefill_chunk_size, limits.context_window_size, limits.pages * PAGE_TOKENS)
        pages = array("i", range(pages_for(longest)))
        for count in sorted({min(longest, 2**power) for power in range(longest.bit_length() + 1)}):
            self.submit([Span(0, [0] * count, 0, pages, SamplingParams(), limits.window_pages_for(pages), sample=True)])
            self.collect()
        if limits.tile_slots and (encoder := self._metadata.encoder):
            self._ranks.call("encode", 0, bytes(3 * encoder.tile_size**2))
        self.graphs = packing.graph_shapes(limits, draft_tokens)
        for shape in self.graphs:
            self._ranks.call_all("capture", *shape)
