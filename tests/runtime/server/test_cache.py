"""A small cache and a shared one change nothing in the answers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.runtime.server.harness import Server


def ids(length: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(3, 512, length).tolist()


def test_a_cache_of_64_tokens(tiny_model) -> None:
    with Server(tiny_model(), "--overrides", "max_total_seq_length=64") as server:
        refusal = server.request("/v1/completions", {"prompt": ids(100, 0)})
        assert refusal.status == 400 and "has 100 tokens" in refusal.text and "holds 64" in refusal.text
        assert server.whole(ids(5, 0), ignore_eos=True)[1] == 8
        [(_, reason)], tokens = server.whole(ids(60, 0), max_tokens=24, ignore_eos=True)
        assert (reason, tokens) == ("length", 4)
        assert server.chat(max_tokens=None, ignore_eos=True).usage.total_tokens == 64


@pytest.mark.parametrize("overlap_scheduling", [pytest.param(False, marks=pytest.mark.soak), True])
def test_preempted_requests_equal_their_solo_runs(tiny_model, overlap_scheduling: bool) -> None:
    penalties = {"presence_penalty": 0.7, "frequency_penalty": 0.5, "repetition_penalty": 1.3}
    with Server(
        tiny_model(), "--overrides", "max_total_seq_length=128", overlap_scheduling=overlap_scheduling
    ) as server:
        requests = [
            {"prompt": ids(20, number), "seed": server.rig(delay=0.002), "n": n, "max_tokens": 60, "temperature": 1}
            for number, n in enumerate([1, 1, 3, 1])
        ]
        solo = [server.whole(**fields, **penalties, ignore_eos=True) for fields in requests]
        before = server.metrics()["preemptions_total"]
        with ThreadPoolExecutor(4) as pool:
            assert (
                list(pool.map(lambda fields: server.streamed(**fields, **penalties, ignore_eos=True), requests)) == solo
            )
        assert server.metrics()["preemptions_total"] > before
        server.wait_until_idle()


def test_the_prefix_cache_changes_no_answer(server: Server, tiny_model) -> None:
    def ask(target: Server, prompt: list[int]) -> tuple[int, list[str], list[float]]:
        reply = target.complete(prompt, logprobs=0, ignore_eos=True)
        logprobs = reply.choices[0].logprobs
        return reply.usage.prompt_tokens_details.cached_tokens, logprobs.tokens, logprobs.token_logprobs

    def cached(prompt: list[int]) -> int:
        (reused, *answer), (none, *want) = ask(server, prompt), ask(plain, prompt)
        assert (none, answer) == (0, want)  # on the CPU, to the last bit
        return reused

    with Server(tiny_model(), "--prefix-cache-mode", "disable") as plain:
        for length, reused in {15: 0, 16: 0, 17: 16, 32: 16, 33: 32}.items():
            assert [cached(ids(length, length)), cached(ids(length, length))] == [0, reused]

        with ThreadPoolExecutor(8) as pool:
            assert sorted(pool.map(cached, [ids(48, 1) + ids(5, tail) for tail in range(8)])) == [0] + [48] * 7

        assert [cached(ids(16, first) + ids(17, 2)) for first in (3, 4)] == [0, 0]

        long = ids(3000, 5)
        with server.open(long, seed=server.rig(delay=0.3)):
            server.wait_until(sequences_running=1)
        server.wait_until_idle()
        assert 0 < cached(long) < 2900
