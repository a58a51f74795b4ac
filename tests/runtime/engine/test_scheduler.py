"""The scheduler and the engine loop, with no TVM."""

import dataclasses
import sys
from collections.abc import Callable

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from llmc.runtime.engine.engine import Engine
from llmc.runtime.engine.scheduler import Scheduler
from llmc.runtime.grammar.token_rules import AnyToken, BudgetMatcher
from llmc.runtime.messages.request import EngineRequest, ReasoningBudget, RequestError, longest_sequence
from llmc.runtime.messages.step import EngineLimits, SampledToken, SamplingParams, WindowPool, window_span
from tests.runtime.engine.paged_model import VOCABULARY, PagedModel, ParityMatcher, expected

ROOMY = EngineLimits(pages=256, max_num_sequence=8, prefill_chunk_size=1024, context_window_size=2048)
both_loops = pytest.mark.parametrize("overlap_scheduling", [False, True])


def text(length: int, salt: int = 0) -> list[int]:
    return [(at * at + salt * (at + 1)) % VOCABULARY for at in range(length)]


@st.composite
def small_limits(draw) -> EngineLimits:
    """With up to two windows, whose pools go down to the least that is allowed, and perhaps recurrent layers."""
    pages, windows = draw(st.integers(1, 12)), draw(st.lists(st.sampled_from([2, 16, 17, 18, 40]), max_size=2))
    pools = tuple(
        WindowPool(size, min(pages, window_span(size) + draw(st.sampled_from([0, 1, 5])))) for size in windows
    )
    sequences, chunk = draw(st.integers(1, 5)), draw(st.sampled_from([5, 16, 23, 200]))
    limits = EngineLimits(pages, sequences, chunk, 120, 0, pools, has_full_layers=not pools or draw(st.booleans()))
    snapshots = draw(st.sampled_from([None, None, None, 0, 1, 2, 8]))
    return limits if snapshots is None else limits._replace(has_state=True, snapshots=snapshots)


class Traffic(RuleBasedStateMachine):
    """Arrivals, cancellations and steps in any order, against a cache that is usually too small."""

    @initialize(
        limits=small_limits(),
        overlap_scheduling=st.booleans(),
        prefix_cache=st.booleans(),
    )
    def start(self, limits: EngineLimits, overlap_scheduling: bool, prefix_cache: bool) -> None:
        self.limits = limits
        self.engine = Engine(PagedModel(limits, overlap_scheduling=overlap_scheduling), prefix_cache=prefix_cache)
        self.live: dict[int, tuple[EngineRequest, list[int], list[SampledToken]]] = {}
        self.deadlines: dict[int, int] = {}
        self.arrivals = self.steps = 0

    @rule(
        pieces=st.lists(
            st.tuples(st.sampled_from([1, 2, 14, 15, 16, 16, 17]), st.integers(0, 1)), min_size=1, max_size=4
        ),
        max_tokens=st.sampled_from([0, 1, 2, 17, 40, 1000]),
        stops=st.sampled_from([frozenset(), frozenset({3})]),
        min_tokens=st.sampled_from([0, 9]),
        penalty=st.sampled_from([0.0, 1.0]),
        scored=st.sampled_from([None, None, 0]),
        grammar=st.sampled_from([None, None, "parity"]),
        copies=st.integers(1, 3),
    )
    def arrive(self, pieces, max_tokens, stops, min_tokens, penalty, scored, grammar, copies) -> None:
        prompt = [token for length, salt in pieces for token in text(length, salt)]
        for choice in range(copies):
            self.arrivals += 1
            sampling = SamplingParams(choice=choice, presence_penalty=penalty)
            request = EngineRequest(
                self.arrivals, prompt, max_tokens, sampling, stops, min_tokens, (), grammar, (), scored
            )
            if len(prompt) + min(max_tokens, 1) > longest_sequence(self.limits):
                with pytest.raises(RequestError, match=f"{len(prompt)} tokens.* {longest_sequence(self.limits)}"):
                    self.engine.add(request)
                continue
            self.engine.add(request, ParityMatcher() if grammar else None)
            self.live[request.id] = request, [], []
            # The oldest request always advances, by a token in two steps at worst. So one ends within the work of
            # those that were there before it, whatever arrives later.
            ahead = (len(one.prompt) + len(expected(one, self.limits)[0]) + 1 for one, _, _ in self.live.values())
            self.deadlines[request.id] = self.steps + 2 * sum(ahead)

    @precondition(lambda self: self.live)
    @rule(which=st.integers(0, 100))
    def cancel(self, which: int) -> None:
        request_id = list(self.live)[which % len(self.live)]
        self.engine.cancel(request_id)
        del self.live[request_id]

    @rule(count=st.sampled_from([1, 1, 2, 7, 20]))
    def run(self, count: int) -> None:
        for _ in range(count):
            step_output = self.engine.step()
            self.steps += 1
            assert not step_output.failed
            for request_id, samples in step_output.scores:
                self.live[request_id][2].extend(samples)
            for request_id, token, _ in step_output.tokens:
                self.live[request_id][1].append(token)
            for request_id, reason in step_output.finished:
                request, tokens, scores = self.live.pop(request_id)
                assert (tokens, scores) == expected(request, self.limits)
                assert reason == ("stop" if set(tokens[-1:]) & request.stop_tokens else "length")
            assert all(self.steps <= self.deadlines[request_id] for request_id in self.live)

    @invariant()
    def pages_and_indices_are_conserved(self) -> None:
        self.engine.scheduler.audit()

    def teardown(self) -> None:
        if hasattr(self, "engine"):
            while self.live:
                self.run(1)
            self.run(1)
            self.engine.scheduler.audit()
            assert not self.engine.busy and self.engine.scheduler.stats.pages_held == 0


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=250, stateful_step_count=25, deadline=None, derandomize=True)


