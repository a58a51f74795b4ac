"""Models with recurrent layers: every way of running gives the tokens of a lone run with no cache."""

import dataclasses
import itertools
import random

import pytest

from llmc.errors import LlmcError
from llmc.runtime.deploy.deployment import prepare
from llmc.runtime.engine.engine import Engine
from llmc.runtime.engine.speculation.modes import make_speculator
from llmc.runtime.engine.speculation.proposer import Candidate, Proposer
from llmc.runtime.engine.speculation.speculator import Speculator
from llmc.runtime.messages.request import EngineRequest
from llmc.runtime.messages.step import SamplingParams
from tests import hybrids, parity, tiny

MODELS = {
    "delta net": {"model_type": "qwen3_5_text", **hybrids.QWEN3_5},
    "mamba": {"model_type": "granitemoehybrid", **hybrids.DENSE_GRANITE},
    "short conv": {"model_type": "lfm2", **hybrids.LFM2},
}
SIZES = {"prefill_chunk_size": 96, "max_num_sequence": 4, "max_total_seq_length": 4096, "spec_draft_length": 5}
SAMPLED = SamplingParams(seed=1, temperature=1.0, top_logprobs=0)
VARIANTS = [
    *((model, "cpu", 1) for model in MODELS),
    pytest.param(("mamba", "cpu", 3), marks=pytest.mark.soak),
    *(pytest.param((model, "cuda", 1), marks=pytest.mark.gpu) for model in MODELS),
]


@pytest.fixture(scope="module", params=VARIANTS, ids=lambda variant: "-".join(map(str, variant)))
def executor(request, build):
    model, device, shards = request.param
    with build(device=device, shards=shards, **MODELS[model]).executor(
        overrides=SIZES, speculative_mode="ngram"
    ) as one:
        yield one


def text(length, seed=0):
    return random.Random(seed).choices(range(3, 512), k=length)


def run(engine, requests, meanwhile=lambda: None):
    """By id, each request's (token, logprob) pairs."""
    outputs = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request)
    while engine.busy:
        meanwhile()
        step_output = engine.step()
        assert not step_output.failed
        for request_id, token, sampled in step_output.tokens:
            outputs[request_id].append((token, sampled.logprob))
        engine.scheduler.audit()
    return outputs


def alone(executor, request):
    return run(Engine(executor, prefix_cache=False), [request])[request.id]


def assert_same(executor, output, expected):
    """The CPU gives the same bits."""
    assert [token for token, _ in output] == [token for token, _ in expected]
    tolerance = 0 if executor.deployment.metadata.target.device == "cpu" else 1e-3
    assert [logprob for _, logprob in output] == pytest.approx([logprob for _, logprob in expected], abs=tolerance)


class PartlyRight(Proposer):
    """Drafts the known answers, with mistakes and rivals, and sometimes not at all."""

    def __init__(self, answers, seed):
        self.answers, self.random = answers, random.Random(seed)

    def look_up(self, sequence, depth):
        coming = self.answers[sequence.request.id][len(sequence.tokens) - sequence.prompt_length :]
        tokens = [token ^ (self.random.random() < 0.25) for token, _ in coming[: self.random.randint(0, depth)]]
        return [[Candidate(token, 0.5), Candidate(token ^ 2, 0.45)] for token in tokens]


def test_a_short_prompt_finds_nothing_of_the_long_request_before_it(executor, build):
    model_type = executor.deployment.config.model_type
    reference = tiny.reference(build.checkpoint(**next(m for m in MODELS.values() if m["model_type"] == model_type)))
    engine, greedy = Engine(executor), SamplingParams()
    for number, prompt in enumerate([text(300), [7], text(2), text(200, 1), [7]]):
        assert engine.generate([EngineRequest(number, prompt, 4, greedy)])[number] == parity.greedy(
            reference, prompt, 4
        )


def test_a_prompt_whose_first_chunk_is_one_token(executor):
    work, first_spans = [EngineRequest(0, text(95), 3, SAMPLED), EngineRequest(1, text(50, 1), 8, SAMPLED)], []
    engine = Engine(executor)
    outputs = run(engine, work, lambda: first_spans.append([one.computed for one in engine.scheduler.running.values()]))
    assert first_spans[1] == [95, 1]
    for request in work:
        assert_same(executor, outputs[request.id], alone(executor, request))


def test_ngram_drafts_that_are_partly_accepted_and_then_missing(executor):
    """The bias leaves four tokens, so endings repeat, and what followed them is right only at times."""
    request = EngineRequest(0, [5, 6, 7], 120, SAMPLED, bias=tuple((token, 30.0) for token in range(5, 9)))
    engine, counts = Engine(executor, speculator=make_speculator(executor)), []
    output = run(engine, [request], lambda: counts.append(engine.scheduler.stats))[0]
    assert_same(executor, output, alone(executor, request))
    drafted = [after.drafted_tokens - before.drafted_tokens for before, after in itertools.pairwise(counts)]
    assert 0 < counts[-1].accepted_tokens < counts[-1].drafted_tokens
    assert any(earlier and not later for earlier, later in itertools.pairwise(drafted))


