"""What serving does for a dense model, it does for one with experts."""

import signal

import numpy as np
import pytest

from llmc import LLM
from llmc.runtime.messages.request import EngineRequest
from llmc.runtime.messages.step import SamplingParams
from tests import predictable
from tests.compiler.nn.test_experts import ODD, QWEN3
from tests.runtime.server.harness import Server
from tests.runtime.server.test_faults import undisturbed_streams
from tests.runtime.server.test_structure import FORMAT, check_trip


@pytest.fixture(scope="module")
def quantized(build):
    return build("q4f16_1", model_type="qwen2_moe", **ODD)


@pytest.fixture(scope="module")
def server(quantized):
    with Server(
        [quantized.folder, "--model-lib", quantized.library], "--overrides", "prefill_chunk_size=128"
    ) as server:
        yield server


def test_a_reused_prefix_gives_the_same_bits(server):
    first, second = (server.complete(list(range(50, 150)), logprobs=3, ignore_eos=True) for _ in range(2))
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in (first, second)] == [0, 96]
    assert first.choices == second.choices


def test_a_grammar_holds(server):
    check_trip(server.chat(response_format=FORMAT, temperature=1, seed=1).choices[0].message.content)


def test_streams_resume_after_the_engine_is_killed(server):
    with undisturbed_streams(server, rank=0, fault=signal.SIGKILL, at="decode"):
        pass


def test_cpu_logprobs_have_the_same_bits_alone_and_in_a_batch(quantized):
    random = np.random.default_rng(2)
    prompts = [random.integers(512, size=length).tolist() for length in (150, 1, 33, 70)]
    options = {"max_tokens": 12, "ignore_eos": True, "logprobs": 5, "temperature": 1, "seed": 7}
    settings = {"overrides": "prefill_chunk_size=48", "prefix_cache_mode": "disable"}
    with LLM(quantized.folder, model_lib=quantized.library, **settings) as llm:
        together = [output.logprobs for output in llm.generate(prompts, **options)]
        alone = [llm.generate(prompt, **options)[0].logprobs for prompt in prompts]
    assert together == alone and {len(logprobs) for logprobs in alone} == {12}


@pytest.mark.parametrize("mode", ["small_draft", "ngram", "medusa"])
def test_speculation_gives_the_tokens_of_plain_decoding(build, mode):
    """The model is its own draft, and the heads know nothing of it."""
    built, options = build(model_type="qwen3_moe", **QWEN3), {"overrides": "spec_draft_length=4"}
    if mode != "ngram":
        proposer = predictable.heads(build, "random") if mode == "medusa" else f"{built.folder},{built.library}"
        options["additional_models"] = proposer
    few = {"bias": ((5, 20.0), (6, 20.0), (7, 20.0))}  # so that n-grams come again
    work = [EngineRequest(n, range(3, 40 + n), 30, SamplingParams(top_logprobs=0), **few) for n in range(2)]
    with built.executor(speculative_mode=mode, **options) as executor:
        run = predictable.Run(executor, work)
        run.assert_equals(predictable.Run(executor, work, speculate=False))
    assert run.stats.drafted_tokens > 0 and (run.stats.accepted_tokens > 0 or mode == "medusa")
