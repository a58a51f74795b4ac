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
from llmc.runtime.messages.request import Order, RequestError, longest_sequence
from llmc.runtime.messages.step import Draw, Limits, Sampler
from tests.runtime.engine.paged_model import VOCABULARY, PagedModel, ParityGuide, expected

ROOMY = Limits(pages=256, max_num_sequence=8, prefill_chunk_size=1024, context_window_size=2048)
both_loops = pytest.mark.parametrize("lookahead", [False, True])


def text(length: int, salt: int = 0) -> list[int]:
    return [(at * at + salt * (at + 1)) % VOCABULARY for at in range(length)]


class Traffic(RuleBasedStateMachine):
    """Arrivals, cancellations and steps in any order, against a cache that is usually too small."""

    @initialize(
        limits=st.builds(
            Limits, st.integers(1, 10), st.integers(1, 5), st.sampled_from([5, 16, 23, 200]), st.just(120)
        ),
        lookahead=st.booleans(),
        prefix_cache=st.booleans(),
    )
    def start(self, limits: Limits, lookahead: bool, prefix_cache: bool) -> None:
        self.limits = limits
        self.engine = Engine(PagedModel(limits, lookahead=lookahead), prefix_cache=prefix_cache)
        self.live: dict[int, tuple[Order, list[int], list[Draw]]] = {}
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
            sampler = Sampler(choice=choice, presence_penalty=penalty)
            order = Order(self.arrivals, prompt, max_tokens, sampler, stops, min_tokens, (), grammar, (), scored)
            if len(prompt) + min(max_tokens, 1) > longest_sequence(self.limits):
                with pytest.raises(RequestError, match=f"{len(prompt)} tokens.* {longest_sequence(self.limits)}"):
                    self.engine.add(order)
                continue
            self.engine.add(order, ParityGuide() if grammar else None)
            self.live[order.id] = order, [], []
            # The oldest order always advances, by a token in two steps at worst. So an order ends within the work of
            # those that were there before it, whatever arrives later.
            ahead = (len(one.prompt) + len(expected(one, self.limits)[0]) + 1 for one, _, _ in self.live.values())
            self.deadlines[order.id] = self.steps + 2 * sum(ahead)

    @precondition(lambda self: self.live)
    @rule(which=st.integers(0, 100))
    def cancel(self, which: int) -> None:
        order_id = list(self.live)[which % len(self.live)]
        self.engine.cancel(order_id)
        del self.live[order_id]

    @rule(count=st.sampled_from([1, 1, 2, 7, 20]))
    def run(self, count: int) -> None:
        for _ in range(count):
            report = self.engine.step()
            self.steps += 1
            assert not report.failed
            for order_id, draws in report.scores:
                self.live[order_id][2].extend(draws)
            for order_id, token, _ in report.tokens:
                self.live[order_id][1].append(token)
            for order_id, reason in report.finished:
                order, tokens, scores = self.live.pop(order_id)
                assert (tokens, scores) == expected(order, self.limits)
                assert reason == ("stop" if set(tokens[-1:]) & order.stop_tokens else "length")
            assert all(self.steps <= self.deadlines[order_id] for order_id in self.live)

    @invariant()
    def pages_and_seats_are_conserved(self) -> None:
        self.engine.scheduler.audit()

    def teardown(self) -> None:
        if hasattr(self, "engine"):
            while self.live:
                self.run(1)
            self.run(1)
            self.engine.scheduler.audit()
            assert not self.engine.busy and self.engine.scheduler.pool.available == self.limits.pages


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=150, stateful_step_count=25, deadline=None, derandomize=True)


@both_loops
def test_preempted_sequences_are_recomputed(lookahead: bool) -> None:
    limits = ROOMY._replace(pages=8)
    orders = [Order(n, text(20, n), 60, Sampler(seed=n, frequency_penalty=1)) for n in range(6)]
    engine = Engine(PagedModel(limits, lookahead=lookahead))
    assert engine.generate(orders) == {order.id: expected(order, limits)[0] for order in orders}
    assert engine.scheduler.load.preemptions > 0


