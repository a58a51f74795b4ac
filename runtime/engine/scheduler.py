"""Continuous batching: which tokens run in the next step, and what its samples mean. Integers only.

First come, first served, but for short prompts, which may pass a long one. When pages run out the youngest sequence
gives up its own and is recomputed later, so the oldest always advances and none starves. A step costs time in
proportion to the batch: the queue is read no further than the batch has room for.
"""

import itertools
from collections import OrderedDict
from dataclasses import dataclass, field

from llmc.runtime.engine.cache.manager import CacheManager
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
from llmc.runtime.messages.step import PAGE_TOKENS, PENDING, EngineLimits, SampledToken, Span

NOTHING_TO_SAMPLE = "No token could be sampled: the model's logits are not finite, or the request bans every token."
HASHED_TOKENS = 32768  # of waiting prompts in one step, to find the short ones; that takes about 2 ms


@dataclass(slots=True)
class Batch:
    spans: list[Span] = field(default_factory=list)
    sequences: list[Sequence] = field(default_factory=list)  # one for each span
    started: list[tuple[int, int]] = field(default_factory=list)  # (request id, cached tokens), on its first step ever
    prefill_tokens: int = 0
    fresh_tiles: int = 0
    draft_tokens: int = 0
    written: set[bytes] = field(default_factory=set)  # the digests of the prompt pages that it fills
    kept: list[tuple[Span, list[int]]] = field(default_factory=list)  # for Model.keep, once it is recorded


