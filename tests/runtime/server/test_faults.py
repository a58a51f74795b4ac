"""Ranks that die or stop, requests that kill them, and servers that are killed. All are real processes.

`make test` tries each kind of fault on two ranks. `make soak` tries every rank of three, in every phase.
"""

import contextlib
import functools
import os
import signal
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from llmc.runtime.engine.main import Link
from llmc.runtime.messages.channel import Decoder
from tests.runtime.server.harness import Server, alive, wait_for
from tests.runtime.server.test_structure import FORMAT

SIGNALS = [*((rank, signal.SIGKILL) for rank in range(3)), (1, signal.SIGSTOP)]  # (rank, signal), for three ranks
CAUSES = {
    signal.SIGKILL: "killed by SIGKILL",
    signal.SIGSEGV: "killed by SIGSEGV",
    signal.SIGSTOP: "is stopped",
    "raise": "ArithmeticError: a rigged fault",
    "exit": "exited with status 7",
}
LONG = {"prompt": list(range(3, 503)), "max_tokens": 30, "ignore_eos": True}
FLAGS = "--prefix-cache-mode", "disable", "--overrides", "prefill_chunk_size=128"


def name(value: object) -> object:
    return getattr(value, "name", value)


def soak(*values: object) -> object:
    return pytest.param(*values, marks=pytest.mark.soak)


SHARDS = [2, soak(3)]


@pytest.fixture(scope="module")
def sharded(tiny_model) -> Iterator[Callable[..., Server]]:
    """sharded(shards) is a server that tests share. An impatient one is for faults that only the step timeout shows."""

    @functools.cache
    def start(shards: int, impatient: bool) -> Server:
        return servers.enter_context(Server(tiny_model(shards), *FLAGS, "--step-timeout", "4" if impatient else "300"))

    with contextlib.ExitStack() as servers:
        yield lambda shards, impatient=False: start(shards, impatient)


def names_the_cause(text: str, rank: int, fault: object) -> bool:
    return any(f"rank {rank}" in line and CAUSES[fault] in line for line in text.splitlines())


@contextlib.contextmanager
def undisturbed_streams(server: Server, **rig: object) -> Iterator[None]:
    """A greedy and a seeded stream are in flight when the engine fails, and must end as if it had not."""
    greedy = {"prompt": "The keeper", "max_tokens": 150, "ignore_eos": True, "seed": server.rig(alone=0.2)}
    seeded = LONG | {"temperature": 1, "frequency_penalty": 0.5, "seed": server.rig(once=True, **rig)}
    ranks = server.ranks
    with ThreadPoolExecutor(2) as pool:
        streams = [pool.submit(server.streamed, **greedy)]
        server.wait_until(sequences_running=1)
        streams.append(pool.submit(server.streamed, **seeded))
        wait_for(lambda: server.request("/health").status == 503)
        server.unrig(greedy["seed"])
        yield
        disturbed = [stream.result() for stream in streams]
    assert disturbed == [server.whole(**greedy), server.whole(**seeded)]
    assert server.request("/health").status == 200 and not any(map(alive, ranks))
    server.wait_until_idle()


@pytest.mark.parametrize(
    ("shards", "phase", "rank", "fault"),
    [
        (2, "prefill", 0, signal.SIGKILL),
        (2, "decode", 1, signal.SIGKILL),
        (2, "prefill", 1, "raise"),
        (2, "decode", 1, signal.SIGSTOP),
        *(soak(3, phase, *fault) for phase in ("prefill", "decode") for fault in SIGNALS),
        soak(3, "prefill", 2, "raise"),
        soak(3, "decode", 1, "exit"),
    ],
    ids=name,
)
def test_streams_resume_as_if_undisturbed(sharded, shards: int, phase: str, rank: int, fault) -> None:
    server = sharded(shards, impatient=fault == signal.SIGSTOP)
    logged, restarts = len(server.log), server.metrics()["restarts_total"]
    with undisturbed_streams(server, at=phase, rank=rank, fault=fault):
        pass
    assert names_the_cause(server.log[logged:], rank, fault)
    assert server.metrics()["restarts_total"] == restarts + 1


