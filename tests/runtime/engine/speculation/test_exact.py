"""Whatever is guessed, the output is that of plain decoding."""

import contextlib
import functools

import pytest

from llmc.runtime.messages.request import Order
from llmc.runtime.messages.step import Sampler
from tests import guessable, parity, tiny
from tests.guessable import CYCLE, Run, following

CONTEXT = 96
SAMPLERS = {
    "greedy": Sampler(top_logprobs=0),
    "seeded": Sampler(seed=5, temperature=1.0, top_p=0.98, top_logprobs=0),
    "penalized": Sampler(seed=6, temperature=0.8, frequency_penalty=0.5, repetition_penalty=1.1, top_logprobs=0),
}


def orders(count, sampler, max_tokens=50, **fields):
    """Each prompt has been once round its cycle."""
    return [Order(n, following(40 * n + 35, CYCLE + 3 + n), max_tokens, sampler, **fields) for n in range(count)]


@pytest.fixture(scope="module")
def speculating(build):
    """Gives the executor for a proposer: "ngram", "small_draft", or a kind of heads."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(proposer, shards=1, length=8, cache=1024):
            sizes = {"context_window_size": CONTEXT, "max_total_seq_length": cache, "spec_draft_length": length}
            if proposer == "ngram":
                options = {"speculative_mode": "ngram"}
            elif proposer == "small_draft":
                draft = guessable.model(build, seed=1)
                options = {"speculative_mode": "small_draft", "additional_models": f"{draft.folder},{draft.library}"}
            else:
                heads = guessable.heads(build, proposer, shards=shards)
                options = {"speculative_mode": "medusa", "additional_models": heads}
            return stack.enter_context(guessable.model(build, shards=shards).executor(overrides=sizes, **options))

        yield start


def both(executor, work, **options):
    run = Run(executor, work, **options)
    run.assert_equals(Run(executor, work, speculate=False, **options))
    return run


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("proposer", ["right", "second", "random", "ngram", "small_draft"])
def test_output_is_plain_up_to_the_context_limit(speculating, proposer, shards, batch, sampler):
    work = orders(batch, SAMPLERS[sampler], max_tokens=1000)
    run = both(speculating(proposer, shards), work)
    assert [len(order.prompt) + len(run.tokens[order.id]) for order in work] == [CONTEXT] * batch
    assert run.load.guessed_tokens > 0
    if proposer == "random":
        assert run.load.accepted_tokens < run.load.guessed_tokens / 10
    else:
        assert run.load.accepted_tokens >= (20 if sampler == "greedy" else 3) * batch
    assert run.side_branches > 0 or proposer != "second"


def test_greedy_output_is_that_of_transformers(build, speculating):
    (order,) = orders(1, Sampler(), max_tokens=20)
    reference = tiny.reference(guessable.model(build).checkpoint)
    assert Run(speculating("second"), [order]).tokens[0] == parity.greedy(reference, order.prompt, 20)


def test_right_heads_are_accepted_to_their_full_depth_and_no_deeper(speculating):
    run = both(speculating("right"), orders(1, SAMPLERS["greedy"], max_tokens=1 + 6 * 6))
    assert [len(path) for path in run.paths] == [guessable.HEADS + 1] * 6


@pytest.mark.parametrize("proposer", ["second", "ngram", "small_draft"])
def test_preempted_sequences_go_on_guessing(speculating, proposer):
    run = both(speculating(proposer, cache=208), orders(4, SAMPLERS["penalized"]))
    assert run.load.preemptions > 0 and run.load.accepted_tokens > 0


@pytest.mark.parametrize("length", [0, 8])
@pytest.mark.parametrize("proposer", ["second", "small_draft"])
def test_pipelined_steps_with_adaptive_and_fixed_drafts(speculating, proposer, length, monkeypatch):
    """Whether adaptive drafts are made at all depends on the clock."""
    executor = speculating(proposer, length=length)
    monkeypatch.setattr(executor, "lookahead", True)
    for sampler in SAMPLERS.values():
        assert both(executor, orders(3, sampler)).load.accepted_tokens > 0 or not length


def test_a_stop_token_is_not_accepted_before_min_tokens(speculating):
    stop = following(35, CYCLE + 3 + 4)[-1]
    run = both(speculating("right"), orders(1, SAMPLERS["greedy"], stop_tokens=frozenset({stop}), min_tokens=9))
    assert stop not in run.tokens[0][:9] and run.load.accepted_tokens > 0
