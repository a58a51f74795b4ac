"""Clients that leave, stall or crowd in; time limits; signals; and what the operator sees."""

import contextlib
import re
import resource
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tests.runtime.server.harness import Server, alive, wait_for
from tests.runtime.server.scripted_server import ScriptedServer

ONE_SEQUENCE = "--overrides", "max_num_sequence=1"
ENGINES = ["scripted", pytest.param("compiled", marks=pytest.mark.soak)]


def read_all(connection: socket.socket) -> bytes:
    return b"".join(iter(lambda: connection.recv(1 << 20), b""))


@pytest.mark.parametrize("clients", [10, pytest.param(75, marks=pytest.mark.soak)])
@pytest.mark.parametrize("when", ["queued", "in prefill", "streaming", "waiting for the whole"])
def test_clients_that_leave_free_everything(server: Server, when: str, clients: int) -> None:
    """There are more clients than the 8 sequences that the server's batch can hold."""
    seed, before, wasted = server.rig(delay=0.01), server.metrics(), 0
    descriptors = len(list(Path(f"/proc/{server.process.pid}/fd").iterdir()))
    with contextlib.ExitStack() as stack:
        if when == "queued":
            stack.enter_context(server.open(n=8, seed=server.rig(delay=0.03)))
            server.wait_until(sequences_running=8)
        for number in range(clients):
            prompt = [clients + number] * (3000 if when == "in prefill" else 3)
            with server.open(prompt, seed=seed, stream=when != "waiting for the whole") as connection:
                server.wait_until(**{"sequences_waiting" if when == "queued" else "sequences_running": 1})
                while when == "streaming" and b"data:" not in connection.recv(4096):
                    pass
            wasted -= server.metrics()["generated_tokens_total"]
            server.wait_until(sequences_running=8 if when == "queued" else 0, sequences_waiting=0)
            wasted += server.metrics()["generated_tokens_total"]
    server.wait_until_idle()
    grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert grown["requests_total:cancelled"] == clients + (when == "queued")
    assert when == "queued" or wasted < clients * 5  # steps taken for clients that had gone
    wait_for(lambda: len(list(Path(f"/proc/{server.process.pid}/fd").iterdir())) <= descriptors)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_client_that_stops_reading_holds_nobody_up_and_is_cut_off(request, monkeypatch, engine: str) -> None:
    server = request.getfixturevalue("server" if engine == "compiled" else "scripted")
    monkeypatch.setattr("llmc.runtime.server.responses.MAX_UNREAD_TOKENS", 2000)  # in this process only
    with server.open(stream=True, n=7, logprobs=20, receive_buffer=4096) as stalled:
        server.wait_until(sequences_running=7)
        assert server.whole(ignore_eos=True)[1] == 8
        server.wait_until_idle()
        assert b"tokens behind" in read_all(stalled)[-400:]


def test_health_answers_during_a_long_step(server: Server) -> None:
    seed = server.rig(hold=True)
    with server.open(seed=seed, max_tokens=1) as slow:
        wait_for(lambda: server.metrics()["oldest_request_age_seconds"] > 0.5)
        assert server.request("/health").status == 200
        server.unrig(seed)
        assert b"200 OK" in read_all(slow)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_request_timeout_ends_running_and_queued_requests(tiny_model, text_model, engine: str) -> None:
    if engine == "compiled":
        server = Server(tiny_model(), *ONE_SEQUENCE, "--request-timeout", "0.5")
    else:
        server = ScriptedServer(text_model, max_num_sequence=1, request_timeout=0.5)
    with server:
        seed = server.rig(delay=0.02)
        with server.open(seed=seed, stream=True) as running, server.open(seed=seed) as queued:
            assert re.search(rb'data: {"error":{"message":"[^"]*limit, 0.5 s', read_all(running))
            assert read_all(queued).startswith(b"HTTP/1.1 408")
        server.wait_until_idle()
        assert server.metrics()["requests_total:timeout"] == 2


def test_a_full_queue_refuses_and_sigterm_drains_it(tiny_model) -> None:
    with Server(tiny_model(), *ONE_SEQUENCE, "--max-queued-requests", "1") as server, ThreadPoolExecutor(2) as pool:
        ranks, fields = server.ranks, {"seed": server.rig(delay=0.2), "max_tokens": 300, "ignore_eos": True}
        replies = [pool.submit(method, **fields) for method in (server.streamed, server.whole)]
        server.wait_until(sequences_running=1, sequences_waiting=1)
        refusal = server.request("/v1/completions", {"prompt": "a"})
        assert (refusal.status, refusal.headers["retry-after"]) == (429, "1")
        assert refusal.json()["error"]["code"] == "queue_full"

        server.process.terminate()
        wait_for(lambda: server.request("/health").status == 503)
        assert server.request("/v1/completions", {"prompt": "a"}).status == 503
        server.unrig(fields["seed"])
        assert [reply.result()[1] for reply in replies] == [300, 300]
        assert server.process.wait(120) == 0 and not any(map(alive, ranks)) and "Traceback" not in server.log


def test_a_second_signal_stops_at_once(tiny_model) -> None:
    with Server(tiny_model()) as server:
        ranks, stream = server.ranks, server.complete(stream=True, seed=server.rig(hold=True))
        server.process.send_signal(signal.SIGINT)
        wait_for(lambda: "Signal again" in server.log)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="was stopped"):
            list(stream)
        assert server.process.wait(120) == 0 and not any(map(alive, ranks)) and "Traceback" not in server.log


def test_the_log_and_metrics_show_the_work(tiny_model) -> None:
    with Server(tiny_model(), "--log-level", "debug") as server:
        reply = server.complete([7] * 40, ignore_eos=True)
        assert f"{reply.id} began: 40 prompt tokens" in server.log
        assert f"{reply.id} ended: 40 prompt tokens (0 cached), 8 generated" in server.log
        metrics = server.metrics()
        for name in ("time_to_first_token", "time_per_output_token", "queue_time"):
            assert metrics[f"{name}_seconds_count"] == 1 and metrics[f"{name}_seconds_sum"] > 0
        assert (metrics["prompt_tokens_total"], metrics["generated_tokens_total"]) == (40, 8)
        with server.open([7] * 40, seed=server.rig(delay=0.02)):  # 32 hits: of 80, if both fall in one line's time
            line = wait_for(lambda: re.search(r"running 1, waiting 0, cache \d+%, prefix hits [48]0%.*", server.log))[0]
        assert re.search(r"generated [1-9]\d* tok/s.* oldest request \d+\.\d s", line)


def test_an_idle_server_never_wakes(server: Server) -> None:
    def wakeups() -> list[str]:
        tasks = [task for pid in (server.process.pid, *server.ranks) for task in Path(f"/proc/{pid}/task").iterdir()]
        return [re.findall(r"ctxt_switches.*", (task / "status").read_text()) for task in tasks]

    def sleeps_for_a_second() -> bool:
        before = wakeups()
        time.sleep(1)
        return wakeups() == before

    server.complete()
    wait_for(sleeps_for_a_second)


@pytest.mark.soak
def test_the_queue_is_not_cut_short_by_the_soft_limit_on_open_files(tiny_model) -> None:
    with Server(tiny_model(), *ONE_SEQUENCE, wait=False) as server, contextlib.ExitStack() as stack:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (64, 256))
        server.wait_until_serving()
        seed = server.rig(delay=0.1)
        for _ in range(100):
            stack.enter_context(server.open(seed=seed))
        server.wait_until(sequences_running=1, sequences_waiting=99)
