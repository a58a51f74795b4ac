"""The text and logprobs of a compiled model, through the server and the official client."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests import tiny
from tests.runtime.server.harness import Server

GIRAFFE = "\N{GIRAFFE FACE}"  # four tokens of one byte
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.5}])
def test_greedy_text_equals_transformers(server: Server, reference, options: dict) -> None:
    prompts = [server.tokenize(tiny.TEXT[:length]) for length in (10, 200, 600)]
    reply = server.complete(prompts, max_tokens=20, ignore_eos=True, **options)
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        want = reference.generate(torch.tensor([prompt]), max_new_tokens=20, eos_token_id=-1, pad_token_id=0, **options)
        with_text = [token for token in want[0, len(prompt) :].tolist() if token > 2]
        assert choice.text == server.request("/detokenize", {"tokens": with_text}).json()["prompt"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, prompts)), 60)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_prompt_logprobs_equal_transformers(server: Server, reference, max_tokens: int) -> None:
    tokens = server.tokenize(tiny.TEXT)
    want = torch.tensor(tiny.reference_logits(reference, tokens)).double().log_softmax(-1).numpy()
    for prompt in (tiny.TEXT, tokens):  # the second is in the prefix cache, which must not skip its scores
        choice = server.complete(prompt, echo=True, logprobs=2, max_tokens=max_tokens).choices[0]
        logprobs, count = choice.logprobs, len(tokens)
        assert len(logprobs.tokens) == count + max_tokens and choice.finish_reason == "length"
        assert logprobs.token_logprobs[0] is None and logprobs.top_logprobs[0] is None
        np.testing.assert_allclose(logprobs.token_logprobs[1:count], want[range(count - 1), tokens[1:]], atol=1e-3)
        best = [max(top.values()) for top in logprobs.top_logprobs[1:count]]
        np.testing.assert_allclose(best, want[:-1].max(-1), atol=1e-3)
        assert all(map(choice.text.startswith, logprobs.tokens[:count], logprobs.text_offset))


def test_seeded_choices_differ_and_repeat(server: Server) -> None:
    options = {"n": 3, "temperature": 1, "max_tokens": 12, "ignore_eos": True}
    first = server.whole(seed=-7, **options)
    assert len(set(first[0])) == 3 and first[1] == 36
    assert server.streamed(seed=-7, **options) == first
    assert server.whole(seed=7, **options) != first
    assert server.whole(**options) != server.whole(**options)


def test_logprobs_are_finite_and_give_a_half_characters_bytes(server: Server) -> None:
    options = {"top_k": 1, "temperature": 1, "max_tokens": 4}
    body = options | {"messages": HELLO, "logprobs": True, "top_logprobs": 20, "seed": server.reciting(GIRAFFE)}
    entries = server.request("/v1/chat/completions", body).json()["choices"][0]["logprobs"]["content"]
    assert [entry["bytes"] for entry in entries] == [[byte] for byte in GIRAFFE.encode()]
    for entry in entries:
        top = [other["logprob"] for other in entry["top_logprobs"]]
        assert len(top) == 20 and top == sorted(top, reverse=True) and top[-1] > -20 and sum(map(math.exp, top)) <= 1
    assert server.complete(seed=server.reciting(GIRAFFE), logprobs=1).choices[0].logprobs.tokens[0] == "bytes:\\xf0"


def test_bad_token_ids_leave_a_running_stream_untouched(server: Server) -> None:
    options = {"max_tokens": 300, "ignore_eos": True}
    with ThreadPoolExecutor(1) as pool:
        seed = server.rig(delay=0.2)
        stream = pool.submit(server.streamed, seed=seed, **options)
        server.wait_until(sequences_running=1)
        for token in (-1, 512, 2**70):
            for field, value in {"logit_bias": {token: 1}, "stop_token_ids": [token], "prompt": [5, token]}.items():
                reply = server.request("/v1/completions", {"prompt": "a", field: value})
                assert (reply.status, reply.json()["error"]["param"]) == (400, field)
                assert f"{field}: token id {token} " in reply.json()["error"]["message"]
        server.unrig(seed)
        assert stream.result() == server.whole(**options)


def test_min_tokens_outranks_a_bias_towards_stopping(server: Server) -> None:
    assert server.complete(logit_bias={2: 100}, min_tokens=5).usage.completion_tokens == 6
