"""Continuous batching: which tokens run in the next step, and what its draws mean. Integers only.

First come, first served. When pages run out the youngest sequence gives up its own and is recomputed later, so the
oldest always advances and none starves. A step costs time in proportion to the batch; only the queue's head is read.
"""

from array import array
from collections import OrderedDict
from dataclasses import dataclass, field

from llmc.runtime.engine.cache.pages import PagePool, extend_digests
from llmc.runtime.engine.cache.tile_slots import TileSlots
from llmc.runtime.engine.sequence import NO_SEAT, Sequence
from llmc.runtime.messages.request import Finish, Guide, Load, Order, Report, RequestError, check_fits, longest_sequence
from llmc.runtime.messages.step import PAGE_TOKENS, PENDING, Draw, Limits, Span, pages_for

NOTHING_TO_DRAW = "No token could be drawn: the model's logits are not finite, or the request bans every token."


@dataclass(slots=True)
class Batch:
    spans: list[Span] = field(default_factory=list)
    sequences: list[Sequence] = field(default_factory=list)  # one for each span
    started: list[tuple[int, int]] = field(default_factory=list)  # (order id, cached tokens), on its first step ever
    prefill_tokens: int = 0
    fresh_tiles: int = 0
    guesses: int = 0
    kept: list[tuple[Span, list[int]]] = field(default_factory=list)  # for Model.keep, once it is recorded