@pytest.mark.soak
@pytest.mark.parametrize("faults", [SIGNALS[:-1], SIGNALS[-1:]], ids=["each killed", "one stopped"])
def test_streams_outlast_faults_while_the_engine_loads_again(sharded, faults: list) -> None:
    impatient = sharded(3, impatient=True)
    logged, seen = len(impatient.log), set(impatient.ranks)
    with undisturbed_streams(impatient, at="decode", rank=0, fault="raise"):
        for rank, number in faults:
            ranks = wait_for(lambda: len(ranks := impatient.ranks) == 3 and not seen & set(ranks) and ranks)
            os.kill(ranks[rank], number)
            seen.update(ranks)
    assert all(names_the_cause(impatient.log[logged:], *fault) for fault in [(0, "raise"), *faults])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shards", "rank", "fault"),
    [(1, 0, "raise"), (2, 0, signal.SIGKILL), (2, 1, signal.SIGKILL), (2, 1, "raise")],
    ids=name,
)
def test_streams_resume_on_cuda_ranks(build, shards: int, rank: int, fault) -> None:
    built = build(device="cuda", shards=shards)
    with Server([built.folder, "--model-lib", built.library], *FLAGS, device=built.device) as server:
        with undisturbed_streams(server, at="decode", rank=rank, fault=fault):
            pass
        assert names_the_cause(server.log, rank, fault)


@pytest.mark.gpu
def test_a_lost_nccl_link_is_noticed_without_the_step_timeout(build) -> None:
    built = build(device="cuda", shards=2)
    with Server(
        [built.folder, "--model-lib", built.library], *FLAGS, "--step-timeout", "20", device=built.device
    ) as server:
        with undisturbed_streams(server, at="decode", rank=1, fault="cut"):
            pass
        assert "ncclCommGetAsyncError" in server.log and "a step took over" not in server.log


@pytest.mark.parametrize(("kills", "status"), [(2, 200), soak(3, 200), soak(4, 500)])
def test_kills_from_outside_during_one_prefill_are_not_its_fault_unless_they_go_on(sharded, kills, status) -> None:
    server, seed = sharded(2), sharded(2).rig(hold=True)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.request, "/v1/completions", LONG | {"seed": seed})
        for _ in range(kills):
            restarts = server.metrics()["restarts_total"]
            wait_for(lambda: server.is_holding(seed))
            os.kill(server.ranks[0], signal.SIGKILL)
            server.wait_until(restarts_total=restarts + 1)
        server.unrig(seed)
        assert reply.result().status == status
    assert server.whole(**LONG)[1] == 30


def test_an_engine_takes_commands_until_the_cause_of_its_failure_has_been_read() -> None:
    ours, theirs = socket.socketpair()
    link = Link(theirs.detach())
    with ThreadPoolExecutor(1) as pool, link._socket, ours:
        reporting = pool.submit(link.report_fault, "rank 1 was killed")
        ours.settimeout(120)
        ours.sendall(bytes(4 << 20))  # more than the socket holds
        assert list(Decoder().feed(ours.recv(4096))) == [("fault", "rank 1 was killed", "")] and not reporting.done()
        ours.close()
        reporting.result(120)


@pytest.mark.parametrize("shards", SHARDS)
def test_a_worker_that_dies_while_idle_is_replaced(sharded, shards: int) -> None:
    server = sharded(shards)
    ranks, logged = server.ranks, len(server.log)
    os.kill(ranks[-1], signal.SIGSEGV)
    wait_for(lambda: "The engine is back" in server.log[logged:])
    assert names_the_cause(server.log[logged:], shards - 1, signal.SIGSEGV) and server.whole(**LONG)[1] == 30


@pytest.mark.parametrize(
    ("shards", "rank", "number"), [(2, 1, signal.SIGKILL), *(soak(3, *fault) for fault in SIGNALS)], ids=name
)
def test_a_fault_at_start_up_ends_everything_with_one_message(tiny_model, shards: int, rank: int, number: int) -> None:
    timeout = "2" if number == signal.SIGSTOP else "300"
    with Server(tiny_model(shards), "--step-timeout", timeout, rigged=False, wait=False) as server:
        ranks = wait_for(lambda: len(ranks := server.ranks) == shards and ranks)
        os.kill(ranks[rank], number)
        assert server.process.wait(120) == 1
        assert len(server.log.splitlines()) == 1 and names_the_cause(server.log, rank, number)
        wait_for(lambda: not any(map(alive, ranks)))


