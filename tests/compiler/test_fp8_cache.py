"""`kv_cache_dtype=fp8`, from the command line to the logits."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from llmc import LLM
from llmc.errors import LlmcError
from llmc.runtime.deploy.deployment import prepare
from tests import parity, tiny
from tests.commands import llmc, refused
from tests.conftest import Built
from tests.quantization.test_eval import log_probabilities, windows_of

LLAMA = Path(__file__).parents[2] / "benchmarks/llama-3-8b"


def with_fp8_cache(build, built, shards=1):
    device = built.device.partition(":")[0]
    library = build.library(built.folder, device, tensor_parallel_shards=shards, kv_cache_dtype="fp8")
    return built._replace(library=library, device=device if device == "cpu" else "cuda:" + ",".join("0" * shards))


def round_the_cache(model, monkeypatch):
    """From here on, transformers attends to keys and values that are rounded to E4M3."""
    module = sys.modules[type(model).__module__]
    attend = module.eager_attention_forward

    def rounded(layer, query, key, value, *arguments, **options):
        return attend(layer, query, *(x.to(torch.float8_e4m3fn).float() for x in (key, value)), *arguments, **options)

    monkeypatch.setattr(module, "eager_attention_forward", rounded)


@pytest.mark.parametrize("device", parity.DEVICES)
@pytest.mark.parametrize(
    ("shape", "shards"), [({}, 1), ({"model_type": "mistral", "sliding_window": 24}, 2)], ids=["full", "window"]
)
def test_logits_match_transformers_with_a_rounded_cache(build, monkeypatch, device, shape, shards):
    unbuilt = Built(build.checkpoint(**shape), build.converted("q0f32", **shape), None, device)
    built = with_fp8_cache(build, unbuilt, shards)
    reference = tiny.reference(built.checkpoint)
    with built.executor() as executor:
        _, exact = parity.compare(executor, reference)
        round_the_cache(reference, monkeypatch)
        ours, rounded = parity.compare(executor, reference)
    # A key that is near a tie may round the other way, which moves later tokens by a little of what all rounding does.
    assert parity.token_errors(ours, rounded).mean() < 0.05 * parity.token_errors(exact, rounded).mean()


def test_cpu_logprobs_have_the_same_bits_alone_and_in_a_batch_with_drafts(build):
    built, random = with_fp8_cache(build, build()), np.random.default_rng(2)
    prompts = [random.integers(512, size=length).tolist() * 2 for length in (75, 1, 16, 35)]
    options = {"max_tokens": 12, "ignore_eos": True, "logprobs": 5, "temperature": 0}
    with LLM(built.folder, model_lib=built.library, overrides="kv_cache_dtype=fp8") as llm:
        alone = [llm.generate(prompt, **options)[0].logprobs for prompt in prompts]
    settings = {"overrides": "prefill_chunk_size=48;spec_draft_length=3", "speculative_mode": "ngram"}
    with LLM(built.folder, model_lib=built.library, **settings) as llm:
        assert [output.logprobs for output in llm.generate(prompts, **options)] == alone


@pytest.mark.soak
def test_eval_gives_the_divergence_of_transformers_with_a_rounded_cache(build, monkeypatch, tmp_path):
    built, text = build(), tmp_path / "text.txt"
    text.write_text(tiny.TEXT, encoding="utf-8")
    line = f"eval {built.folder} --text {text} --reference {built.folder} --device cpu --windows 3 --window-size 50"
    report = json.loads(llmc(f"{line} --overrides kv_cache_dtype=fp8 --json").stdout)
    model, windows = tiny.reference(built.checkpoint), windows_of(built.checkpoint, 3, 50)
    exact = log_probabilities(model, windows)
    round_the_cache(model, monkeypatch)
    divergences = (exact.exp() * (exact - log_probabilities(model, windows))).sum(2)
    assert report["kl"] == pytest.approx(divergences.mean().item(), rel=0.05)
    refused(f"{line} --overrides max_num_sequence=2", "max_num_sequence", "kv_cache_dtype")


def test_the_plan_has_twice_the_tokens():
    line = f"plan {LLAMA} --quantization q4f16_1 --device-memory 24GiB --mode server --json --overrides"
    usual, fp8 = (json.loads(llmc(f"{line} kv_cache_dtype={dtype}").stdout) for dtype in ("auto", "fp8"))
    assert (usual["kv_cache_dtype"], fp8["kv_cache_dtype"]) == ("float16", "float8_e4m3fn")
    assert (usual["kv_bytes_per_token"], fp8["kv_bytes_per_token"]) == (128 << 10, 64 << 10)
    assert fp8["kv_cache_tokens"] >= 2 * usual["kv_cache_tokens"]


def test_a_library_with_the_other_cache_is_refused(build):
    usual = build()
    for built, wanted in ((usual, "fp8"), (with_fp8_cache(build, usual), "auto")):
        with pytest.raises(LlmcError, match=f'kv_cache_dtype "[a-z8]+" vs "{wanted}"'):
            prepare(built.folder, model_lib=built.library, overrides={"kv_cache_dtype": wanted})


@pytest.mark.parametrize("dtype", ["fp8_e5m2", "int8", "8", ""])
def test_other_cache_dtypes_are_refused(dtype):
    refused(f"plan {LLAMA} --overrides kv_cache_dtype={dtype}", "kv_cache_dtype", "fp8", repr(dtype))
