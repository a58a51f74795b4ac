"""A bug in the API process that one request meets fails that request, and no other."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from llmc.runtime.client.generation import Choice
from llmc.runtime.server.protocols.openai import CompletionReply
from tests.runtime.server.scripted_server import ScriptedServer


@pytest.fixture
def server(text_model):
    with ScriptedServer(text_model) as server:
        yield server


def break_listener(monkeypatch, method, seed):
    real = getattr(Choice, method)

    def broken(choice, *arguments):
        if choice.request.sampling.seed == seed:
            raise ZeroDivisionError("a rigged bug")
        real(choice, *arguments)

    monkeypatch.setattr(Choice, method, broken)


@pytest.mark.parametrize("method", ["on_start", "on_scores", "on_token", "on_finish"])
def test_a_listener_that_raises_fails_only_its_request(server, monkeypatch, caplog, method):
    victim = {"prompt": "The keeper", "seed": 1, "echo": True, "logprobs": 0, "n": 2}
    bystander = {"max_tokens": 100, "ignore_eos": True, "seed": server.rig(delay=0.05)}
    break_listener(monkeypatch, method, victim["seed"])
    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(server.streamed, **bystander)
        server.wait_until(sequences_running=1)
        reply = server.request("/v1/completions", victim | {"max_tokens": 1})
        assert (reply.status, reply.json()["error"]["type"]) == (500, "server_error")
        with pytest.raises(openai.APIError, match="Internal error"):
            server.streamed(**victim, max_tokens=1 if method == "on_finish" else 4000, ignore_eos=True)
        server.unrig(bystander["seed"])
        assert stream.result() == server.whole(**bystander)
    server.wait_until_idle()
    metrics = server.metrics()
    assert (metrics["restarts_total"], metrics["requests_total:error"]) == (0, 2)
    assert "a rigged bug" in caplog.text and "a rigged bug" not in reply.text


def test_an_observer_that_raises_fails_nothing(server, caplog):
    server.engine_client.on_end.insert(0, lambda _: 1 / 0)
    assert server.whole(seed=server.reciting("a")) == ([("a", "stop")], 2)
    metrics = server.metrics()
    assert (metrics["restarts_total"], metrics["requests_total:ok"]) == (0, 1) and "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(("method", "ask"), [("whole", ScriptedServer.whole), ("chunks", ScriptedServer.streamed)])
def test_a_reply_that_cannot_be_written_is_an_error_object(server, monkeypatch, method, ask):
    monkeypatch.setattr(CompletionReply, method, lambda *_: 1 / 0)
    with pytest.raises(openai.APIError, match="Internal error"):
        ask(server)
    server.wait_until_idle()
