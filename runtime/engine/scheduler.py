"""Continuous batching: which tokens run in the next step, and what its draws mean. Integers only.

First come, first served. When pages run out the youngest sequence gives up its own and is recomputed later, so the
oldest always advances and none starves. A step costs time in proportion to the batch; only the queue's head is read.
"""

from array import array
from collections import OrderedDict
from dataclasses import dataclass, field

from llmc.runtime.engine.cache.pages import PagePool, extend_digests
from llmc.runtime.engine.cache.tile_slots import TileSlots
from llmc.runtime.engine.sequence import NO_INDEX, Sequence
from llmc.runtime.messages.request import (
    EngineRequest,
    Finish,
    GrammarMatcher,
    RequestError,
    SchedulerStats,
    StepOutput,
    check_fits,
    longest_sequence,
)
from llmc.runtime.messages.step import PAGE_TOKENS, PENDING, EngineLimits, SampledToken, Span, pages_for

NOTHING_TO_SAMPLE = "No token could be drawn: the model's logits are not finite, or the request bans every token."


@dataclass(slots=True)
class Batch:
    spans: list[Span] = field(default_factory=list)
    sequences: list[Sequence] = field(default_factory=list)  # one for each span
    started: list[tuple[int, int]] = field(default_factory=list)  # (order id, cached tokens), on its first step ever
    prefill_tokens: int = 0
    fresh_tiles: int = 0
    draft_tokens: int = 0
    kept: list[tuple[Span, list[int]]] = field(default_factory=list)  # for Model.keep, once it is recorded


