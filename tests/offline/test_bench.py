"""`llmc bench`: what it reports and refuses. No figure is held to a speed."""

import json

import pytest

from tests.commands import llmc, refused


@pytest.fixture
def bench(build):
    built = build()
    return f"bench {built.folder} --model-lib {built.library} --device cpu --prompt-tokens 16 --new-tokens 4 --rounds 1"


def test_each_batch_size_gets_rates_latencies_and_a_profile(bench):
    summary = json.loads(llmc(f"{bench} --batch-sizes 1,3 --random-weights --profile --json").stdout)
    assert [result["batch"] for result in summary["results"]] == [1, 3]
    for result in summary["results"]:
        assert result["prefill_tokens_per_second"] > 0 and result["tokens_per_step"] == 1
        assert 0 < result["first_token_ms"] <= result["first_token_p99_ms"]
        assert 0 < result["per_token_ms"] <= result["per_token_p99_ms"]
        read = result["bytes_per_step"] * result["decode_tokens_per_second"] / result["batch"]
        assert 0 < result["bandwidth_share"] == pytest.approx(read / summary["bandwidth_bytes_per_second"])
        for phase in ("prefill", "decode"):
            assert {"attention", "sample", "linear 256 to 128"} <= set(result["profile_ms"][phase])
    one, three = (result["bytes_per_step"] for result in summary["results"])
    assert three - one == 2 * 18 * (2 * 2 * 2 * 32 * 4)  # two more sequences, midway, in a float32 cache


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("max_total_seq_length=112", "needs a cache of 128 tokens, not 112"),
        ("max_num_sequence=3", "takes 3 sequences"),
        ("prefill_chunk_size=2", "takes 2 sequences"),
        ("context_window_size=19", "context window of 19"),
    ],
)
def test_a_batch_that_cannot_run_at_once_is_refused(bench, overrides, words):
    refused(f"{bench} --batch-sizes 1,4 --profile --overrides {overrides}", words)
