"""--data-parallel-size: several engines behind one port."""

import itertools
import os
import random
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import llmc
from llmc.runtime.deploy import library_checks, replicas
from llmc.runtime.deploy.deployment import prepare
from llmc.targets import Gpu, Target
from tests.commands import refused
from tests.runtime.server.harness import Server, children, wait_for

SAMPLED = {"temperature": 1, "ignore_eos": True}
FLAGS = ("--data-parallel-size", "2", "--overrides", "max_total_seq_length=16384;prefill_chunk_size=128")


@pytest.fixture(scope="module")
def fleet(tiny_model):
    with Server(tiny_model(), *FLAGS) as server:
        yield server


def assert_streams_outlive_a_replica(server, seeds):
    """One engine is killed under the streams, and its successor is kept from loading until they have ended."""

    def fields(seed):
        return {"prompt": [5, 6, 7 + seed % 100], "max_tokens": 200, "seed": seed} | SAMPLED

    def read(stream):
        return "".join(chunk.choices[0].text for chunk in stream)

    before, moved = children(server.process.pid), len(re.findall(r"hands \d+ sequences", server.log))
    streams = [server.complete(stream=True, **fields(seed)) for seed in seeds]
    firsts = [next(stream).choices[0].text for stream in streams]
    os.kill(before[0], signal.SIGKILL)
    (successor,) = wait_for(lambda: set(children(server.process.pid)) - set(before))
    os.kill(successor, signal.SIGSTOP)
    try:
        assert (server.request("/health").status, server.metrics()["replicas_up"]) == (200, 1)
        texts = [first + read(stream) for first, stream in zip(firsts, streams, strict=True)]
    finally:
        os.kill(successor, signal.SIGCONT)
    assert len(re.findall(r"hands \d+ sequences", server.log)) > moved
    server.wait_until(replicas_up=2)
    with ThreadPoolExecutor() as pool:
        assert texts == list(pool.map(lambda seed: server.complete(**fields(seed)).choices[0].text, seeds))


def test_killing_a_replica_changes_no_token_and_no_stream_waits_for_its_restart(fleet):
    assert "Replicas 0, 1: Memory plan" in fleet.log
    for _ in range(2):  # the second time it is the other one
        assert_streams_outlive_a_replica(fleet, [fleet.rig(delay=0.003) for _ in range(6)])


@pytest.mark.gpu
def test_two_replicas_share_one_gpu(build):
    built = build(device="cuda")
    with Server([built.folder, "--model-lib", built.library], *FLAGS, device="cuda:0,0") as server:
        assert_streams_outlive_a_replica(server, [server.rig(delay=0.003) for _ in range(6)])


def test_later_turns_find_their_conversation_cached(fleet):
    def converse(number):
        rng, hits = random.Random(number), []
        history = [*range(10, 50), *rng.choices(range(3, 512), k=40)]
        for turn in range(5):
            earlier, history = len(history), history + rng.choices(range(3, 512), k=rng.randrange(20, 50))
            usage = fleet.complete(history, max_tokens=rng.randrange(2, 12), **SAMPLED).usage
            hits += [usage.prompt_tokens_details.cached_tokens >= earlier // 16 * 16] * (turn > 0)
        return hits

    with ThreadPoolExecutor(20) as pool:
        hits = list(itertools.chain.from_iterable(pool.map(converse, range(20))))
    assert len(hits) == 80 and sum(hits) >= 72


def test_a_request_that_crashes_engines_leaves_one_replica_up(fleet):
    seed, statuses = fleet.rig(at="prefill", fault=signal.SIGSEGV, rank=0), set()
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(fleet.request, "/v1/completions", {"prompt": [5] * 500, "seed": seed} | SAMPLED)
        while not reply.done():
            statuses |= {fleet.request("/health").status, fleet.request("/v1/completions", {"prompt": [9]}).status}
            time.sleep(0.05)
    assert (reply.result().status, statuses) == (500, {200})
    fleet.wait_until(replicas_up=2)


def test_the_server_outlasts_a_replica_that_cannot_start_again(fleet):
    survivor, *_ = children(fleet.process.pid)

    def others_are_given_up():
        for pid in set(children(fleet.process.pid)) - {survivor}:
            os.kill(pid, signal.SIGKILL)
        return "The other replicas go on without it" in fleet.log

    wait_for(others_are_given_up)
    assert fleet.request("/health").status == 200
    assert fleet.complete(n=4, **SAMPLED).usage.completion_tokens == 32


@pytest.mark.soak
def test_replicas_of_two_shards_give_the_outputs_of_one(build):
    built, outputs = build(shards=2), []
    for size in (1, 2):
        with llmc.LLM(built.folder, model_lib=built.library, data_parallel_size=size) as llm:
            prompts = [[5 + number] * 20 for number in range(8)]
            outputs.append([one.token_ids for one in llm.generate(prompts, max_tokens=20, seed=1, **SAMPLED)])
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(
    ("chosen", "expected", "shares"),
    [((), [(0, 1), (2, 3)], [80, 80]), ((3, 2, 2, 0), [(3, 2), (2, 0)], [40, 40]), ((1,) * 4, [(1, 1)] * 2, [20, 20])],
)
def test_each_replica_gets_its_gpus_and_its_share_of_them(build, monkeypatch, chosen, expected, shares):
    for module in (library_checks, replicas):
        monkeypatch.setattr(module, "cuda_gpus", lambda: [Gpu("sm_90", 80, "")] * 4)
    built = build()
    deployment = prepare(built.folder, model_lib=built.library, data_parallel_size=2)
    metadata = deployment.metadata.model_copy(update={"target": Target(device="cuda", arch="sm_90", machine="x86_64")})
    deployment = deployment.model_copy(
        update={"gpus": library_checks.choose_gpus(built.library, metadata, chosen, 2, 2)}
    )
    parts = replicas.split(deployment)
    assert ([part.gpus for part in parts], [part.engine_config.device_memory for part in parts]) == (expected, shares)
    assert replicas.shares_gpus(deployment) == bool(chosen)
    with pytest.raises(llmc.LlmcError, match=r"3 replicas of 2 shard\(s\) need CUDA devices"):
        library_checks.choose_gpus(built.library, metadata, (), 2, 3)


def test_sizes_that_cannot_be_are_refused_before_anything_is_built():
    refused("serve none --port 0 -dp 0", "from 1 to 64")
    refused("serve none --port 0 -dp 2 --device cuda:0,1,2", "3 GPUs", "2 replicas")
    refused("serve none --port 0 -dp 2 --hosts 2 --controller 127.0.0.1:9", "cannot span --hosts")
