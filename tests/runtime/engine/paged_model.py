"""A Model with no maths, whose tokens depend on everything a scheduler could get wrong."""

import zlib
from collections import deque
from collections.abc import Sequence

from llmc.runtime.messages.request import EngineRequest, longest_sequence
from llmc.runtime.messages.step import (
    PAGE_TOKENS,
    PENDING,
    EngineLimits,
    SampledToken,
    SamplingParams,
    Span,
    WindowPool,
)

VOCABULARY = 32
Slot = tuple[int, int, int]  # (page table, page, offset)


def fold(state: int, token: int) -> int:
    """Stands for a token's keys and values, which depend on all the tokens before it."""
    return zlib.crc32(bytes([token]), state + 1)


def choose(state: int, sampling: SamplingParams, output: Sequence[int], allowed: Sequence[int]) -> int:
    noise = (state, sampling.seed, sampling.choice, sorted(output) if sampling.penalized else None)
    return allowed[zlib.crc32(repr(noise).encode()) % len(allowed)] if allowed else -1


def score(state: int, target: int) -> SampledToken:
    return SampledToken(target, -float(fold(state, target)))


class ParityMatcher:
    """A grammar under which even and odd tokens alternate."""

    allows_all = False

    def __init__(self) -> None:
        self.last = 1

    def mask(self) -> bytes:
        return b"\x55" * 4 if self.last % 2 else b"\xaa" * 4

    def accept(self, token: int) -> bool:
        self.last = token
        return False

    def after(self, token: int) -> "ParityMatcher":
        further = ParityMatcher()
        further.accept(token)
        return further


def expected(request: EngineRequest, limits: EngineLimits) -> tuple[list[int], list[SampledToken]]:
    """A request's tokens and prompt scores, worked out with no pages and no scheduler."""
    state, scores, output = 0, [], []
    for index, token in enumerate(request.prompt):
        if index and request.scored is not None:
            scores.append(score(state, token))
        state = fold(state, token)
    while len(output) < min(request.max_tokens, longest_sequence(limits) - len(request.prompt)):
        allowed = range(len(output) % 2, VOCABULARY, 2) if request.grammar else range(VOCABULARY)
        banned = request.stop_tokens if len(output) < request.min_tokens else ()
        output.append(choose(state, request.sampling, output, [token for token in allowed if token not in banned]))
        state = fold(state, output[-1])
        if output[-1] in request.stop_tokens:
            break
    return output, scores