@both_loops
def test_preempted_sequences_are_recomputed(overlap_scheduling: bool) -> None:
    limits = ROOMY._replace(pages=8)
    requests = [EngineRequest(n, text(20, n), 60, SamplingParams(seed=n, frequency_penalty=1)) for n in range(6)]
    engine = Engine(PagedModel(limits, overlap_scheduling=overlap_scheduling))
    assert engine.generate(requests) == {request.id: expected(request, limits)[0] for request in requests}
    assert engine.scheduler.stats.preemptions > 0


def test_overlap_scheduling_overlaps_every_step_and_wastes_none() -> None:
    model = PagedModel(ROOMY, overlap_scheduling=True)
    Engine(model).generate([EngineRequest(0, text(5), 30), EngineRequest(1, text(9), 30)])
    assert (len(model.steps), model.overlapped) == (30, 29)


def test_a_grammar_does_not_stall_the_pipeline_for_others() -> None:
    model = PagedModel(ROOMY, overlap_scheduling=True)
    engine = Engine(model)
    engine.add(EngineRequest(0, text(5), 40))
    engine.add(EngineRequest(1, text(5), 40, grammar="parity"), ParityMatcher())
    for _ in range(40):
        engine.step()
    assert (len(model.steps), model.overlapped) == (40, 39)


def test_a_long_prompt_is_chunked_beside_running_streams() -> None:
    scheduler = Scheduler(ROOMY)
    scheduler.add(EngineRequest(0, text(4), 100))
    scheduler.record(scheduler.schedule(64), [SampledToken(1)])
    scheduler.add(EngineRequest(1, text(640), 1))
    for _ in range(10):
        batch = scheduler.schedule(64)
        assert [len(span.tokens) for span in batch.spans] == [1, 64]
        scheduler.record(batch, [SampledToken(1)] * sum(span.sample for span in batch.spans))
    assert scheduler.take_output().finished == [(1, "length")]


