"""Drafts with a smaller model, which samples with the same noise, so that the two also agree when sampling.

Its cache has the same page numbers as the model's. It reads a sequence only once it is asked to draft for it.
"""

import dataclasses
import functools
import math
from array import array
from weakref import WeakKeyDictionary

from llmc.runtime.engine.sequence import Sequence
from llmc.runtime.engine.speculation.proposer import Candidate, Level, Proposer
from llmc.runtime.messages.step import DRAFT_LAG, MAX_TREE_TOKENS, PAGE_TOKENS, Model, SamplingParams, Span, pages_for


@dataclasses.dataclass
class Reading:
    """What the draft's cache holds of a sequence."""

    pages: "array[int]"  # a preempted sequence comes back with others
    known: int = 0  # tokens of the text
    draft_tokens: list[int] = dataclasses.field(default_factory=list)  # made after those; all but the last are cached


@functools.lru_cache(maxsize=1024)
def _for_drafting(sampling: SamplingParams) -> SamplingParams:
    """Without penalties a seq_index holds no state, so any will do."""
    return dataclasses.replace(sampling, presence_penalty=0, frequency_penalty=0, repetition_penalty=1, top_logprobs=0)


class SmallDraft(Proposer):
    outlook = ((0.7,),) * MAX_TREE_TOKENS

    def __init__(self, model: Model, vocabulary: int) -> None:
        self._model, self._vocabulary = model, vocabulary
        self._readings: WeakKeyDictionary[Sequence, Reading] = WeakKeyDictionary()
        self._digests: dict[int, bytes] = {}  # of the whole pages in the draft's cache, for prompts that share them

    def lag(self, sequence: Sequence) -> int:
        if len(sequence.tokens) >= self._model.limits.context_window_size:
            return 0  # there is nothing to be done for it
        unread = len(sequence.tokens) - self._reading(sequence).known
        return unread - 1 if unread > DRAFT_LAG else 0

    def catch_up(self, sequence: Sequence) -> int:
        reading = self._reading(sequence)
        end = min(len(sequence.tokens) - 1, reading.known + self._model.limits.prefill_chunk_size)
        span = self._read(sequence, reading, end)
        self._model.submit([span])
        self._model.collect()
        return len(span.tokens)

    def deepen(self, sequences: list[Sequence], depth: int) -> list[Level]:
        limits, spans = self._model.limits, dict[Sequence, Span]()
        budget = limits.prefill_chunk_size
        for sequence in sequences:
            length = len(sequence.tokens)
            if length + depth >= limits.context_window_size or len(spans) == limits.max_num_sequence:
                continue
            if depth:
                span = self._span(sequence, self._readings[sequence].draft_tokens[-1:], length + depth - 1)
            elif length - (reading := self._reading(sequence)).known <= budget:
                span = self._read(sequence, reading, length)
                budget -= len(span.tokens)
            else:
                continue
            span.seq_index, span.sample, span.bias = len(spans), True, sequence.request.bias
            spans[sequence] = span
        levels: dict[Sequence, Level] = {}
        if spans:
            self._model.submit(list(spans.values()))
            for sequence, sampled in zip(spans, self._model.collect(), strict=True):
                self._readings[sequence].draft_tokens.append(sampled.token)
                levels[sequence] = [Candidate(sampled.token, math.exp(sampled.logprob))] if sampled.token >= 0 else []
        return [levels.get(sequence, []) for sequence in sequences]

    def _reading(self, sequence: Sequence) -> Reading:
        """Brought up to date: right draft tokens count as read, and so do pages that were read for another sequence."""
        reading, tokens, digests = self._readings.get(sequence), sequence.tokens, sequence.digests
        if reading is None or reading.pages is not sequence.pages:
            reading = self._readings[sequence] = Reading(sequence.pages)
        for draft_token, token in zip(reading.draft_tokens[:-1], tokens[reading.known :], strict=False):
            if draft_token != token:
                break
            reading.known += 1
        reading.draft_tokens.clear()
        while (page := reading.known // PAGE_TOKENS) < len(digests):
            if self._digests.get(sequence.pages[page]) != digests[page]:
                break
            reading.known = (page + 1) * PAGE_TOKENS
        reading.known = min(reading.known, len(tokens) - 1)  # the last is run for its logits
        return reading

    def _read(self, sequence: Sequence, reading: Reading, end: int) -> Span:
        start, reading.known = reading.known, end
        tokens = [token if token < self._vocabulary else 0 for token in sequence.tokens[start:end]]
        span = self._span(sequence, tokens, start)
        # The page before may have been completed by draft tokens.
        for page in range(max(start // PAGE_TOKENS - 1, 0), min(end // PAGE_TOKENS, len(sequence.digests))):
            self._digests[sequence.pages[page]] = sequence.digests[page]
        return span

    def _span(self, sequence: Sequence, tokens: list[int], start: int) -> Span:
        for page in sequence.pages[start // PAGE_TOKENS : pages_for(start + len(tokens))]:
            self._digests.pop(page, None)
        window_pages = [sequence.pages] * len(self._model.limits.window_pools)  # the draft frees no page early
        return Span(0, tokens, start, sequence.pages, _for_drafting(sequence.request.sampling), window_pages)