class Scheduler:
    """Batches are recorded in the order scheduled, and at most one may be unrecorded when `schedule` is called."""

    def __init__(self, limits: EngineLimits, *, prefix_cache: bool = True) -> None:
        self.limits = limits
        self.pool = PagePool(limits.pages)
        self.running: dict[int, Sequence] = {}  # oldest first; only the last can be partway through its prompt
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()  # oldest first, and all younger than the running
        self.constrained = 0  # running sequences under a grammar
        self._prefix_cache = prefix_cache
        self._tile_slots = TileSlots(limits.tile_slots, shared=prefix_cache)
        self._free_indices = list(range(limits.max_num_sequence - 1, -1, -1))
        self._preemptions = self._drafted = self._accepted = 0
        self._workless: set[int] = set()  # orders for no tokens, which end in the next report
        self._output = StepOutput([], [], [], [])

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting or self._workless)

    @property
    def stats(self) -> SchedulerStats:
        held = self.pool.size - self.pool.available
        totals = (self._preemptions, self._drafted, self._accepted, self._tile_slots.encoded)
        return SchedulerStats(len(self.running), len(self.waiting), held, *totals)

    def add(self, request: EngineRequest, matcher: GrammarMatcher | None = None) -> None:
        """Queue an order, or raise RequestError if it could never run."""
        if not request.prompt:
            raise RequestError("The prompt is empty.", "prompt")
        if request.tiles and not self.limits.tile_slots:
            raise RequestError("This model takes only text.", "prompt")
        check_fits(len(request.prompt), request.max_tokens, self.limits, "prompt")
        sequence = Sequence(request, longest_sequence(self.limits), matcher)
        if len(sequence.tokens) < sequence.limit or sequence.scores_owed:
            self.waiting[request.id] = sequence
        else:
            self._workless.add(request.id)

    def cancel(self, request_id: int) -> None:
        """Drop an order without a report. One that has already ended is ignored."""
        self._workless.discard(request_id)
        if sequence := self.running.get(request_id) or self.waiting.get(request_id):
            self._end(sequence)

    def take_output(self) -> StepOutput:
        """Everything that happened since the last call."""
        while self._workless:
            self._output.finished.append((self._workless.pop(), "length"))
        step_output, self._output = self._output, StepOutput([], [], [], [])
        return step_output

    def schedule(self, mixed_prefill_tokens: int, fresh_tiles: int = 1) -> Batch:
        """Choose a step. Beside sequences that are decoding, it takes at most `mixed_prefill_tokens` of prompts.

        The prompts' tokens may need up to `fresh_tiles` tiles to be encoded.
        """
        batch = Batch()
        self._tile_slots.begin_step(fresh_tiles)
        preemptions = self._preemptions
        unfinished_prompt = None
        for sequence in list(self.running.values()):
            if sequence.seq_index == NO_INDEX:
                break  # preempted just now, as were all after it
            if sequence.computed < len(sequence.tokens) - 1 or sequence.scores_owed:
                unfinished_prompt = sequence
            else:
                self._decode(sequence, batch)

        decoding = len(batch.spans)
        budget = self.limits.prefill_chunk_size - decoding
        if decoding:
            budget = min(budget, mixed_prefill_tokens)
        written: set[bytes] = set()  # digests of the prompt pages that this step fills
        if unfinished_prompt:
            self._prefill(unfinished_prompt, budget, batch, written)
        while (
            self.waiting and self._free_indices and batch.prefill_tokens < budget and preemptions == self._preemptions
        ):
            sequence = next(iter(self.waiting.values()))
            if not self._admit(sequence, batch, written):
                break
            self._prefill(sequence, budget - batch.prefill_tokens, batch, written)
        # Steps run in order, so from the next one on these pages are as good as written.
        for sequence in batch.sequences[decoding:]:
            self._publish(sequence)
        return batch

    def reserve(self, sequence: Sequence, draft_tokens: int) -> int:
        """Make room for up to so many guesses after a decoding sequence's text, and say for how many."""
        draft_tokens = min(draft_tokens, sequence.room_for_drafts)
        # Nobody is preempted for a guess, so a page is left for each running sequence to grow into.
        while len(sequence.pages) < pages_for(sequence.computed + draft_tokens) and self.pool.available > len(
            self.running
        ):
            sequence.pages.append(self.pool.take())
        return min(draft_tokens, len(sequence.pages) * PAGE_TOKENS - sequence.computed)

    def add_draft_tokens(self, batch: Batch, sequence: Sequence, draft_tokens: list[tuple[int, int]]) -> None:
        """(token, parent) for which room is reserved. The batch must be recorded before the next is scheduled."""
        span = batch.spans[batch.sequences.index(sequence)]
        sequence.draft_in(span, draft_tokens)
        batch.draft_tokens += len(span.tokens) - 1

    def record(self, batch: Batch, samples: list[SampledToken]) -> None:
        cursor = 0
        for sequence, span in zip(batch.sequences, batch.spans, strict=True):
            if span.targets:
                self._record_scores(sequence, span, samples[cursor : cursor + len(span.targets)])
                cursor += len(span.targets)
            if span.parents:
                batch.kept.append(
                    (span, self._record_tree(sequence, span, samples[cursor : cursor + span.sample_count]))
                )
                cursor += span.sample_count
            elif span.sample:
                if not sequence.ended:
                    self._record_sample(sequence, samples[cursor])
                cursor += 1

    def audit(self) -> None:
        self.pool.audit(sequence.pages for sequence in self.running.values())
        seq_indices = sorted(self._free_indices + [sequence.seq_index for sequence in self.running.values()])
        assert seq_indices == list(range(self.limits.max_num_sequence)), "a seat is lost or shared"
        assert not any(sequence.pages for sequence in self.waiting.values()), "a waiting sequence holds pages"
        assert self.constrained == sum(sequence.matcher is not None for sequence in self.running.values())

    def _decode(self, sequence: Sequence, batch: Batch) -> None:
        position = sequence.computed
        if position + 1 >= sequence.limit or (sequence.pending and sequence.matcher):
            return  # its last token is on the way, or its mask depends on the one that is
        if position == len(sequence.pages) * PAGE_TOKENS:
            while not self.pool.available:
                if self._preempt_youngest() is sequence:
                    return
            sequence.pages.append(self.pool.take())
        token = PENDING if sequence.pending else sequence.tokens[position]
        span = Span(sequence.seq_index, (token,), position, sequence.pages, sequence.request.sampling)
        self._enter(sequence, span, True, batch)

    def _prefill(self, sequence: Sequence, budget: int, batch: Batch, written: set[bytes]) -> None:
        tokens, start = sequence.tokens, sequence.computed
        generates = len(tokens) < sequence.limit  # if not, nobody wants the last token's logits
        end = min(start + budget, len(tokens) if generates else len(tokens) - 1)
        if start < sequence.scored < end and sequence.scores_owed:
            end = sequence.scored  # targets start with a span, so what was scored before a preemption runs apart
        if sequence.request.tiles and (end := self._tile_slots.reach(sequence.request, start, end)) == start:
            batch.prefill_tokens += budget  # it waits for the encoder, as the last of the running
            return
        span = Span(sequence.seq_index, tokens[start:end], start, sequence.pages, sequence.request.sampling)
        if start == sequence.scored and sequence.scores_owed:
            span.targets = tokens[start + 1 : end + 1]
            sequence.scored += len(span.targets)
        self._enter(sequence, span, end == len(tokens), batch)
        if not sequence.ended:
            if sequence.request.tiles:
                span.tiles = self._tile_slots.place(sequence.request, start, end)
                batch.fresh_tiles += sum(placed.fresh for placed in span.tiles)
            written.update(sequence.digests[start // PAGE_TOKENS : end // PAGE_TOKENS])
            # A prompt that is left unfinished uses up the step, so that it stays the last of the running.
            batch.prefill_tokens += end - start if end >= len(tokens) - (not generates) else budget

    def _enter(self, sequence: Sequence, span: Span, sample: bool, batch: Batch) -> None:
        if sample:
            try:
                sequence.sample_in(span)
            except RequestError as error:
                return self._fail(sequence, str(error))
        sequence.computed += len(span.tokens)
        batch.spans.append(span)
        batch.sequences.append(sequence)

    def _admit(self, sequence: Sequence, batch: Batch, written: set[bytes]) -> bool:
        """Give the queue's head a seat, and pages for all the tokens it has, if they can be spared."""
        reusable: list[bytes] = []
        if self._prefix_cache:
            extend_digests(sequence.digests, sequence.tokens)
            reusable = sequence.digests[: sequence.reusable_tokens // PAGE_TOKENS]
        found = self.pool.find(reusable)
        if len(found) < len(reusable) and reusable[len(found)] in written:
            return False  # one step from now it can share those pages rather than compute them again
        fresh = pages_for(len(sequence.tokens)) - len(found)
        # A page is left for each running sequence to grow into, or the newcomer would be preempted straight away.
        if fresh + self.pool.count_idle(found) + len(self.running) > self.pool.available:
            return False
        self.pool.share(found)
        sequence.pages = array("i", found + [self.pool.take() for _ in range(fresh)])
        sequence.seq_index = self._free_indices.pop()
        sequence.published = len(found)
        sequence.computed = len(found) * PAGE_TOKENS
        sequence.owes_history = sequence.request.sampling.penalized
        self.constrained += sequence.matcher is not None
        self.running[sequence.request.id] = self.waiting.pop(sequence.request.id)
        if not sequence.started:
            sequence.started = True
            batch.started.append((sequence.request.id, min(sequence.computed, sequence.prompt_length)))
        return True

    def _publish(self, sequence: Sequence) -> None:
        whole = min(sequence.computed, len(sequence.tokens)) // PAGE_TOKENS
        if whole > sequence.published and self._prefix_cache:
            extend_digests(sequence.digests, sequence.tokens)
            for index in range(sequence.published, whole):
                self.pool.publish(sequence.pages[index], sequence.digests[index])
            sequence.published = whole

    def _record_scores(self, sequence: Sequence, span: Span, samples: list[SampledToken]) -> None:
        if sequence.ended:
            return
        if any(sampled.token < 0 for sampled in samples):
            return self._fail(sequence, NOTHING_TO_SAMPLE)
        self._output.scores.append((sequence.request.id, samples))
        if span.start + len(samples) + 1 == sequence.limit:
            self._finish(sequence, "length")

    def _record_sample(self, sequence: Sequence, sampled: SampledToken) -> None:
        request, token = sequence.request, sampled.token
        if token < 0:
            return self._fail(sequence, NOTHING_TO_SAMPLE)
        sequence.pending -= 1
        sequence.tokens.append(token)
        self._output.tokens.append((request.id, token, None if request.sampling.top_logprobs is None else sampled))
        if len(sequence.tokens) % PAGE_TOKENS < 2:  # a page has just become both known and computed, or may have
            self._publish(sequence)
        try:
            if token in request.stop_tokens or (sequence.matcher and sequence.matcher.accept(token)):
                self._finish(sequence, "stop")
            elif len(sequence.tokens) == sequence.limit:
                self._finish(sequence, "length")
        except RequestError as error:
            self._fail(sequence, str(error))

    def _record_tree(self, sequence: Sequence, span: Span, samples: list[SampledToken]) -> list[int]:
        """Follow the guesses for as long as they are what was drawn, and give the tokens that were passed."""
        children = {branch: index for index, branch in enumerate(zip(span.parents, span.tokens, strict=True))}
        path = [0]
        while not sequence.ended:
            self._record_sample(sequence, samples[path[-1]])
            if sequence.ended or not (child := children.get((path[-1], samples[path[-1]].token))):
                break
            path.append(child)
            sequence.computed += 1
            sequence.pending += 1
        self._drafted += len(span.tokens) - 1
        self._accepted += len(path) - 1
        return path

    def _preempt_youngest(self) -> Sequence:
        sequence = next(reversed(self.running.values()))
        self._release(sequence)
        self.waiting[sequence.request.id] = sequence
        self.waiting.move_to_end(sequence.request.id, last=False)
        self._preemptions += 1
        return sequence

    def _finish(self, sequence: Sequence, reason: Finish) -> None:
        self._output.finished.append((sequence.request.id, reason))
        self._end(sequence)

    def _fail(self, sequence: Sequence, message: str) -> None:
        self._output.failed.append((sequence.request.id, message))
        self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        sequence.ended = True
        if sequence.seq_index == NO_INDEX:
            del self.waiting[sequence.request.id]
        else:
            self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        del self.running[sequence.request.id]
        self.pool.release(sequence.pages)
        self._free_indices.append(sequence.seq_index)
        self.constrained -= sequence.matcher is not None
        sequence.seq_index, sequence.pages, sequence.computed, sequence.published = NO_INDEX, array("i"), 0, 0