def first_steps(engine: Engine) -> dict[int, int]:
    """Runs it dry, and gives the step in which each request got its first token."""
    firsts, steps = {}, 0
    while engine.busy:
        steps += 1
        firsts = {request_id: steps for request_id, _, _ in engine.step().tokens} | firsts
        engine.scheduler.audit()
    return firsts


@both_loops
@pytest.mark.parametrize("long_prompts", [1, 3])
def test_a_short_request_does_not_wait_for_long_prompts(overlap_scheduling: bool, long_prompts: int) -> None:
    engine = Engine(PagedModel(ROOMY._replace(pages=512, prefill_chunk_size=64), overlap_scheduling=overlap_scheduling))
    cached = text(500, 9)
    engine.generate([EngineRequest(99, cached, 1)])
    for number in range(long_prompts):
        engine.add(EngineRequest(number, text(1600, number), 1))
    engine.step()
    engine.add(EngineRequest(10, text(3), 5))
    engine.add(EngineRequest(11, [*cached, 1, 2, 3], 5))  # short, given what is cached
    firsts = first_steps(engine)
    assert firsts[10] <= 2 and firsts[11] <= 2
    assert [firsts[number] for number in range(long_prompts)] == pytest.approx([25, 50, 75][:long_prompts], abs=2)


def test_a_step_that_starts_a_short_prompt_is_as_brief_as_one_beside_streams() -> None:
    scheduler = Scheduler(ROOMY._replace(prefill_chunk_size=512))
    scheduler.add(EngineRequest(0, text(1600), 1))
    scheduler.record(scheduler.schedule(64), [])
    scheduler.add(EngineRequest(1, text(3), 1))
    assert [len(span.tokens) for span in scheduler.schedule(64).spans] == [3, 61]


def test_short_requests_leave_a_long_prompt_half_of_each_step() -> None:
    engine = Engine(PagedModel(ROOMY._replace(prefill_chunk_size=64)))
    engine.add(EngineRequest(0, text(1600), 1))
    for number in range(1, 400):
        engine.add(EngineRequest(number, text(8, number), 1))
    assert first_steps(engine)[0] <= 50


@pytest.mark.parametrize("scarce", [{"pages": 150}, {"max_num_sequence": 2}])
def test_a_short_request_takes_nothing_that_an_older_one_is_waiting_for(scarce: dict) -> None:
    engine = Engine(PagedModel(ROOMY._replace(prefill_chunk_size=64, **scarce)))
    for number, length in enumerate([1600, 1600, 3]):
        engine.add(EngineRequest(number, text(length, number), 1))
    firsts = first_steps(engine)
    assert firsts[0] < firsts[2] < firsts[1]


WINDOWED = ROOMY._replace(prefill_chunk_size=32, window_pools=(WindowPool(32, 16),))


@both_loops
@pytest.mark.parametrize("has_full_layers", [True, False])
def test_windows_free_their_pages(overlap_scheduling: bool, has_full_layers: bool) -> None:
    """Three sequences of 44 pages each run together in a pool of 16."""
    limits = WINDOWED._replace(has_full_layers=has_full_layers)
    requests = [EngineRequest(n, text(300, n), 400) for n in range(3)]
    engine = Engine(model := PagedModel(limits, overlap_scheduling=overlap_scheduling))
    assert engine.generate(requests) == {request.id: expected(request, limits)[0] for request in requests}
    assert engine.scheduler.stats.preemptions == 0 and len(model.steps) < 450


@pytest.mark.parametrize("has_full_layers", [True, False])
def test_a_prefix_is_reused_only_where_its_window_is_still_cached(has_full_layers: bool) -> None:
    started, limits, prompt = [], WINDOWED._replace(has_full_layers=has_full_layers), text(800)
    engine = Engine(PagedModel(limits), on_start=started.extend)
    for number, tokens in enumerate([prompt, [*prompt, 1], [*prompt[:700], 1], [*prompt[:200], 1]]):
        request = EngineRequest(number, tokens, 3)
        assert engine.generate([request])[number] == expected(request, limits)[0]
    assert [cached for _, cached in started] == [0, 800, 688, 0]


