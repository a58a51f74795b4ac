"""What a job in flight holds in memory."""

import asyncio
import contextlib
import gc
import weakref
from types import SimpleNamespace

import pytest

from llmc.runtime.client.generation import Generation
from llmc.runtime.frontend.processor import PreparedRequest
from llmc.runtime.frontend.tokenizer import Tokenizer
from llmc.runtime.messages.request import EngineRequest, RequestError
from llmc.runtime.messages.step import SampledToken, SamplingParams
from llmc.runtime.server import app
from llmc.runtime.server.protocols.openai import CompletionReply

SAMPLED = SampledToken(7, -1.0, ((7, -1.0), (8, -2.0)))  # three logprobs


def begin(cancelled: list[int]) -> Generation:
    prepared = PreparedRequest([EngineRequest(0, [5], 100, SamplingParams(top_logprobs=2))], 1, (), frozenset())
    return Generation(prepared, Tokenizer(), SimpleNamespace(cancel=cancelled.append), lambda _: None)


def test_logprobs_that_wait_to_be_sent_are_bounded(monkeypatch: pytest.MonkeyPatch) -> None:
    async def run() -> None:
        cancelled: list[int] = []
        generation = begin(cancelled)
        app.GenerationResponse(generation, CompletionReply(generation, "tiny", False), False)
        for _ in range(3):  # what has been read does not count
            for _ in range(10):
                generation.choices[0].on_token(7, SAMPLED)
            assert len(await generation.read()) == 10 and not cancelled
        for _ in range(11):
            generation.choices[0].on_token(7, SAMPLED)
        assert cancelled == [0]
        with pytest.raises(RequestError, match="Over 30 logprobs") as raised:
            await generation.outputs()
        assert (raised.value.status, raised.value.param) == (400, "logprobs")

    monkeypatch.setattr(app, "MAX_UNSENT_LOGPROBS", 30)
    asyncio.run(run())


@pytest.mark.parametrize("cancel", [False, True])
def test_an_ended_generation_is_freed_without_the_garbage_collector(cancel: bool) -> None:
    async def run() -> weakref.ref[Generation]:
        generation = begin([])
        generation.choices[0].on_token(7, SAMPLED)
        generation.cancel() if cancel else generation.choices[0].on_finish("length")
        with contextlib.suppress(RequestError):
            await generation.outputs()
        return weakref.ref(generation)

    gc.disable()
    try:
        assert asyncio.run(run())() is None
    finally:
        gc.enable()
