"""Which replica a prompt goes to."""

import random
from collections import Counter

import pytest

from llmc.runtime.client import routing
from llmc.runtime.messages.request import AdapterRef, EngineRequest


class Fleet:
    def __init__(self, replicas=2, capacity=1 << 20):
        self.loads, self.capacity = {routing.SentPrefixes(): 0 for _ in range(replicas)}, capacity

    def send(self, prompt, loads=None, **fields):
        self.loads = dict(zip(self.loads, loads or self.loads.values(), strict=True))
        prefixes = routing.prefixes_of(EngineRequest(0, prompt, 1, **fields))
        chosen = routing.choose(prefixes, self.loads)
        chosen.add(prefixes, self.capacity)
        self.loads[chosen] += 1
        return list(self.loads).index(chosen)


def text(length, seed):
    return random.Random(seed).choices(range(50_000), k=length)


@pytest.mark.parametrize(
    ("loads", "stays"), [((0, 0), True), ((7, 0), True), ((8, 0), False), ((140, 100), True), ((150, 100), False)]
)
def test_a_conversation_stays_unless_its_replica_is_much_busier(loads, stays):
    fleet, first = Fleet(), text(40, 0)
    assert fleet.send(first) == 0
    assert (fleet.send(first + text(30, 1), loads) == 0) == stays


def test_a_system_prompt_that_all_share_does_not_leave_a_replica_idle():
    fleet = Fleet(4)
    assert set(Counter(fleet.send(text(100, 0) + text(30, seed)) for seed in range(1, 13)).values()) == {3}


def test_an_adapter_shares_no_prefix_with_its_base():
    fleet, prompt = Fleet(), text(500, 0)
    assert (fleet.send(prompt), fleet.send(prompt, adapter=AdapterRef(0, b"tuned"))) == (0, 1)


@pytest.mark.parametrize("seed", range(5))
def test_it_remembers_the_latest_prompts_and_no_more_than_the_cache_holds(seed):
    sent, rng, latest = routing.SentPrefixes(), random.Random(seed), []
    for number in range(200):
        start = rng.choice([[], *latest])[: rng.randrange(2000)]
        latest = [*latest[-2:], (start + text(rng.randrange(1, 1000), f"{seed} {number}"))]
        sent.add(routing.prefixes_of(EngineRequest(0, latest[-1], 1)), 10_000)
        assert sent.tokens <= 10_000
        for prompt in latest:
            found = sent.longest(routing.prefixes_of(EngineRequest(0, [*prompt, 7], 1)))
            assert len(prompt) * 15 / 16 - 16 <= found.tokens <= len(prompt)