def test_lookahead_overlaps_every_step_and_wastes_none() -> None:
    model = PagedModel(ROOMY, lookahead=True)
    Engine(model).generate([Order(0, text(5), 30), Order(1, text(9), 30)])
    assert (len(model.steps), model.overlapped) == (30, 29)


def test_a_grammar_does_not_stall_the_pipeline_for_others() -> None:
    model = PagedModel(ROOMY, lookahead=True)
    engine = Engine(model)
    engine.add(Order(0, text(5), 40))
    engine.add(Order(1, text(5), 40, grammar="parity"), ParityGuide())
    for _ in range(40):
        engine.step()
    assert (len(model.steps), model.overlapped) == (40, 39)


def test_a_long_prompt_is_chunked_beside_running_streams() -> None:
    scheduler = Scheduler(ROOMY)
    scheduler.add(Order(0, text(4), 100))
    scheduler.record(scheduler.schedule(64), [Draw(1)])
    scheduler.add(Order(1, text(640), 1))
    for _ in range(10):
        batch = scheduler.schedule(64)
        assert [len(span.tokens) for span in batch.spans] == [1, 64]
        scheduler.record(batch, [Draw(1)] * sum(span.sample for span in batch.spans))
    assert scheduler.take_report().finished == [(1, "length")]


def test_choices_compute_their_prompt_once() -> None:
    model, started = PagedModel(ROOMY), []
    Engine(model, on_start=started.extend).generate(Order(n, text(100), 1, Sampler(choice=n)) for n in range(4))
    assert started == [(0, 0), (1, 96), (2, 96), (3, 96)]
    assert model.steps == [[(0, 100)], [(96, 4)] * 3]


@both_loops
def test_an_answer_is_cached_for_the_next_turn(lookahead: bool) -> None:
    started = []
    engine = Engine(PagedModel(ROOMY, lookahead=lookahead), on_start=started.extend)
    answer = engine.generate([Order(0, text(10), 39)])[0]
    engine.generate([Order(1, text(10) + answer + text(3), 1)])
    assert started[1] == (1, 48)


def test_eviction_takes_the_least_recently_used_from_its_end() -> None:
    started = []
    engine = Engine(PagedModel(ROOMY._replace(pages=8)), on_start=started.extend)
    for number, salt in enumerate([1, 2, 1, 3, 1, 2]):  # each leaves three pages, and needs a fourth while it runs
        engine.generate([Order(number, text(49, salt), 1)])
    assert [cached for _, cached in started] == [0, 0, 48, 0, 48, 16]


@both_loops
def test_an_order_resumes_from_its_output_and_scores(lookahead: bool) -> None:
    order = Order(0, text(40), 30, Sampler(presence_penalty=1), scored=0)
    tokens, scores = expected(order, ROOMY)
    engine = Engine(PagedModel(ROOMY, lookahead=lookahead))
    assert engine.generate([dataclasses.replace(order, output=tokens[:11], scored=39)]) == {0: tokens[11:]}
    engine.add(dataclasses.replace(order, scored=21))
    assert [draw for _ in range(4) for _, draws in engine.step().scores for draw in draws] == scores[21:]


def test_a_draw_of_nothing_fails_only_its_own_order() -> None:
    engine = Engine(PagedModel(ROOMY))
    engine.add(Order(0, text(3), 5, stop_tokens=frozenset(range(VOCABULARY)), min_tokens=1))
    engine.add(Order(1, text(3), 1))
    report = engine.step()
    assert [order_id for order_id, _ in report.failed] == [0] and report.finished == [(1, "length")]
    assert engine.scheduler.load.pages_held == 0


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
        scheduler = Scheduler(Limits(4096, running, 2048, 2048))
        for number in range(running + waiting):
            scheduler.add(Order(number, text(4), 100))

        def step() -> None:
            scheduler.record(scheduler.schedule(64), [Draw(1)] * running)

        step()
        return lines_run(step)

    assert cost(32, 10_000) == cost(32, 1)
    assert cost(320, 10_000) <= 10 * cost(32, 10_000)