class Scheduler:
    """Batches are recorded in the order scheduled, and at most one may be unrecorded when `schedule` is called."""

    def __init__(self, limits: EngineLimits, *, prefix_cache: bool = True) -> None:
        self.limits, prefix_cache = limits, prefix_cache and not limits.whole_prompts
        self.running: dict[int, Sequence] = {}  # oldest first
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()  # likewise
        self.constrained = 0  # running sequences under a grammar
        self._cache = CacheManager(limits, prefix_cache=prefix_cache)
        self._tile_slots = TileSlots(limits.tile_slots, shared=prefix_cache)
        self._free_indices = list(range(limits.max_num_sequence - 1, -1, -1))
        self._arrivals = itertools.count()
        self._preemptions = self._drafted = self._accepted = 0
        self._workless: set[int] = set()  # requests for no tokens, which end in the next output
        self._output = StepOutput([], [], [], [])

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting or self._workless)

    @property
    def stats(self) -> SchedulerStats:
        totals = (self._preemptions, self._drafted, self._accepted, self._tile_slots.encoded)
        return SchedulerStats(len(self.running), len(self.waiting), self._cache.pages_held, *totals)

    def add(self, request: EngineRequest, matcher: GrammarMatcher | None = None) -> None:
        """Queue a request, or raise RequestError if it could never run."""
        if not request.prompt:
            raise RequestError("The prompt is empty.", "prompt")
        if request.tiles and not self.limits.tile_slots:
            raise RequestError("This model takes only text.", "prompt")
        check_fits(len(request.prompt), request.max_tokens, self.limits, "prompt")
        sequence = Sequence(request, longest_sequence(self.limits), matcher, next(self._arrivals))
        if len(request.prompt) + len(request.output) < sequence.limit or sequence.scores_owed:
            self.waiting[request.id] = sequence
        else:
            self._workless.add(request.id)

    def cancel(self, request_id: int) -> None:
        """Drop a request without any output. One that has already ended is ignored."""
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
        batch, preemptions, unfinished = Batch(), self._preemptions, list[Sequence]()
        self._tile_slots.begin_step(fresh_tiles)
        running = list(self.running.values())
        for sequence in running:
            self._cache.commit(sequence)
        for sequence in running:
            if sequence.seq_index == NO_INDEX:
                break  # preempted just now, as were all after it
            if sequence.computed >= len(sequence.tokens) - 1 and not sequence.scores_owed:
                self._decode(sequence, batch)
            elif self._make_room(sequence):
                unfinished.append(sequence)

        budget = self.limits.prefill_chunk_size - len(batch.spans)
        if batch.spans:
            budget = min(budget, mixed_prefill_tokens)
        admitting = preemptions == self._preemptions
        if unfinished and admitting:
            self._start_short_prompts(batch, budget // 2, unfinished)
            if batch.prefill_tokens:  # their first tokens should not wait for a whole chunk either
                budget = min(budget, max(mixed_prefill_tokens, 2 * batch.prefill_tokens))
        for sequence in unfinished:
            admitting &= self._prefill(sequence, budget, batch)
        while admitting and self.waiting and self._free_indices and batch.prefill_tokens < budget:
            sequence = next(iter(self.waiting.values()))
            if self.limits.whole_prompts and batch.prefill_tokens + sequence.prompt_length > budget:
                break
            cached = self._cache.match(sequence)
            if sequence.next_digest(cached) in batch.written:
                break  # one step from now it can share that page, rather than compute it again
            admitting = self._admit(sequence, cached, self._spare(), batch) and self._prefill(sequence, budget, batch)
        return batch

    def reserve(self, sequence: Sequence, count: int) -> int:
        """Make room for up to so many draft tokens after a decoding sequence's text, and say for how many."""
        end = sequence.computed + min(count, sequence.room_for_drafts)
        return self._cache.reserve_drafts(sequence, end, spare=len(self.running)) - sequence.computed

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
                    (self._record_vector if self.limits.pooled else self._record_sample)(sequence, samples[cursor])
                cursor += 1

    def audit(self) -> None:
        self._cache.audit(self.running.values())
        indices = sorted(self._free_indices + [sequence.seq_index for sequence in self.running.values()])
        assert indices == list(range(self.limits.max_num_sequence)), "a sequence index is lost or shared"
        assert not any(sequence.tables for sequence in self.waiting.values()), "a waiting sequence holds pages"
        assert self.constrained == sum(sequence.matcher is not None for sequence in self.running.values())
        for queue in (self.running, self.waiting):
            assert all(a.arrival < b.arrival for a, b in itertools.pairwise(queue.values())), "a queue is out of order"

    def _spare(self) -> list[int]:
        """A page is left for each running sequence to grow into, or a newcomer would be preempted straight away."""
        return self._cache.spare(len(self.running))

    def _make_room(self, sequence: Sequence) -> bool:
        """For its next token, by preempting younger sequences. False if it had to go itself."""
        while not self._cache.reserve(sequence, sequence.computed + 1):
            if self._preempt_youngest() is sequence:
                return False
        return True

    def _decode(self, sequence: Sequence, batch: Batch) -> None:
        position = sequence.computed
        if position + 1 >= sequence.limit or (sequence.pending and sequence.matcher):
            return  # its last token is on the way, or its mask depends on the one that is
        if position < sequence.capacity or self._make_room(sequence):
            token = PENDING if sequence.pending else sequence.tokens[position]
            self._enter(sequence, sequence.span((token,)), True, batch)

    def _start_short_prompts(self, batch: Batch, budget: int, unfinished: list[Sequence]) -> None:
        """While long prompts are being read, start the waiting ones that need no more than `budget` tokens together.

        One may pass others in the queue only if that leaves a seq_index and pages for each of them.
        """
        spare, hashed = self._spare(), 0
        for sequence in list(itertools.islice(self.waiting.values(), len(self._free_indices))):
            least = len(sequence.tokens) - (budget - batch.prefill_tokens)  # that must come from the prefix cache
            if not sequence.request.tiles and (least <= 0 or hashed < HASHED_TOKENS):
                hashed += len(sequence.tokens) - len(sequence.digests) * PAGE_TOKENS
                if self._start_if_cached(sequence, least, spare, batch, unfinished):
                    self._prefill(sequence, budget, batch)
                    spare = [pages + 1 for pages in spare]
                    continue
            if not self._cache.set_aside(sequence, spare):
                return

    def _start_if_cached(
        self, sequence: Sequence, least: int, spare: list[int], batch: Batch, unfinished: list[Sequence]
    ) -> bool:
        """Admit it if the prefix cache has `least` of its tokens, unless waiting would let it share the next page."""
        if not self._cache.may_match(sequence, least) or (cached := self._cache.match(sequence)) < least:
            return False
        digest, page = sequence.next_digest(cached), cached // PAGE_TOKENS
        if digest in batch.written or any([digest] == other.digests[page : page + 1] for other in unfinished):
            return False
        return self._admit(sequence, cached, spare, batch)

    def _prefill(self, sequence: Sequence, budget: int, batch: Batch) -> bool:
        """Add its next chunk, until the batch has `budget` tokens of prompts. Says whether that was its last."""
        tokens, start = sequence.tokens, sequence.computed
        last = len(tokens) - (len(tokens) == sequence.limit)  # if it generates nothing, its last token need not run
        end = min(start + budget - batch.prefill_tokens, last)
        if start < sequence.scored < end and sequence.scores_owed:
            end = sequence.scored  # targets start with a span, so what was scored before a preemption runs apart
        end = self._cache.reserve_some(sequence, end, spare=len(self.running) - 1)
        if sequence.request.tiles:
            end = self._tile_slots.reach(sequence.request, start, end)
        if end == start:
            return False
        span = sequence.span(tokens[start:end])
        if start == sequence.scored and sequence.scores_owed:
            span.targets = tokens[start + 1 : end + 1]
            sequence.scored += len(span.targets)
        self._enter(sequence, span, end == len(tokens), batch)
        if not sequence.ended:
            if sequence.request.tiles:
                span.tiles = self._tile_slots.place(sequence.request, start, end)
                batch.fresh_tiles += sum(placed.fresh for placed in span.tiles)
            shareable = self._cache.shareable(sequence, end)
            batch.written.update(sequence.digests[start // PAGE_TOKENS : shareable // PAGE_TOKENS])
            batch.prefill_tokens += end - start
        return end == last

    def _enter(self, sequence: Sequence, span: Span, sample: bool, batch: Batch) -> None:
        if sample:
            try:
                sequence.sample_in(span)
            except RequestError as error:
                return self._fail(sequence, str(error))
        self._cache.place(sequence, span)
        sequence.computed += len(span.tokens)
        batch.spans.append(span)
        batch.sequences.append(sequence)

    def _admit(self, sequence: Sequence, cached_tokens: int, spare: list[int], batch: Batch) -> bool:
        """Start a waiting sequence, if there are pages for it."""
        if not self._cache.admit(sequence, cached_tokens, spare):
            return False
        sequence.seq_index = self._free_indices.pop()
        sequence.owes_history = sequence.request.sampling.penalized
        self.constrained += sequence.matcher is not None
        passed = list(
            itertools.takewhile(lambda other: other.arrival > sequence.arrival, reversed(self.running.values()))
        )
        self.running[sequence.request.id] = self.waiting.pop(sequence.request.id)
        for other in reversed(passed):
            self.running[other.request.id] = self.running.pop(other.request.id)
        if not sequence.started:
            sequence.started = True
            batch.started.append((sequence.request.id, min(cached_tokens, sequence.prompt_length)))
        return True

    def _record_scores(self, sequence: Sequence, span: Span, samples: list[SampledToken]) -> None:
        if sequence.ended:
            return
        if any(sampled.token < 0 for sampled in samples):
            return self._fail(sequence, NOTHING_TO_SAMPLE)
        self._output.scores.append((sequence.request.id, samples))
        if span.start + len(samples) + 1 == sequence.limit:
            self._finish(sequence, "length")

    def _record_vector(self, sequence: Sequence, vector: object) -> None:
        self._output.scores.append((sequence.request.id, [vector]))
        self._finish(sequence, "length")

    def _record_sample(self, sequence: Sequence, sampled: SampledToken) -> None:
        request, token = sequence.request, sampled.token
        if token < 0:
            return self._fail(sequence, NOTHING_TO_SAMPLE)
        sequence.pending -= 1
        sequence.tokens.append(token)
        self._output.tokens.append((request.id, token, None if request.sampling.top_logprobs is None else sampled))
        try:
            if token in request.stop_tokens or (sequence.matcher and sequence.matcher.accept(token)):
                self._finish(sequence, "stop")
            elif len(sequence.tokens) == sequence.limit:
                self._finish(sequence, "length")
            elif sequence.matcher and sequence.matcher.allows_all:  # so that its steps overlap again
                sequence.matcher = None
                self.constrained -= sequence.seq_index != NO_INDEX
        except RequestError as error:
            self._fail(sequence, str(error))

    def _record_tree(self, sequence: Sequence, span: Span, samples: list[SampledToken]) -> list[int]:
        """Follow the draft tokens for as long as they are what was sampled, and give the path that was accepted."""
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
        older = list(itertools.takewhile(lambda other: other.arrival < sequence.arrival, self.waiting.values()))
        self.waiting[sequence.request.id] = sequence
        for ahead in (sequence, *reversed(older)):
            self.waiting.move_to_end(ahead.request.id, last=False)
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
        self._cache.release(sequence)
        self._free_indices.append(sequence.seq_index)
        self.constrained -= sequence.matcher is not None
        sequence.seq_index = NO_INDEX
