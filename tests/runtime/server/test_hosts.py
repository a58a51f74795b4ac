"""Ranks that join through `llmc worker`, on loopback. CPU ranks can do so too, since there they share memory."""

import os
import shutil
import signal
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from llmc.compiler.convert.weights import convert_weight
from tests import parity, tiny
from tests.runtime.server.harness import Command, Server, alive, wait_for

GREEDY = {"prompt": tiny.TEXT, "max_tokens": 100, "ignore_eos": True}


@pytest.fixture
def address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def serve(built, address: str, *flags: str, hosts: int = 2) -> Server:
    link = "--hosts", str(hosts), "--controller", address
    device = built.device.partition(",")[0]  # one GPU on each host
    return Server([built.folder, "--model-lib", built.library], *link, *flags, device=device, wait=False)


def work(built, address: str, *flags: str, hosts: int = 2) -> Command:
    link = "--hosts", str(hosts), "--controller", address, "--device", built.device.partition(",")[0]
    return Command("-m", "llmc", "worker", built.folder, "--model-lib", built.library, *link, *flags)


@pytest.fixture(params=parity.DEVICES)
def pair(request: pytest.FixtureRequest, build, address: str) -> Iterator[tuple[Server, Command]]:
    built = build(device=request.param, shards=2)
    with work(built, address) as worker, serve(built, address) as server:
        server.wait_until_serving()
        yield server, worker


def check_logprobs(server: Server, reference) -> None:
    tokens = server.tokenize(tiny.TEXT)
    logits = tiny.reference_logits(reference, tokens).astype(np.float64)
    want = (logits - np.log(np.exp(logits).sum(-1, keepdims=True)))[range(len(tokens) - 1), tokens[1:]]
    got = server.complete(tokens, echo=True, logprobs=0, max_tokens=0).choices[0].logprobs.token_logprobs
    np.testing.assert_allclose(got[1:], want, atol=1e-3)


def test_a_joined_rank_matches_transformers_and_rejoins_after_faults(pair: tuple[Server, Command], build) -> None:
    server, worker = pair
    check_logprobs(server, tiny.reference(build.checkpoint()))
    want = server.whole(**GREEDY)
    for victim, number, cause in (
        (worker, signal.SIGKILL, "first rank was killed by SIGKILL"),
        (worker, signal.SIGSTOP, "first rank was stopped"),
        (server, signal.SIGKILL, "The controller left"),
    ):
        seed, logged, ranks = server.rig(delay=0.2), len(server.log), server.ranks + worker.ranks
        with ThreadPoolExecutor(1) as pool:
            stream = pool.submit(server.streamed, seed=seed, **GREEDY)
            server.wait_until(sequences_running=1)
            os.kill(victim.ranks[0], number)
            wait_for(lambda: "Restarting" in server.log[logged:])  # noqa: B023
            server.unrig(seed)
            assert stream.result() == want
        server.wait_until_idle()
        assert cause in worker.log and f"rank {int(victim is worker)}" in server.log[logged:]
        assert not any(map(alive, ranks))
    assert server.metrics()["restarts_total"] == 3

    ranks = worker.ranks
    worker.process.kill()
    wait_for(lambda: server.request("/health").status == 503 and not any(map(alive, ranks)))
    server.process.terminate()
    assert server.process.wait(120) == 0 and "Traceback" not in server.log + worker.log


@pytest.mark.soak
def test_two_ranks_on_each_host(build, reference, address: str) -> None:
    built = build(shards=4)
    with serve(built, address) as server, work(built, address) as worker:
        server.wait_until_serving()
        check_logprobs(server, reference)
        os.kill(worker.ranks[1], signal.SIGSEGV)
        wait_for(lambda: "The engine is back" in server.log)
        assert "rank 3 failed: it was killed by SIGSEGV" in worker.log and "its host 127.0.0.1 left" in server.log
        check_logprobs(server, reference)

        ranks = worker.ranks
        worker.process.terminate()
        assert worker.process.wait(120) == 0
        wait_for(lambda: not any(map(alive, ranks)))


@pytest.mark.parametrize(
    "difference", ["weights", *(pytest.param(one, marks=pytest.mark.soak) for one in ("library", "hosts"))]
)
def test_a_worker_that_differs_is_refused(build, address: str, difference: str) -> None:
    ours = build(shards=4 if difference == "hosts" else 2)
    theirs = build(shards=4) if difference == "library" else ours
    flags, hosts = ["--random-weights"] * (difference == "weights"), 2 if difference == "weights" else 4
    with serve(ours, address) as server, work(theirs, address, *flags, hosts=hosts) as worker:
        assert (worker.process.wait(120), server.process.wait(120)) == (1, 1)
        assert ("same --hosts" if difference == "hosts" else "differs from the server's library") in worker.log
        assert "The log of `llmc worker` there says why" in server.log.splitlines()[-1]
        assert "Traceback" not in server.log + worker.log


def test_a_worker_with_another_fine_tune_is_refused(build, address: str, tmp_path) -> None:
    ours = build(shards=2)
    theirs = ours._replace(folder=shutil.copytree(ours.folder, tmp_path / "tuned"))
    convert_weight(str(tiny.save_checkpoint(tmp_path / "checkpoint", seed=1)), theirs.folder, "q0f32")
    with serve(ours, address) as server, work(theirs, address) as worker:
        assert (worker.process.wait(120), server.process.wait(120)) == (1, 1)
        assert f"the weights in {theirs.folder} on rank 1" in worker.log and "Traceback" not in server.log + worker.log


@pytest.mark.soak
def test_a_server_gives_up_on_a_worker_that_never_joins(build, address: str) -> None:
    with serve(build(shards=2), address, "--step-timeout", "2") as server:
        assert server.process.wait(120) == 1
        assert "an `llmc worker` has not joined" in server.log.splitlines()[-1]


@pytest.mark.soak
def test_a_controller_address_in_use_is_named(build) -> None:
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with serve(build(shards=2), address) as server:
            assert server.process.wait(120) == 1
            assert server.log == f"Error: cannot listen for workers on {address}: Address already in use.\n"
