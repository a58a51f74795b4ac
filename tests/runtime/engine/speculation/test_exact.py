"""Whatever is drafted, the output is that of plain decoding."""

import contextlib
import functools

import pytest

from llmc.runtime.messages.request import EngineRequest
from llmc.runtime.messages.step import SamplingParams
from tests import parity, predictable, tiny
from tests.predictable import CYCLE, Run, following

CONTEXT = 96
SAMPLINGS = {
    "greedy": SamplingParams(top_logprobs=0),
    "seeded": SamplingParams(seed=5, temperature=1.0, top_p=0.98, top_logprobs=0),
    "penalized": SamplingParams(seed=6, temperature=0.8, frequency_penalty=0.5, repetition_penalty=1.1, top_logprobs=0),
}


def requests(count, sampling, max_tokens=50, **fields):
    """Each prompt has been once round its cycle."""
    return [
        EngineRequest(n, following(40 * n + 35, CYCLE + 3 + n), max_tokens, sampling, **fields) for n in range(count)
    ]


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
                draft = predictable.model(build, seed=1)
                options = {"speculative_mode": "small_draft", "additional_models": f"{draft.folder},{draft.library}"}
            else:
                heads = predictable.heads(build, proposer, shards=shards)
                options = {"speculative_mode": "medusa", "additional_models": heads}
            return stack.enter_context(predictable.model(build, shards=shards).executor(overrides=sizes, **options))

        yield start


def both(executor, work, **options):
    run = Run(executor, work, **options)
    run.assert_equals(Run(executor, work, speculate=False, **options))
    return run


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("proposer", ["right", "second", "random", "ngram", "small_draft"])
def test_output_is_plain_up_to_the_context_limit(speculating, proposer, shards, batch, sampling):
    work = requests(batch, SAMPLINGS[sampling], max_tokens=1000)
    run = both(speculating(proposer, shards), work)
    assert [len(request.prompt) + len(run.tokens[request.id]) for request in work] == [CONTEXT] * batch
    assert run.stats.drafted_tokens > 0
    if proposer == "random":
        assert run.stats.accepted_tokens < run.stats.drafted_tokens / 10
    else:
        assert run.stats.accepted_tokens >= (20 if sampling == "greedy" else 3) * batch
    assert run.side_branches > 0 or proposer != "second"


def test_greedy_output_is_that_of_transformers(build, speculating):
    (request,) = requests(1, SamplingParams(), max_tokens=20)
    reference = tiny.reference(predictable.model(build).checkpoint)
    assert Run(speculating("second"), [request]).tokens[0] == parity.greedy(reference, request.prompt, 20)


def test_right_heads_are_accepted_to_their_full_depth_and_no_deeper(speculating):
    run = both(speculating("right"), requests(1, SAMPLINGS["greedy"], max_tokens=1 + 6 * 6))
    assert [len(path) for path in run.paths] == [predictable.HEADS + 1] * 6


@pytest.mark.parametrize("proposer", ["second", "ngram", "small_draft"])
def test_preempted_sequences_go_on_drafting(speculating, proposer):
    run = both(speculating(proposer, cache=208), requests(4, SAMPLINGS["penalized"]))
    assert run.stats.preemptions > 0 and run.stats.accepted_tokens > 0


@pytest.mark.parametrize(("proposer", "length"), [("right", 0), ("second", 8), ("small_draft", 0), ("small_draft", 8)])
def test_pipelined_steps_with_adaptive_and_fixed_drafts(speculating, proposer, length, monkeypatch):
    executor = speculating(proposer, length=length)
    monkeypatch.setattr(executor, "overlap_scheduling", True)
    for sampling in SAMPLINGS.values():
        assert both(executor, requests(3, sampling)).stats.accepted_tokens > 0


def test_a_stop_token_is_not_accepted_before_min_tokens(speculating):
    stop = following(35, CYCLE + 3 + 4)[-1]
    run = both(speculating("right"), requests(1, SAMPLINGS["greedy"], stop_tokens=frozenset({stop}), min_tokens=9))
    assert stop not in run.tokens[0][:9] and run.stats.accepted_tokens > 0
