"""The scheduler's handling of tiles, on a model that only checks what lies in each slot."""

import hashlib
import random
from array import array

import pytest

from llmc.runtime.engine.scheduler import Scheduler
from llmc.runtime.messages.request import EngineRequest
from llmc.runtime.messages.step import PAGE_TOKENS, EngineLimits, SampledToken, Tile

TILE_TOKENS = 20


def request_of(number, images, text, max_tokens):
    """`images` are lists of numbers, each of which stands for one tile's pixels."""
    prompt, tiles = array("i", [1, 2, 3]), []
    for image in images:
        for index, content in enumerate(image, start=1):
            pixels = b"%d" % content
            digest = hashlib.sha256(pixels).digest()
            tiles.append(Tile(len(prompt), len(prompt) + TILE_TOKENS, digest, index == len(image), pixels))
            prompt += tiles[-1].content_ids()
        prompt.append(4)
    return EngineRequest(number, prompt + array("i", text), max_tokens, tiles=tiles)


class Checker:
    """Keeps in its cache what each token was really given, and samples a hash of all that a sequence can see."""

    def __init__(self):
        self.slots, self.cache = {}, {}

    def run(self, batch):
        for span in batch.spans:  # a step's encoding comes before all its tokens
            self.slots |= {slot: tile.pixels for tile, slot, fresh in span.tiles if fresh}
        samples = []
        for span in batch.spans:
            given = dict(enumerate(span.tokens, span.start))
            for tile, slot, _ in span.tiles:
                given |= {at: (self.slots[slot], at - tile.start) for at in range(tile.start, tile.end) if at in given}
            places = [(span.pages[at // PAGE_TOKENS], at % PAGE_TOKENS) for at in range(max(given) + 1)]
            self.cache |= {places[at]: value for at, value in given.items()}
            samples += [SampledToken(generated([self.cache[place] for place in places]))] * span.sample
        return samples


def generated(seen):
    return int.from_bytes(hashlib.sha256(repr(seen).encode()).digest()[:2])


def alone(request):
    seen = list(request.prompt)
    for tile in request.tiles:
        seen[tile.start : tile.end] = [(tile.pixels, row) for row in range(TILE_TOKENS)]
    for _ in range(request.max_tokens):
        seen.append(generated(seen))
    return seen[len(request.prompt) :]


def step(scheduler, model, outputs, fresh_tiles=1):
    batch = scheduler.schedule(64, fresh_tiles)
    assert batch.fresh_tiles <= fresh_tiles
    scheduler.record(batch, model.run(batch))
    scheduler.audit()
    for number, token, _ in scheduler.take_output().tokens:
        outputs.setdefault(number, []).append(token)
    return batch


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_every_token_gets_its_own_tile_whatever_is_preempted_or_cancelled(prefix_cache):
    preemptions = 0
    for seed in range(25):
        choose = random.Random(seed)
        limits = EngineLimits(20, 4, choose.choice([7, 30, 200]), 1000, tile_slots=choose.choice([1, 2, 5]))
        scheduler, model, outputs, expected = Scheduler(limits, prefix_cache=prefix_cache), Checker(), {}, {}
        for number in range(12):
            images = [choose.choices(range(3), k=choose.randint(1, 3)) for _ in range(choose.randint(0, 2))]
            request = request_of(number, images, [5] * choose.randint(1, 20), choose.randint(1, 60))
            scheduler.add(request)
            expected[number] = alone(request)
        for _ in range(5000):
            if not scheduler.busy:
                break
            step(scheduler, model, outputs, choose.randint(1, 3))
            if choose.random() < 0.01 and expected.pop(leaver := choose.randrange(12), None):
                scheduler.cancel(leaver)
        assert {number: outputs.get(number) for number in expected} == expected
        assert scheduler.stats.pages_held == 0
        preemptions += scheduler.stats.preemptions
    assert preemptions > 10


def test_streams_go_on_between_tiles_and_each_tile_is_encoded_once():
    scheduler, model, outputs = (
        Scheduler(EngineLimits(100, 4, 16, 1000, tile_slots=2), prefix_cache=False),
        Checker(),
        {},
    )
    scheduler.add(request_of(0, [], [5], 100))
    scheduler.add(request_of(1, [range(9)], [5], 1))
    steps = 0
    while 1 not in outputs:
        step(scheduler, model, outputs)
        steps += 1
    assert len(outputs[0]) == steps and scheduler.stats.encoded_tiles == 9


def test_a_hit_that_ends_inside_the_last_tile_encodes_nothing():
    scheduler, model, outputs = Scheduler(EngineLimits(200, 4, 64, 1000, tile_slots=4)), Checker(), {}
    requests = [
        request_of(0, [range(6)], [5], 1),
        request_of(1, [range(10, 16)], [5], 1),
        request_of(2, [range(6)], [6], 1),
    ]
    for request in requests:
        scheduler.add(request)
        while scheduler.busy:
            batch = step(scheduler, model, outputs)
    assert batch.spans[0].tiles and scheduler.stats.encoded_tiles == 12
    assert outputs == {request.id: alone(request) for request in requests}