@pytest.mark.parametrize("shards", SHARDS)
def test_nothing_outlives_a_killed_server(tiny_model, shards: int) -> None:
    with Server(tiny_model(shards)) as server:
        ranks = server.ranks
        assert not any("/dev/shm" in Path(f"/proc/{pid}/maps").read_text() for pid in ranks)
        with server.open(seed=server.rig(at="decode", rank=1, fault=signal.SIGSTOP)):  # the others are now stuck
            wait_for(lambda: server.request("/health").status == 503)
            server.process.kill()
        wait_for(lambda: not any(map(alive, ranks)))


def test_grammars_and_prompt_scores_survive_a_restart(tiny_model) -> None:
    with Server(tiny_model(), "--overrides", "prefill_chunk_size=128", overlap_scheduling=True) as server:
        for at, fields in {
            "decode": {"response_format": FORMAT, "max_tokens": 99, "temperature": 1},
            "prefill": LONG | {"echo": True, "logprobs": 1},
        }.items():
            seed = server.rig(at=at, rank=0, fault=signal.SIGKILL, once=True)
            assert server.complete(seed=seed, **fields).choices == server.complete(seed=seed, **fields).choices
        assert server.metrics()["restarts_total"] == 2


def test_a_request_that_brings_the_engine_down_twice_is_dropped_alone(tiny_model) -> None:
    with Server(tiny_model(), overlap_scheduling=True) as server, ThreadPoolExecutor(2) as pool:
        innocent = {"max_tokens": 200, "ignore_eos": True, "temperature": 1, "seed": server.rig(alone=0.2)}
        older = pool.submit(server.streamed, **innocent)
        server.wait_until(sequences_running=1)
        with server.open(LONG["prompt"] * 6, seed=server.rig(at="prefill", rank=0, fault="raise")) as poison:
            wait_for(lambda: "Restarting" in server.log)
            server.unrig(innocent["seed"])
            younger = pool.submit(server.streamed, **innocent)
            reply = poison.recv(4096)
        assert reply.startswith(b"HTTP/1.1 500") and b"x-should-retry: false" in reply
        assert older.result() == younger.result() == server.whole(**innocent)
        assert server.metrics()["restarts_total"] == 2
        assert "ArithmeticError: a rigged fault" in server.log and "brought the engine down twice" in server.log


def test_repeated_failures_end_the_server(tiny_model) -> None:
    with Server(tiny_model()) as server:
        stream, killed = server.complete(stream=True, seed=server.rig(hold=True)), []
        for _ in range(5):
            killed += wait_for(lambda: [pid for pid in server.ranks if pid not in killed])  # noqa: B023
            os.kill(killed[-1], signal.SIGKILL)
        with pytest.raises(openai.APIError, match="failed 5 times"):
            list(stream)
        assert server.process.wait(120) == 1
        assert server.log.splitlines()[-1].startswith("Error: The engine failed 5 times")


def test_an_engine_that_restarts_with_a_smaller_cache_ends_only_what_outgrew_it(tiny_model) -> None:
    with Server(tiny_model()) as server, ThreadPoolExecutor(3) as pool:
        seed = server.rig(delay=0.5)
        fields = {"seed": seed, "max_tokens": 200, "ignore_eos": True}
        long, outgrown, short = (pool.submit(server.streamed, [5] * length, **fields) for length in (100, 63, 3))
        wait_for(lambda: (now := server.metrics())["sequences_running"] == 3 and now["generated_tokens_total"] >= 3)
        server.rig(pages=4)
        os.kill(server.ranks[0], signal.SIGKILL)
        server.unrig(seed)
        with pytest.raises(openai.APIError, match=r"has 100 tokens.* holds 64"):
            long.result()
        assert outgrown.result()[0][0][1] == "length"
        assert short.result() == server.whole([5] * 3, **fields) and short.result()[1] == 61
        assert server.metrics()["restarts_total"] == 1
