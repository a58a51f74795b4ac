"""The sampler's distribution, from the request's fields to the tokens sampled, against transformers' logits warpers."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from llmc.runtime.engine.engine import Engine
from llmc.runtime.messages.request import EngineRequest
from tests import tiny
from tests.runtime.server.harness import Server

PROMPT = [5, 90, 300, 17]
WARPERS = {
    "temperature": TemperatureLogitsWarper,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
    "min_p": MinPLogitsWarper,
}


def distribution(reference, options: dict) -> torch.Tensor:
    scores = torch.tensor(tiny.reference_logits(reference, PROMPT)[-1:]).double()
    for name, warper in WARPERS.items():
        if name in options:
            scores = warper(options[name])(None, scores)
    return scores[0].softmax(-1)


def p_value(counts: torch.Tensor, probabilities: torch.Tensor) -> float:
    """Pearson's test. Tokens expected fewer than 5 times share a bin."""
    expected = probabilities * counts.sum()
    common = expected >= 5
    bins = [(counts[common], expected[common])]
    if expected[~common].sum() > 0:
        bins.append((counts[~common].sum()[None], expected[~common].sum()[None]))
    seen, wanted = map(torch.cat, zip(*bins, strict=True))
    statistic = ((seen - wanted) ** 2 / wanted).sum()
    return torch.special.gammaincc(torch.tensor((len(seen) - 1) / 2).double(), statistic / 2).item()


def sampled(server: Server, options: dict) -> torch.Tensor:
    """How often each token came in 4,096 samples."""
    tokens = server.complete(list(range(512)), echo=True, logprobs=0, max_tokens=0).choices[0].logprobs.tokens
    counts: Counter[str] = Counter()
    for seed in range(32):
        body = {"prompt": PROMPT, "n": 128, "max_tokens": 1, "logprobs": 0, "seed": seed} | options
        counts.update(
            choice["logprobs"]["tokens"][0] for choice in server.request("/v1/completions", body).json()["choices"]
        )
    assert len(set(tokens)) == 512
    return torch.tensor([counts[token] for token in tokens]).double()


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        pytest.param({"temperature": 0.4}, marks=pytest.mark.soak),
        pytest.param({"temperature": 0.7, "top_k": 12}, marks=pytest.mark.soak),
        pytest.param({"temperature": 0.7, "top_p": 0.5}, marks=pytest.mark.soak),
        pytest.param({"temperature": 0.7, "min_p": 0.15}, marks=pytest.mark.soak),
        {"temperature": 0.6, "top_k": 60, "top_p": 0.8, "min_p": 0.12},
    ],
    ids=json.dumps,
)
def test_samples_follow_the_distribution(server: Server, reference, options: dict) -> None:
    counts, wanted = sampled(server, options), distribution(reference, options)
    assert counts[wanted == 0].sum() == 0
    assert p_value(counts, wanted) > 0.001
    # The test has the power to tell: the same tokens at a temperature a third lower are rejected.
    sharper = wanted**1.5
    assert p_value(counts, sharper / sharper.sum()) < 1e-6


@pytest.mark.soak
def test_defaults_come_from_the_config_and_a_request_overrides_them(tiny_model, tmp_path: Path) -> None:
    source, *library = tiny_model()
    folder = Path(shutil.copytree(source, tmp_path / "model"))
    tiny.edit_json(folder / "llmc-config.json", sampling={"temperature": 0.9, "top_k": 1})
    with Server([folder, *library]) as server:
        greedy = server.whole(n=4, ignore_eos=True)
        assert server.whole(n=4, ignore_eos=True, temperature=None) == greedy
        assert len(set(server.whole(n=4, ignore_eos=True, temperature=None, top_k=-1, seed=0)[0])) == 4


def test_a_bias_is_sent_once_and_leaves_with_its_sequence(build, monkeypatch):
    """One seq_index serves a biased request, one with another bias, and one with none, beside a longer one."""
    with build(shards=2).executor(overrides="max_num_sequence=2") as executor:
        sent, send = [], executor._ranks.send
        monkeypatch.setattr(executor._ranks, "send", lambda *call, **rest: sent.append(call[0]) or send(*call, **rest))
        others = [(token, -100.0) for token in range(100, 500)]
        biases = [(*others, (7, 100.0)), ((8, 100.0), *others), ((9, 100.0),), ()]
        requests = [EngineRequest(at, [5, 6], 5 if at else 40, bias=bias) for at, bias in enumerate(biases)]
        outputs = Engine(executor).generate(requests)
        plain = Engine(executor).generate(requests[3:])
    assert outputs == {0: [7] * 40, 1: [8] * 5, 2: [9] * 5} | plain and sent.count("set_bias") == 3