def cached_tokens(limits: EngineLimits, prompts: list[list[int]], max_tokens: int) -> list[int]:
    started = []
    engine = Engine(PagedModel(limits), on_start=started.extend)
    for number, prompt in enumerate(prompts):
        engine.generate([EngineRequest(number, prompt, max_tokens)])
        engine.scheduler.audit()
    return [cached for _, cached in started]


def test_a_second_question_on_a_document_finds_its_window_after_a_long_answer() -> None:
    limits = WINDOWED._replace(window_pools=(WindowPool(64, 56),))
    assert cached_tokens(limits, [text(600) + text(40, salt) for salt in (1, 2)], max_tokens=900) == [0, 592]


def test_a_shared_prefix_is_reused_though_each_suffix_would_fill_the_windows_pool() -> None:
    limits = WINDOWED._replace(window_pools=(WindowPool(32, 48),))
    assert cached_tokens(limits, [text(320) + text(900, salt) for salt in range(1, 6)], 1) == [0, 0, 320, 320, 320]


def test_the_pages_held_are_those_of_the_fullest_pool() -> None:
    scheduler = Scheduler(WINDOWED)
    scheduler.add(EngineRequest(0, text(30), 5))
    scheduler.schedule(64)
    assert scheduler.stats.pages_held / WINDOWED.pages == 2 / 16


def test_choices_compute_their_prompt_once() -> None:
    model, started = PagedModel(ROOMY), []
    Engine(model, on_start=started.extend).generate(
        EngineRequest(n, text(100), 1, SamplingParams(choice=n)) for n in range(4)
    )
    assert started == [(0, 0), (1, 96), (2, 96), (3, 96)]
    assert model.steps == [[(0, 100)], [(96, 4)] * 3]


HYBRID = ROOMY._replace(has_state=True, snapshots=4)


def test_choices_start_together_from_a_snapshot_of_their_prompt() -> None:
    model = PagedModel(HYBRID)
    Engine(model).generate(EngineRequest(n, text(100), 1, SamplingParams(choice=n)) for n in range(4))
    assert model.steps == [[(0, 100)], [(80, 20)] * 3]


def test_prompts_that_part_get_a_snapshot_there_from_the_second() -> None:
    started, prompts = [], [text(130) + text(60, salt) for salt in range(1, 6)]
    Engine(PagedModel(HYBRID), on_start=started.extend).generate(EngineRequest(*one, 1) for one in enumerate(prompts))
    assert [cached for _, cached in started] == [0, 0, 128, 128, 128]


@both_loops
def test_a_long_answer_leaves_its_last_snapshot_and_its_prompts(overlap_scheduling: bool) -> None:
    started = []
    engine = Engine(PagedModel(HYBRID, overlap_scheduling=overlap_scheduling), on_start=started.extend)
    answer = engine.generate([EngineRequest(0, text(60), 1600)])[0]
    for request in (EngineRequest(1, text(60) + answer + text(3), 2), EngineRequest(2, text(57) + text(9, 1), 2)):
        assert engine.generate([request])[request.id] == expected(request, HYBRID)[0]
    assert started[1:] == [(1, 1536), (2, 48)]


@both_loops
def test_an_answer_is_cached_for_the_next_turn(overlap_scheduling: bool) -> None:
    started = []
    engine = Engine(PagedModel(ROOMY, overlap_scheduling=overlap_scheduling), on_start=started.extend)
    answer = engine.generate([EngineRequest(0, text(10), 39)])[0]
    engine.generate([EngineRequest(1, text(10) + answer + text(3), 1)])
    assert started[1] == (1, 48)


def test_eviction_takes_the_least_recently_used_from_its_end() -> None:
    started = []
    engine = Engine(PagedModel(ROOMY._replace(pages=8)), on_start=started.extend)
    for number, salt in enumerate([1, 2, 1, 3, 1, 2]):  # each leaves three pages, and needs a fourth while it runs
        engine.generate([EngineRequest(number, text(49, salt), 1)])
    assert [cached for _, cached in started] == [0, 0, 48, 0, 48, 16]


