"""Draft tokens in the scheduler, and the choice of how many to make, with no TVM and a made-up clock."""

import functools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize

from llmc.runtime.engine.engine import Engine
from llmc.runtime.engine.speculation import tree
from llmc.runtime.engine.speculation.ngram import LONGEST_MATCH, SHORTEST_MATCH, longest_match
from llmc.runtime.engine.speculation.proposer import Candidate, Proposer
from llmc.runtime.engine.speculation.speculator import Speculator
from llmc.runtime.messages.request import EngineRequest
from tests.runtime.engine import test_scheduler
from tests.runtime.engine.paged_model import VOCABULARY, PagedModel, expected
from tests.runtime.engine.test_scheduler import ROOMY, both_loops, text


class Oracle(Proposer):
    """Knows the answer, and is right with a set chance, at any rank."""

    def __init__(self, limits, chance, ranks=1):
        self.chance, self.outlook = chance, ((0.7, 0.2)[:ranks],) * 6
        self._answer = functools.cache(lambda sequence: expected(sequence.request, limits)[0])
        self._random, self.spend = random.Random(0), lambda: None

    def deepen(self, sequences, depth):
        self.spend()
        return [self._level(sequence, depth) for sequence in sequences]

    def _level(self, sequence, depth):
        answer = self._answer(sequence)[len(sequence.tokens) - sequence.prompt_length + depth :] or [0]
        first = answer[0] + (self._random.random() >= self.chance)
        tokens = [(first + 2 * rank) % VOCABULARY for rank in range(len(self.outlook[0]))]
        self._random.shuffle(tokens)
        return list(map(Candidate, tokens, self.outlook[0]))


class SpeculativeTraffic(test_scheduler.Traffic):
    @initialize(
        limits=test_scheduler.small_limits(),
        overlap_scheduling=st.booleans(),
        prefix_cache=st.booleans(),
        length=st.sampled_from([0, 1, 7, 30]),
    )
    def start(self, limits, overlap_scheduling, prefix_cache, length):
        super().start(limits, overlap_scheduling, prefix_cache)
        clock = functools.partial(next, iter(range(1, 10**9)))
        speculator = Speculator(Oracle(limits, 0.8, ranks=2), limits, draft_length=length, clock=clock)
        self.engine = Engine(self.engine.model, prefix_cache=prefix_cache, speculator=speculator)


TestSpeculativeTraffic = SpeculativeTraffic.TestCase
TestSpeculativeTraffic.settings = settings(max_examples=100, stateful_step_count=25, deadline=None, derandomize=True)


class Timed(PagedModel):
    """Bound by memory up to `free` tokens a step, and by arithmetic beyond. A level of draft tokens costs `level`."""

    def __init__(self, chance, free=4, level=0.1, overlap_scheduling=False, draft_length=0):
        super().__init__(ROOMY, overlap_scheduling=overlap_scheduling)
        self.now, self.free, self.oracle = 0.0, free, Oracle(ROOMY, chance)
        self.oracle.spend = lambda: setattr(self, "now", self.now + level)
        device = "cuda" if overlap_scheduling else "cpu"
        self.speculator = Speculator(
            self.oracle, ROOMY, draft_length=draft_length, device=device, clock=lambda: self.now
        )

    def collect(self):
        samples = super().collect()
        self.now += max(1, len(samples) / self.free)
        return samples

    def speed_up(self, streams=1, tokens=400):
        began, requests = self.now, [EngineRequest(n, text(5, n), tokens) for n in range(streams)]
        self.steps.clear()
        output = Engine(self, speculator=self.speculator).generate(requests)
        assert output == {request.id: expected(request, ROOMY)[0] for request in requests}
        return tokens * max(1, streams / self.free) / (self.now - began)


@both_loops
def test_good_draft_tokens_are_used(overlap_scheduling):
    assert Timed(0.85, overlap_scheduling=overlap_scheduling).speed_up() > 2


@both_loops
def test_bad_draft_tokens_are_given_up_and_tried_again(overlap_scheduling):
    model = Timed(0.0, overlap_scheduling=overlap_scheduling)
    assert model.speed_up() > 0.96
    model.oracle.chance = 0.85
    assert model.speed_up() > 1.5


def test_a_slow_first_draft_token_does_not_end_the_drafting():
    model = Timed(0.85)
    delays = iter([30.0])
    model.oracle.spend = lambda: setattr(model, "now", model.now + next(delays, 0.1))
    assert model.speed_up() > 1.7


def test_a_batch_that_fills_the_device_hardly_draft_tokens():
    assert Timed(0.6).speed_up(streams=8) > 0.96


def test_a_proposer_that_costs_more_than_it_brings_is_given_up():
    assert Timed(0.7, level=1.0).speed_up() > 0.95


def test_a_fixed_length_holds_however_bad_the_draft_tokens():
    model = Timed(0.0, draft_length=3)
    model.speed_up(tokens=30)
    assert [count for ((_, count),) in model.steps[1:]] == [4] * 26 + [3, 2, 1]


@settings(derandomize=True, deadline=None)
@given(st.text("abc", min_size=1, max_size=80))
def test_the_longest_match_is_the_one_that_a_plain_search_finds(string):
    lengths = range(SHORTEST_MATCH, LONGEST_MATCH + 1)
    matches = [(n, end) for n in lengths for end in range(n, len(string)) if string[end - n : end] == string[-n:]]
    assert longest_match(string) == max(matches, default=(0, 0))


def test_a_tree_takes_the_likeliest_paths_and_is_no_deeper_than_its_levels():
    levels = [(0.6, 0.25), (0.5, 0.1)]
    nodes = list(tree.likeliest(lambda _, depth: levels[depth] if depth < 2 else (), [63], 0.0))
    assert [node.chance for node in nodes] == pytest.approx([0.6, 0.3, 0.25, 0.125, 0.06, 0.025])
    assert [node.parent for node in nodes] == [0, 1, 0, 3, 1, 3]
