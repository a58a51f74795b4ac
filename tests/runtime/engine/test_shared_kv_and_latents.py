"""Gemma 4's shared KV, whose layers skip the tokens that give no result, and the cache of latent attention."""

import dataclasses
import random
from array import array

import numpy as np
import pytest

from llmc.runtime.engine.engine import Engine
from llmc.runtime.engine.speculation.speculator import Speculator
from llmc.runtime.messages.request import EngineRequest
from llmc.runtime.messages.step import SamplingParams, Span
from tests import gemma4, latent, tiny
from tests.runtime.engine.test_states import SAMPLED, SIZES, PartlyRight, alone, assert_same, run, text

MODELS = {"gemma4_text": gemma4.SMALL, "deepseek_v3": latent.DEEPSEEK | {"first_k_dense_replace": 2}}
VARIANTS = [
    *((model, "cpu") for model in MODELS),
    *(pytest.param((model, "cuda"), marks=pytest.mark.gpu) for model in MODELS),
]


@pytest.fixture(scope="module", params=VARIANTS, ids="-".join)
def served(request, build):
    """An executor, and the model in transformers."""
    model, device = request.param
    built = build(model_type=model, device=device, **MODELS[model])
    with built.executor(overrides=SIZES, speculative_mode="ngram") as executor:
        yield executor, tiny.reference(built.checkpoint)


def test_any_choice_of_rows_has_the_logits_of_transformers(served):
    """A step gives each text so many tokens, and wants their `last` row, `all`, `none`, or the first `two`."""
    executor, reference = served
    steps = [
        [(40, "none"), (30, "none"), (3, "none")],
        [(40, "last"), (9, "none"), (1, "last")],
        [(1, "none"), (1, "last"), (1, "last")],  # in a graph of four
        [(5, "two"), (7, "none"), (1, "last")],  # as many rows as sequences, though not one from each
        [(2, "last"), (70, "all"), (20, "two")],
        [(1, "last"), (1, "last"), (1, "last")],
    ]
    texts, done = [text(128, seed) for seed in range(3)], [0, 0, 0]
    expected = [tiny.reference_logits(reference, tokens) for tokens in texts]
    for step in steps:
        spans, theirs = [], []
        for seq_index, (count, wanted) in enumerate(step):
            start, done[seq_index] = done[seq_index], done[seq_index] + count
            tokens, pages = texts[seq_index][start : start + count], array("i", range(seq_index, 24, 3))
            windows, targets = executor.limits.window_pages_for(pages), {"all": tokens[1:], "two": tokens[1:3]}
            results = {"sample": wanted in ("last", "all"), "targets": targets.get(wanted, ())}
            spans.append(Span(seq_index, tokens, start, pages, SamplingParams(), windows, **results))
            rows = {"none": slice(0), "last": slice(-1, None), "all": slice(None), "two": slice(2)}[wanted]
            theirs.append(expected[seq_index][start : start + count][rows])
        np.testing.assert_allclose(executor.logits(spans), np.concatenate(theirs), atol=1e-3)


def test_a_bias_holds_in_a_step_with_as_many_rows_as_sequences(served):
    """With shared KV such a step gets a row of padding, which moves the inputs after it."""
    executor, spans = served[0], []
    for seq_index, results in enumerate([{"targets": [4, 5]}, {}, {"sample": True, "bias": ((9, 100.0),)}]):
        pages = array("i", [seq_index])
        windows = executor.limits.window_pages_for(pages)
        spans.append(Span(seq_index, text(5), 0, pages, SamplingParams(), windows, **results))
    executor.submit(spans)
    assert executor.collect()[-1].token == 9


def test_mixed_traffic_gives_each_request_its_lone_run(served, monkeypatch):
    """Shared prefixes, choices, scored prompts, preemptions and trees of drafts."""
    executor, rng, work = served[0], random.Random(0), []
    while len(work) < 12:
        prompt = text(200, rng.randrange(2))[: rng.choice([1, 40, 130, 200])] + text(rng.choice([0, 1, 30]), 2)
        for choice in range(rng.choice([1, 1, 3])):
            sampling, scored = dataclasses.replace(SAMPLED, choice=choice), rng.choice([None, None, 0])
            work.append(EngineRequest(len(work), prompt, rng.choice([1, 20, 70]), sampling, scored=scored))
    answers = {request.id: alone(executor, request) for request in work}

    monkeypatch.setattr(executor, "limits", executor.limits._replace(pages=21))
    speculator = Speculator(PartlyRight(answers, 0), executor.limits, draft_length=5, graphs=executor.graphs)
    started = []
    engine = Engine(executor, speculator=speculator, on_start=started.extend)
    for request_id, output in run(engine, work).items():
        assert_same(executor, output, answers[request_id])
    stats = engine.scheduler.stats
    assert any(cached for _, cached in started) and 0 < stats.accepted_tokens < stats.drafted_tokens
    assert stats.preemptions and stats.pages_held == 0
