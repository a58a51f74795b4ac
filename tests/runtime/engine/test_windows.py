"""Gemma 3 with a pool that is far smaller than its texts: every way of running gives the plain run's tokens."""

import contextlib
import dataclasses

import numpy as np
import pytest

from llmc.offline.windows import chunks
from llmc.runtime.deploy.cache_sizes import CacheSizes
from llmc.runtime.engine.engine import Engine
from llmc.runtime.engine.speculation.proposer import Candidate, Proposer
from llmc.runtime.messages.request import EngineRequest
from llmc.runtime.messages.step import SamplingParams, WindowPool
from tests import parity, tiny
from tests.predictable import Run

WINDOW = 20
GEMMA = {"model_type": "gemma3_text", "head_dim": 32, "sliding_window": WINDOW, "final_logit_softcapping": None}
MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
MODELS = {"mixed": GEMMA | MIXED, "windows only": GEMMA | {"layer_types": ["sliding_attention"] * 2}}
SIZES = {"prefill_chunk_size": 32, "max_num_sequence": 3, "max_total_seq_length": 2048}
GREEDY = SamplingParams(top_logprobs=0)
pytestmark = pytest.mark.parametrize("device", parity.DEVICES)


def requests(lengths, max_tokens=40, sampling=GREEDY):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(3, 512, length).tolist() for length in lengths]
    return [EngineRequest(number, prompt, max_tokens, sampling) for number, prompt in enumerate(prompts)]


@contextlib.contextmanager
def in_a_small_pool(built, **options):
    """The window's pool gets only what the batch needs, as when memory is short."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CacheSizes, "topped_up", lambda _, limits, nbytes: limits)
        with built.executor(**options) as executor:
            yield executor


def same_bits_on(device):
    return {"tolerance": 0 if device == "cpu" else 1e-3}


@pytest.mark.parametrize("model", MODELS)
def test_long_texts_match_transformers_in_a_small_pool(build, device, model):
    built, work = build(device=device, **MODELS[model]), requests([300, 5, 170])
    with in_a_small_pool(built, overrides=SIZES) as executor:
        assert executor.limits.window_pools == (WindowPool(WINDOW, 14),)  # the texts have 41 pages
        run = Run(executor, work)
    reference = tiny.reference(built.checkpoint)
    for request in work:
        tokens = run.tokens[request.id]
        logits = tiny.reference_logits(reference, [*request.prompt, *tokens])[len(request.prompt) - 1 : -1]
        assert tokens == logits.argmax(1).tolist()
        np.testing.assert_allclose(
            run.logprobs[request.id], -np.log(np.exp(logits - logits.max(1)[:, None]).sum(1)), atol=1e-3
        )
    assert run.stats.preemptions == 0


def test_a_lone_sequence_without_a_scheduler_goes_round_the_pool(build, device):
    """That is how `llmc eval` and calibration read their text."""
    built, text = build(device=device, **MODELS["mixed"]), requests([400])[0].prompt
    with in_a_small_pool(built, overrides=SIZES | {"max_num_sequence": 1}) as executor:
        logits = [executor.logits([span]) for span in chunks(text, 0, 399, executor.limits, scored=True)]
    expected = tiny.reference_logits(tiny.reference(built.checkpoint), text[:-1])
    np.testing.assert_allclose(np.concatenate(logits), expected, atol=1e-3)


@pytest.mark.parametrize("model", MODELS)
def test_prefix_reuse_preemption_and_resuming_match_the_plain_run(build, device, model):
    sampling = SamplingParams(seed=3, temperature=1.0, frequency_penalty=0.3, top_logprobs=0)
    work = requests([200, 30, 90], sampling=sampling)
    with in_a_small_pool(build(device=device, **MODELS[model]), overrides=SIZES) as executor:
        plain, started = Run(executor, work), []

        engine, first = Engine(executor, on_start=started.extend), work[0]
        engine.generate([dataclasses.replace(first, max_tokens=20)])
        next_turn = dataclasses.replace(first, output=plain.tokens[0][:25])
        assert engine.generate([next_turn])[0] == plain.tokens[0][25:] and started[1] == (0, 200)
        # A new engine has nothing cached, as after a crash.
        assert Engine(executor).generate([next_turn])[0] == plain.tokens[0][25:]

        executor.limits = executor.limits._replace(pages=23)
        short_of_full_pages = Run(executor, work)
        executor.limits = executor.limits._replace(pages=128, window_pools=(WindowPool(WINDOW, 7),))
        short_of_window_pages = Run(executor, requests([5, 6, 7], sampling=sampling))
        executor.limits = executor.limits._replace(window_pools=(WindowPool(WINDOW, 14),))
        short_of_window_pages.assert_equals(
            Run(executor, requests([5, 6, 7], sampling=sampling)), **same_bits_on(device)
        )
    short_of_full_pages.assert_equals(plain, **same_bits_on(device))
    assert short_of_full_pages.stats.preemptions > 0 and short_of_window_pages.stats.preemptions > 0


def test_a_draft_model_with_windows_matches_the_plain_run(build, device):
    """The model is its own draft, so every draft token is right unless one of the two caches is wrong."""
    built, work = build(device=device, **MODELS["mixed"]), requests([150, 40], max_tokens=65)
    options = {"speculative_mode": "small_draft", "additional_models": f"{built.folder},{built.library}"}
    with in_a_small_pool(built, overrides=SIZES | {"spec_draft_length": 7}, **options) as executor:
        run = Run(executor, work)
        run.assert_equals(Run(executor, work, speculate=False), **same_bits_on(device))
    assert run.stats.accepted_tokens == run.stats.drafted_tokens > 100


def test_side_branches_are_moved_in_every_pool(build, device, monkeypatch):
    class SecondIsRight(Proposer):
        def look_up(self, sequence, depth):
            coming = plain.tokens[sequence.request.id][len(sequence.tokens) - sequence.prompt_length :][:depth]
            return [[Candidate(token ^ 1, 0.5), Candidate(token, 0.45)] for token in coming]

    monkeypatch.setattr("llmc.runtime.engine.speculation.modes.make_proposer", lambda _: SecondIsRight())
    built, work = build(device=device, **MODELS["mixed"]), requests([150, 40], max_tokens=65)
    with in_a_small_pool(built, overrides=SIZES | {"spec_draft_length": 8}, speculative_mode="ngram") as executor:
        plain = Run(executor, work, speculate=False)
        run = Run(executor, work)
    run.assert_equals(plain, **same_bits_on(device))
    assert run.side_branches > 20
