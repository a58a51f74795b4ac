"""A model that pools over all of a text's tokens gets each text in one step."""

import random

import pytest

from llmc.runtime.engine.engine import Engine
from llmc.runtime.messages.request import EngineRequest
from llmc.runtime.messages.step import EngineLimits, Pooled, WindowPool, pages_for, window_span

WINDOW, CHUNK = 512, 2048


class Recorder:
    overlap_scheduling = False
    limits = EngineLimits(400, 256, CHUNK, CHUNK)._replace(
        window_pools=(WindowPool(WINDOW, window_span(WINDOW) + pages_for(CHUNK)),), pooled=True, whole_prompts=True
    )

    def __init__(self):
        self.lengths = []

    def submit(self, spans):
        self.lengths += [len(span.tokens) for span in spans]
        self.pooled = [b"" for span in spans if span.sample]

    def collect(self):
        return self.pooled


@pytest.mark.parametrize("seed", range(4))
def test_the_smallest_pool_of_a_window_cuts_no_text(seed):
    lengths = [17] * 20 + [1700] + random.Random(seed).choices([1, 17, 600, 1900, CHUNK], [9, 9, 1, 1, 1], k=100)
    engine = Engine(model := Recorder())
    for number, length in enumerate(lengths):
        engine.add(EngineRequest(number, [1] * length, 0, pooled=Pooled(0)))
    for _ in lengths:
        engine.step()
    assert sorted(model.lengths) == sorted(lengths)