class Scheduler:
    """Batches are recorded in the order scheduled, and at most one may be unrecorded when `schedule` is called."""

    def __init__(self, limits: Limits, *, prefix_cache: bool = True) -> None:
        self.limits = limits
        self.pool = PagePool(limits.pages)
        self.running: dict[int, Sequence] = {}  # oldest first; only the last can be partway through its prompt
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()  # oldest first, and all younger than the running
        self.guided = 0  # running sequences under a grammar
        self._prefix_cache = prefix_cache
        self._tile_slots = TileSlots(limits.tile_slots, shared=prefix_cache)
        self._seats = list(range(limits.max_num_sequence - 1, -1, -1))
        self._preemptions = self._guessed = self._accepted = 0
        self._workless: set[int] = set()  # orders for no tokens, which end in the next report
        self._report = Report([], [], [], [])

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting or self._workless)

    @property
    def load(self) -> Load:
        held = self.pool.size - self.pool.available
        totals = (self._preemptions, self._guessed, self._accepted, self._tile_slots.encoded)
        return Load(len(self.running), len(self.waiting), held, *totals)

    def add(self, order: Order, guide: Guide | None = None) -> None:
        """Queue an order, or raise RequestError if it could never run."""
        if not order.prompt:
            raise RequestError("The prompt is empty.", "prompt")
        if order.tiles and not self.limits.tile_slots:
            raise RequestError("This model takes only text.", "prompt")
        check_fits(len(order.prompt), order.max_tokens, self.limits, "prompt")
        sequence = Sequence(order, longest_sequence(self.limits), guide)
        if len(sequence.tokens) < sequence.limit or sequence.scores_owed:
            self.waiting[order.id] = sequence
        else:
            self._workless.add(order.id)

    def cancel(self, order_id: int) -> None:
        """Drop an order without a report. One that has already ended is ignored."""
        self._workless.discard(order_id)
        if sequence := self.running.get(order_id) or self.waiting.get(order_id):
            self._end(sequence)

    def take_report(self) -> Report:
        """Everything that happened since the last call."""
        while self._workless:
            self._report.finished.append((self._workless.pop(), "length"))
        report, self._report = self._report, Report([], [], [], [])
        return report

    def schedule(self, mixed_prefill_tokens: int, fresh_tiles: int = 1) -> Batch:
        """Choose a step. Beside sequences that are decoding, it takes at most `mixed_prefill_tokens` of prompts.

        The prompts' tokens may need up to `fresh_tiles` tiles to be encoded.
        """
        batch = Batch()
        self._tile_slots.begin_step(fresh_tiles)
        preemptions = self._preemptions
        unfinished_prompt = None
        for sequence in list(self.running.values()):
            if sequence.seat == NO_SEAT:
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
        while self.waiting and self._seats and batch.prefill_tokens < budget and preemptions == self._preemptions:
            sequence = next(iter(self.waiting.values()))
            if not self._admit(sequence, batch, written):
                break
            self._prefill(sequence, budget - batch.prefill_tokens, batch, written)
        # Steps run in order, so from the next one on these pages are as good as written.
        for sequence in batch.sequences[decoding:]:
            self._publish(sequence)
        return batch

    def reserve(self, sequence: Sequence, guesses: int) -> int:
        """Make room for up to so many guesses after a decoding sequence's text, and say for how many."""
        guesses = min(guesses, sequence.room_for_guesses)
        # Nobody is preempted for a guess, so a page is left for each running sequence to grow into.
        while len(sequence.pages) < pages_for(sequence.computed + guesses) and self.pool.available > len(self.running):
            sequence.pages.append(self.pool.take())
        return min(guesses, len(sequence.pages) * PAGE_TOKENS - sequence.computed)

    def add_guesses(self, batch: Batch, sequence: Sequence, guesses: list[tuple[int, int]]) -> None:
        """(token, parent) for which room is reserved. The batch must be recorded before the next is scheduled."""
        span = batch.spans[batch.sequences.index(sequence)]
        sequence.guess_in(span, guesses)
        batch.guesses += len(span.tokens) - 1

    def record(self, batch: Batch, draws: list[Draw]) -> None:
        cursor = 0
        for sequence, span in zip(batch.sequences, batch.spans, strict=True):
            if span.targets:
                self._record_scores(sequence, span, draws[cursor : cursor + len(span.targets)])
                cursor += len(span.targets)
            if span.parents:
                batch.kept.append((span, self._record_tree(sequence, span, draws[cursor : cursor + span.draws])))
                cursor += span.draws
            elif span.sample:
                if not sequence.ended:
                    self._record_sample(sequence, draws[cursor])
                cursor += 1

    def audit(self) -> None:
        self.pool.audit(sequence.pages for sequence in self.running.values())
        seats = sorted(self._seats + [sequence.seat for sequence in self.running.values()])
        assert seats == list(range(self.limits.max_num_sequence)), "a seat is lost or shared"
        assert not any(sequence.pages for sequence in self.waiting.values()), "a waiting sequence holds pages"
        assert self.guided == sum(sequence.guide is not None for sequence in self.running.values())

    def _decode(self, sequence: Sequence, batch: Batch) -> None:
        position = sequence.computed
        if position + 1 >= sequence.limit or (sequence.pending and sequence.guide):
            return  # its last token is on the way, or its mask depends on the one that is
        if position == len(sequence.pages) * PAGE_TOKENS:
            while not self.pool.available:
                if self._preempt_youngest() is sequence:
                    return
            sequence.pages.append(self.pool.take())
        token = PENDING if sequence.pending else sequence.tokens[position]
        span = Span(sequence.seat, (token,), position, sequence.pages, sequence.order.sampler)
        self._enter(sequence, span, True, batch)

    def _prefill(self, sequence: Sequence, budget: int, batch: Batch, written: set[bytes]) -> None:
        tokens, start = sequence.tokens, sequence.computed
        generates = len(tokens) < sequence.limit  # if not, nobody wants the last token's logits
        end = min(start + budget, len(tokens) if generates else len(tokens) - 1)
        if start < sequence.scored < end and sequence.scores_owed:
            end = sequence.scored  # targets start with a span, so what was scored before a preemption runs apart
        if sequence.order.tiles and (end := self._tile_slots.reach(sequence.order, start, end)) == start:
            batch.prefill_tokens += budget  # it waits for the encoder, as the last of the running
            return
        span = Span(sequence.seat, tokens[start:end], start, sequence.pages, sequence.order.sampler)
        if start == sequence.scored and sequence.scores_owed:
            span.targets = tokens[start + 1 : end + 1]
            sequence.scored += len(span.targets)
        self._enter(sequence, span, end == len(tokens), batch)
        if not sequence.ended:
            if sequence.order.tiles:
                span.tiles = self._tile_slots.place(sequence.order, start, end)
                batch.fresh_tiles += sum(placed.fresh for placed in span.tiles)
            written.update(sequence.digests[start // PAGE_TOKENS : end // PAGE_TOKENS])
            # A prompt that is left unfinished uses up the step, so that it stays the last of the running.
            batch.prefill_tokens += end - start if end >= len(tokens) - (not generates) else budget

    def _enter(self, sequence: Sequence, span: Span, sample: bool, batch: Batch) -> None:
        if sample:
            try:
                sequence.draw_in(span)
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
        sequence.seat = self._seats.pop()
        sequence.published = len(found)
        sequence.computed = len(found) * PAGE_TOKENS
        sequence.owes_history = sequence.order.sampler.penalized
        self.guided += sequence.guide is not None
        self.running[sequence.order.id] = self.waiting.pop(sequence.order.id)
        if not sequence.started:
            sequence.started = True
            batch.started.append((sequence.order.id, min(sequence.computed, sequence.prompt_length)))
        return True

    def _publish(self, sequence: Sequence) -> None:
        whole = min(sequence.computed, len(sequence.tokens)) // PAGE_TOKENS
        if whole > sequence.published and self._prefix_cache:
            extend_digests(sequence.digests, sequence.tokens)
            for index in range(sequence.published, whole):
                self.pool.publish(sequence.pages[index], sequence.digests[index])
            sequence.published = whole

    def _record_scores(self, sequence: Sequence, span: Span, draws: list[Draw]) -> None:
        if sequence.ended:
            return
        if any(draw.token < 0 for draw in draws):
            return self._fail(sequence, NOTHING_TO_DRAW)
        self._report.scores.append((sequence.order.id, draws))
        if span.start + len(draws) + 1 == sequence.limit:
            self._finish(sequence, "length")

    def _record_sample(self, sequence: Sequence, draw: Draw) -> None:
        order, token = sequence.order, draw.token
        if token < 0:
            return self._fail(sequence, NOTHING_TO_DRAW)
        sequence.pending -= 1
        sequence.tokens.append(token)
        self._report.tokens.append((order.id, token, None if order.sampler.top_logprobs is None else draw))
        if len(sequence.tokens) % PAGE_TOKENS < 2:  # a page has just become both known and computed, or may have
            self._publish(sequence)
        try:
            if token in order.stop_tokens or (sequence.guide and sequence.guide.accept(token)):
                self._finish(sequence, "stop")
            elif len(sequence.tokens) == sequence.limit:
                self._finish(sequence, "length")
        except RequestError as error:
            self._fail(sequence, str(error))

    def _record_tree(self, sequence: Sequence, span: Span, draws: list[Draw]) -> list[int]:
        """Follow the guesses for as long as they are what was drawn, and give the tokens that were passed."""
        children = {branch: index for index, branch in enumerate(zip(span.parents, span.tokens, strict=True))}
        path = [0]
        while not sequence.ended:
            self._record_sample(sequence, draws[path[-1]])
            if sequence.ended or not (child := children.get((path[-1], draws[path[-1]].token))):
                break
            path.append(child)
            sequence.computed += 1
            sequence.pending += 1
        self._guessed += len(span.tokens) - 1
        self._accepted += len(path) - 1
        return path

    def _preempt_youngest(self) -> Sequence:
        sequence = next(reversed(self.running.values()))
        self._unseat(sequence)
        self.waiting[sequence.order.id] = sequence
        self.waiting.move_to_end(sequence.order.id, last=False)
        self._preemptions += 1
        return sequence

    def _finish(self, sequence: Sequence, reason: Finish) -> None:
        self._report.finished.append((sequence.order.id, reason))
        self._end(sequence)

    def _fail(self, sequence: Sequence, message: str) -> None:
        self._report.failed.append((sequence.order.id, message))
        self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        sequence.ended = True
        if sequence.seat == NO_SEAT:
            del self.waiting[sequence.order.id]
        else:
            self._unseat(sequence)

    def _unseat(self, sequence: Sequence) -> None:
        del self.running[sequence.order.id]
        self.pool.release(sequence.pages)
        self._seats.append(sequence.seat)
        self.guided -= sequence.guide is not None
        sequence.seat, sequence.pages, sequence.computed, sequence.published = NO_SEAT, array("i"), 0, 0