class PagedModel:
    def __init__(self, limits: EngineLimits, *, overlap_scheduling: bool = False) -> None:
        self.limits, self.overlap_scheduling = limits, overlap_scheduling
        self.steps: list[list[tuple[int, int]]] = []  # (start, tokens) of each span
        self.overlapped = 0  # steps submitted before the one before was collected
        self._cache: dict[Slot, tuple[int, int]] = {}  # (token, state)
        self._states: dict[int, int] = {}  # of the recurrent layers, by slot
        self._journal: dict[int, list[int]] = {}  # by seq_index, the state after each token of its chain
        self._last: dict[int, int] = {}
        self._outputs: dict[int, list[int]] = {}
        self._results: deque[list[SampledToken]] = deque()
        self._tree_outputs: dict[int, list[list[int]]] = {}  # by seq_index, the output after each token of its tree

    def submit(self, spans: Sequence[Span]) -> None:
        limits = self.limits
        assert len(self._results) <= self.overlap_scheduling
        assert 0 < sum(len(span.tokens) for span in spans) <= limits.prefill_chunk_size
        assert len({span.seq_index for span in spans} & set(range(limits.max_num_sequence))) == len(spans)
        self.overlapped += len(self._results)
        self.steps.append([(span.start, len(span.tokens)) for span in spans])
        written: dict[Slot, tuple[int, int]] = {}  # unseen by the step's other spans
        self._read: set[Slot] = set()
        self._written_states: dict[int, int] = {}
        self._results.append([sampled for span in spans for sampled in self._run(span, written)])
        self._cache |= written
        self._states |= self._written_states
        sources = {limits.source_slot(span) for span in spans} - {span.seq_index for span in spans}
        assert not sources & self._written_states.keys(), "a snapshot is overwritten while it is read"

    def collect(self) -> list[SampledToken]:
        return self._results.popleft()

    def keep(self, span: Span, path: Sequence[int]) -> None:
        assert not self._results
        for table in range(not self.limits.has_full_layers, 1 + len(span.window_pages)):
            for depth, index in enumerate(path):
                self._cache[_slot(span, table, span.start + depth)] = self._cache[
                    _slot(span, table, span.start + index)
                ]
        if self.limits.has_state:
            self._states[span.seq_index] = self._journal.pop(span.seq_index)[path[-1]]
        self._outputs[span.seq_index] = self._tree_outputs.pop(span.seq_index)[path[-1]]

    def _run(self, span: Span, written: dict[Slot, tuple[int, int]]) -> list[SampledToken]:
        assert span.tokens and span.start + len(span.tokens) <= self.limits.context_window_size
        assert len(span.targets) <= len(span.tokens) - span.sample
        pools = [WindowPool(0, self.limits.pages), *self.limits.window_pools]
        for pool, pages in zip(pools, (span.pages, *span.window_pages), strict=True):
            assert all(0 <= page < pool.pages for page in pages)
        tables = range(not self.limits.has_full_layers, len(pools))
        # Every token that a layer sees must follow from the one before, and all layers must agree on the last.
        ends = set()
        for table in tables:
            first = max(0, span.start - pools[table].window + 1) if table else 0
            state = None if first else 0
            for position in range(first, span.start):
                slot = _slot(span, table, position)
                assert slot not in written, "a page in use was given away"
                token, stored = self._cache[slot]
                assert state is None or stored == fold(state, token), "a page holds another text's keys"
                state = stored
                self._read.add(slot)
            ends.add(state)
        if self.limits.has_state:
            ends.add(0 if (source := self.limits.source_slot(span)) < 0 else self._states[source])
        (state,) = ends
        samples, states = [], []
        for index, token in enumerate(span.tokens):
            token = self._last[span.seq_index] if token == PENDING else token
            state = fold(states[span.parents[index]] if span.parents and index else state, token)
            states.append(state)
            for slot in (_slot(span, table, span.start + index) for table in tables):
                assert slot not in written and slot not in self._read, "a span writes to a slot that is in use"
                written[slot] = token, state
            if index < len(span.targets):
                samples.append(score(state, span.targets[index]))
        if self.limits.has_state:
            self._write_states(span, states)
        if span.sample:
            if span.history:
                self._outputs[span.seq_index] = list(span.history[1])
            output = self._outputs.setdefault(span.seq_index, [])
            if span.parents:
                return samples + self._sample_tree(span, states, output)
            output.append(choose(state, span.sampling, output, _allowed(span, span.mask)))
            self._last[span.seq_index] = max(output[-1], 0)
            samples.append(SampledToken(output[-1]))
        return samples

    def _write_states(self, span: Span, states: list[int]) -> None:
        if span.parents:
            assert list(span.parents) == list(range(-1, len(states) - 1)), "a tree that is no chain"
            self._journal[span.seq_index] = states
        else:
            self._written_states[span.seq_index] = states[-1]
        for tokens, number in span.snapshots:
            slot = self.limits.max_num_sequence + number
            assert tokens % PAGE_TOKENS == 0 and span.start < tokens and 0 <= number < self.limits.snapshots
            assert slot not in self._written_states, "two snapshots share a slot"
            self._written_states[slot] = states[tokens - span.start - 1]

    def _sample_tree(self, span: Span, states: list[int], output: list[int]) -> list[SampledToken]:
        before = [output]
        for token, parent in zip(span.tokens[1:], span.parents[1:], strict=True):
            before.append([*before[parent], token])
        masks = [span.mask, *span.draft_masks] if span.mask else [None] * len(states)
        self._tree_outputs[span.seq_index] = outputs = [
            [*text, choose(state, span.sampling, text, _allowed(span, mask))]
            for text, state, mask in zip(before, states, masks, strict=True)
        ]
        self._last.pop(span.seq_index, None)  # after a tree, the device does not know which token came last
        return [SampledToken(text[-1]) for text in outputs]


def _slot(span: Span, table: int, position: int) -> Slot:
    return table, (span.pages, *span.window_pages)[table][position // PAGE_TOKENS], position % PAGE_TOKENS


def _allowed(span: Span, mask: bytes | None) -> list[int]:
    banned = {token for token, amount in span.bias if amount == float("-inf")}
    bits = int.from_bytes(mask, "little") if mask else -1
    return [token for token in range(VOCABULARY) if bits >> token & 1 and token not in banned]
