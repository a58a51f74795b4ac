"""Drafts with Medusa heads. From the state that gave the last token, head h proposes the one h + 1 places after it."""

import math
from collections.abc import Mapping
from typing import Protocol

from llmc.runtime.engine.sequence import Sequence
from llmc.runtime.engine.speculation.proposer import Candidate, Level, Proposer
from llmc.runtime.messages.step import SampledToken, SamplingParams

BY_RANK = (0.5, 0.12, 0.06, 0.04, 0.03, 0.02, 0.015, 0.01)  # how often a head's likeliest are right, until measured


class HeadedModel(Protocol):
    def run_head(
        self, head: int, wanted: Mapping[int, tuple[SamplingParams, int]], top: int
    ) -> dict[int, SampledToken]:
        """By seq_index, what the head samples with these parameters at this position, from the last step's states."""


class Medusa(Proposer):
    def __init__(self, model: HeadedModel, heads: int) -> None:
        self._model = model
        self.outlook = (BY_RANK,) * heads

    def deepen(self, sequences: list[Sequence], depth: int) -> list[Level]:
        wanted = {
            sequence.seq_index: (sequence.request.sampling, len(sequence.tokens) + depth) for sequence in sequences
        }
        samples = self._model.run_head(depth, wanted, len(BY_RANK))
        return [_level(samples.get(sequence.seq_index, SampledToken(-1))) for sequence in sequences]


def _level(sampled: SampledToken) -> Level:
    """The head's own sample comes first: it was made with the noise that the model will use."""
    logprobs = list(({sampled.token: sampled.logprob} | dict(sampled.top)).items())[: len(BY_RANK)]
    return [Candidate(token, math.exp(logprob)) for token, logprob in logprobs if token >= 0]
