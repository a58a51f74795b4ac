"""Trees of draft tokens on a GPU, with graphs on, on one rank and on two."""

import contextlib

import pytest

from llmc.runtime.messages.request import EngineRequest
from llmc.runtime.messages.step import SamplingParams
from tests import parity, predictable, tiny
from tests.predictable import CYCLE, Run, following

pytestmark = pytest.mark.gpu
SAMPLINGS = (
    SamplingParams(top_logprobs=0),
    SamplingParams(seed=5, temperature=1.0, top_p=0.98, top_logprobs=0),
    SamplingParams(seed=6, temperature=0.8, frequency_penalty=0.5, repetition_penalty=1.1, top_logprobs=0),
)


def speculating(build, proposer, shards, length):
    with contextlib.suppress(pytest.skip.Exception):  # --compile-for stops a test at its first library
        build.several({}, {"shards": shards}, device="cuda")
    heads = predictable.heads(build, "second", device="cuda", shards=shards)
    draft = predictable.model(build, seed=1, device="cuda")
    additional = {"medusa": heads, "small_draft": f"{draft.folder},{draft.library}", "ngram": None}[proposer]
    options = {"speculative_mode": proposer, "additional_models": additional}
    sizes = {"spec_draft_length": length, "max_total_seq_length": 2048}
    return predictable.model(build, device="cuda", shards=shards).executor(overrides=sizes, **options)


def requests(count, sampling):
    return [EngineRequest(n, following(40 * n + 35, CYCLE + 3 + n), 60, sampling) for n in range(count)]


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("proposer", ["medusa", "ngram", "small_draft"])
def test_tree_verification_matches_plain_decoding(build, proposer, shards):
    with speculating(build, proposer, shards, 8) as executor:
        for work in (requests(batch, sampling) for batch in (1, 3) for sampling in SAMPLINGS):
            run = Run(executor, work)
            run.assert_equals(Run(executor, work, speculate=False), tolerance=1e-3)
            assert run.stats.accepted_tokens >= 3 * len(work)
            assert run.side_branches > 0 or proposer != "medusa"
        (request,) = requests(1, SamplingParams())
        tokens = Run(executor, [request]).tokens[0]
    assert tokens == parity.greedy(
        tiny.reference(predictable.model(build, device="cuda").checkpoint), request.prompt, 60
    )


def test_adaptive_drafts_leave_and_rejoin_the_pipeline(build):
    with speculating(build, "ngram", 1, 0) as executor:
        work = requests(2, SAMPLINGS[0])
        run = Run(executor, work)
        run.assert_equals(Run(executor, work, speculate=False), tolerance=1e-3)
    assert run.stats.accepted_tokens > 0


@pytest.mark.parametrize("shards", [1, 2])
def test_side_branches_are_moved_in_a_half_precision_cache(build, shards):
    """The margins are wide, so rounding cannot change its greedy text. Unmoved keys shift a logprob by 0.08."""
    with contextlib.suppress(pytest.skip.Exception):
        build("q4f16_1", device="cuda", shards=shards)
    heads = predictable.heads(build, "second", "q4f16_1", "cuda", shards)
    built = predictable.model(build, "q4f16_1", device="cuda", shards=shards)
    with built.executor(
        overrides="spec_draft_length=8", speculative_mode="medusa", additional_models=heads
    ) as executor:
        work = requests(3, SAMPLINGS[0])
        run = Run(executor, work)
        run.assert_equals(Run(executor, work, speculate=False), tolerance=0.01)
    assert run.side_branches > 0
