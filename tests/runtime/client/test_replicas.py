"""Scripted replicas that are cut off in any order: every request gets the tokens of an undisturbed run, once."""

import asyncio
import random
import socket
import time

import pytest

from llmc.runtime.client.client import EngineClient, EngineSettings
from llmc.runtime.frontend.requests import CompletionRequest
from tests.runtime import scripted


class Killable(scripted.ScriptedEngine):
    def __init__(self, rng):
        self._rng = rng
        super().__init__(max_num_sequence=2)

    def cut(self):
        with self.socket.dup() as own:
            own.shutdown(socket.SHUT_RDWR)

    def kill(self, grace=0):
        self._thread.join(60)
        time.sleep(self._rng.random() / 50)  # while the others fail or come back
        return "was killed by SIGKILL"

    def restarted(self):
        self.rigs[1] = {"delay": 0.001}
        return super().restarted()


@pytest.mark.parametrize("seed", range(6))
def test_no_order_of_failures_loses_or_repeats_a_token(text_model, monkeypatch, seed):
    monkeypatch.setattr("llmc.runtime.client.supervisor.MAX_FAILURES", 100)
    monkeypatch.setattr("llmc.runtime.client.blame.GUILTY", 100)
    monkeypatch.setattr("llmc.runtime.client.replicas.split", lambda whole: [whole] * whole.replicas)
    rng, count = random.Random(seed), 2 + seed % 2
    fields = {"max_tokens": 12, "seed": 1, "temperature": 1, "ignore_eos": True}
    bodies = [{"prompt": [[5 + at] * (3 + at) for at in range(rng.choice([1, 1, 24]))]} | fields for _ in range(6)]

    async def run(failures):
        engines = [Killable(rng) for _ in range(count)]
        client = EngineClient(
            engines, scripted.deployment(text_model).model_copy(update={"replicas": count}), EngineSettings()
        )
        await client.open()
        try:
            started = [client.submit(client.prepare(CompletionRequest(**body).to_prompt()), "r") for body in bodies]
            for _ in range(failures):
                await asyncio.sleep(rng.random() / 100)
                for supervisor in rng.sample(client._replicas.supervisors, rng.randint(1, count)):
                    if supervisor.ready and not supervisor._connection.lost.done():
                        supervisor.process.cut()
            async with asyncio.timeout(60):
                outputs = [[one.token_ids for one in await generation.outputs()] for generation in started]
            assert client._replicas.requests == client._replicas.unstarted == 0
            assert bool(client.stats().totals.restarts) == bool(failures)
            return outputs
        finally:
            await client.close()

    assert asyncio.run(run(8)) == asyncio.run(run(0))
