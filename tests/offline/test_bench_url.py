"""`llmc bench --url`: what it sends, reports and refuses. No figure is held to a speed."""

import json
import socket

import pytest

from llmc.offline.bench_http import Stream, summarize
from llmc.offline.workloads import WORKLOADS
from tests.commands import llmc, refused
from tests.runtime import scripted
from tests.runtime.server.scripted_server import ScriptedServer

SMALL = "--vocab-size 512 --prompt-tokens 40 --new-tokens 20 --rounds 2"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ScriptedServer(scripted.text_model(tmp_path_factory.mktemp("bench"))) as server:
        yield server


def test_every_request_is_streamed_to_its_end_and_none_is_cached(server):
    before = server.metrics()
    summary = json.loads(llmc(f"bench --url {server.url}/v1/ --batch-sizes 3 {SMALL} --json").stdout)
    result, counted = (
        summary["results"]["batch 3"],
        {key: value - before.get(key, 0) for key, value in server.metrics().items()},
    )
    assert summary["model"] == "tiny" and result["tokens_per_second"] > 0
    assert 0 < result["first_token_ms"]["p50"] <= result["first_token_ms"]["p90"] <= result["first_token_ms"]["p99"]
    # A warm-up of 16 tokens, and two rounds.
    assert (counted["prompt_tokens_total"], counted["generated_tokens_total"]) == (3 * 3 * 40, 3 * (16 + 2 * 20))
    assert counted["cached_tokens_total"] == 0


def test_rates_and_percentiles_follow_from_the_times():
    fast, slow = Stream(0.0, [0.1, 0.2, 0.3], 3), Stream(1.0, [1.5, 2.0], 5)  # a chunk may hold several tokens
    summary = summarize([[fast, slow]])
    assert summary["tokens_per_second"] == 4
    assert summary["first_token_ms"] == pytest.approx({"p50": 300, "p90": 460, "p99": 496})
    assert summary["per_token_ms"]["p50"] == pytest.approx((100 + 125) / 2)
    assert summary["pause_ms"]["p50"] == pytest.approx(100)


def test_the_chat_workload_is_the_same_for_everyone():
    prompts, answers = zip(*WORKLOADS["chat"].lengths, strict=True)
    assert (len(prompts), sum(prompts), sum(answers)) == (640, 432295, 149148)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--workloads long --vocab-size 512", ["answered 400", "15000 tokens"]),
        ("--batch-sizes 1 --vocab-size 512 --prompt-tokens 4090", ["had 6 tokens", "16 were asked for"]),
        ("--device cuda", ["--device is for a model"]),
        ("--workloads one --new-tokens 5", ["--new-tokens is fixed by --workloads"]),
    ],
)
def test_a_run_that_would_measure_something_else_is_refused(server, flags, words):
    refused(f"bench --url {server.url} {flags}", *words)


def test_a_missing_server_or_address_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        refused(f"bench --url http://127.0.0.1:{closed.getsockname()[1]}", "cannot talk to http://127.0.0.1")
    refused("bench --url 127.0.0.1:8000", "such as http://")
    refused("bench model --workloads one", "--workloads needs --url")