@both_loops
def test_a_request_resumes_from_its_output_and_scores(overlap_scheduling: bool) -> None:
    request = EngineRequest(0, text(40), 30, SamplingParams(presence_penalty=1), scored=0)
    tokens, scores = expected(request, ROOMY)
    engine = Engine(PagedModel(ROOMY, overlap_scheduling=overlap_scheduling))
    assert engine.generate([dataclasses.replace(request, output=tokens[:11], scored=39)]) == {0: tokens[11:]}
    engine.add(dataclasses.replace(request, scored=21))
    assert [sampled for _ in range(4) for _, samples in engine.step().scores for sampled in samples] == scores[21:]


def test_sampling_nothing_fails_only_its_own_request() -> None:
    engine = Engine(PagedModel(ROOMY))
    engine.add(EngineRequest(0, text(3), 5, stop_tokens=frozenset(range(VOCABULARY)), min_tokens=1))
    engine.add(EngineRequest(1, text(3), 1))
    step_output = engine.step()
    assert [request_id for request_id, _ in step_output.failed] == [0] and step_output.finished == [(1, "length")]
    assert engine.scheduler.stats.pages_held == 0


def lines_run(work: Callable[[], None]) -> int:
    """A measure of time that other load on the machine cannot move."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


def test_a_step_costs_in_proportion_to_the_batch_and_not_the_queue() -> None:
    def cost(running: int, waiting: int) -> int:
        scheduler = Scheduler(EngineLimits(4096, running, 2048, 2048))
        for number in range(running + waiting):
            scheduler.add(EngineRequest(number, text(4), 100))

        def step() -> None:
            scheduler.record(scheduler.schedule(64), [SampledToken(1)] * running)

        step()
        return lines_run(step)

    assert cost(32, 10_000) == cost(32, 1)
    assert cost(320, 10_000) <= 10 * cost(32, 10_000)


@pytest.mark.parametrize("has_full_layers", [True, False])
def test_looking_for_short_prompts_does_not_walk_the_long_ones(has_full_layers: bool) -> None:
    """They share a prefix whose window is gone. Hashing them is spread over steps, and is then all that they cost."""
    limits = EngineLimits(1 << 16, 32, 64, 1 << 15, 0, (WindowPool(32, 160),), has_full_layers)
    scheduler, prefix = Scheduler(limits), text(16_000)

    def step() -> None:
        batch = scheduler.schedule(64)
        scheduler.record(batch, [SampledToken(1)] * sum(span.sample for span in batch.spans))

    scheduler.add(EngineRequest(0, prefix, 1))
    scheduler.add(EngineRequest(1, text(16_000, 1), 1))
    for _ in range(400):
        step()
    for number in range(2, 30):
        scheduler.add(EngineRequest(number, [*prefix[:12_000], number], 1))
    lines = [lines_run(step) for _ in range(12)]
    pages = 28 * 12_000 // 16
    assert max(lines) < pages and lines[-1] < 28 * 200  # each has 750 pages


@both_loops
def test_a_budgets_matcher_is_dropped_once_the_answer_begins(overlap_scheduling: bool) -> None:
    engine, request = Engine(PagedModel(ROOMY, overlap_scheduling=overlap_scheduling)), EngineRequest(1, text(5), 40)
    budget = ReasoningBudget(0, b"<think>", b"</think>", [1])
    engine.add(request, BudgetMatcher(AnyToken(VOCABULARY), budget, lambda token: b"word"))
    tokens = [token for _ in range(6) for _, token, _ in engine.step().tokens]
    assert engine.scheduler.constrained == 0 and len(tokens) >= 4
    assert tokens == expected(request, ROOMY)[0][: len(tokens)]
    engine.scheduler.audit()