def test_accepted_drafts_skip_no_snapshot(executor):
    request, started = EngineRequest(0, text(240), 290, SAMPLED), []
    answer = alone(executor, request)
    proposer = PartlyRight({}, 0)
    proposer.look_up = lambda sequence, depth: [
        [Candidate(token, 0.99)] for token, _ in answer[len(sequence.tokens) - 240 :][:depth]
    ]
    speculator = Speculator(proposer, executor.limits, draft_length=5, graphs=executor.graphs)
    engine = Engine(executor, speculator=speculator, on_start=started.extend)
    assert_same(executor, run(engine, [request])[0], answer)
    assert engine.scheduler.stats.accepted_tokens > 200
    later = EngineRequest(1, [*request.prompt, *(token for token, _ in answer), 7], 4, SAMPLED)
    assert_same(executor, run(engine, [later])[1], alone(executor, later))
    assert started[1] == (1, 512)


def test_a_changed_prompt_and_a_longer_one_reuse_only_what_they_share(executor):
    first, started = text(700), []
    prompts = [first, [*first[:350], first[350] ^ 1, *first[351:]], first + text(20, 1), [*first[:350], 9]]
    engine = Engine(executor, on_start=started.extend)
    work = [EngineRequest(number, prompt, 6, SAMPLED) for number, prompt in enumerate(prompts)]
    outputs = [run(engine, [request])[request.id] for request in work]
    assert started == [(0, 0), (1, 256), (2, 688), (3, 336)]
    for request, output in zip(work, outputs, strict=True):
        assert_same(executor, output, alone(executor, request))


def test_each_of_ten_turns_recomputes_little_more_than_the_last_answer(executor):
    """As Qwen3.5's template does, the history drops the tokens that opened an answer, and most of the answer."""
    started, history, answer, opening = [], text(400), [], [1, 4, 5]
    engine = Engine(executor, on_start=started.extend)
    for turn in range(10):
        message = text(20 + 13 * turn, turn)
        history += answer[-25:] + message
        request = EngineRequest(turn, history + opening, 300 if turn == 3 else 30, SAMPLED)
        output = run(engine, [request])[turn]
        assert not turn or len(request.prompt) - started[turn][1] <= len(answer[-25:]) + len(message) + 32
        answer = [token for token, _ in output]
    assert_same(executor, output, alone(executor, request))


def test_a_request_resumes_on_a_new_engine(executor):
    """That is what follows a crash."""
    request = EngineRequest(0, text(130), 40, dataclasses.replace(SAMPLED, frequency_penalty=0.5))
    whole = alone(executor, request)
    resumed = dataclasses.replace(request, output=[token for token, _ in whole[:23]])
    assert_same(executor, run(Engine(executor), [resumed])[0], whole[23:])


@pytest.mark.parametrize("seed", [0, 1])
def test_mixed_traffic_leaks_no_state(executor, monkeypatch, seed):
    """Shared prefixes, choices, cancellations, preemptions and rejected drafts, with too few snapshots."""
    rng, work = random.Random(seed), []
    while len(work) < 14:
        prompt = text(200, rng.randrange(2))[: rng.choice([1, 40, 64, 130, 200])] + text(rng.choice([0, 1, 30]), seed)
        for choice in range(rng.choice([1, 1, 3])):
            sampling = dataclasses.replace(SAMPLED, choice=choice, presence_penalty=rng.choice([0, 0.5]))
            work.append(EngineRequest(len(work), prompt, rng.choice([1, 20, 70, 70]), sampling))
    answers = {request.id: alone(executor, request) for request in work}

    monkeypatch.setattr(executor, "limits", executor.limits._replace(pages=21, snapshots=rng.choice([2, 5])))
    speculator = Speculator(PartlyRight(answers, seed), executor.limits, draft_length=5, graphs=executor.graphs)
    started, cancelled = [], set()
    engine = Engine(executor, speculator=speculator, on_start=started.extend)

    def cancel_some():
        if engine.scheduler.running and len(cancelled) < 3 and rng.random() < 0.05:
            cancelled.add(victim := rng.choice(list(engine.scheduler.running)))
            engine.cancel(victim)

    for request_id, output in run(engine, work, cancel_some).items():
        assert_same(executor, output, answers[request_id][: len(output) if request_id in cancelled else None])
    stats = engine.scheduler.stats
    assert cancelled and any(cached for _, cached in started) and stats.pages_held == 0
    assert 0 < stats.accepted_tokens < stats.drafted_tokens and stats.preemptions


def test_a_hybrid_cannot_be_a_draft_model(build):
    main, draft = build(), build(**MODELS["delta net"])
    with pytest.raises(LlmcError, match="has recurrent layers, so it cannot be a draft model"):
        prepare(
            main.folder, model_lib=main.library, speculative_mode="small_draft", additional_models=str(draft.folder)
        )
