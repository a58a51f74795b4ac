"""The compiled Llama against transformers, on each device."""

from array import array

import numpy as np
import pytest

from llmc import LLM
from llmc.config import ModelConfig
from llmc.runtime.engine.engine import Engine
from llmc.runtime.messages.request import EngineRequest
from llmc.runtime.messages.step import SamplingParams, Span
from tests import parity, tiny

on_each_device = pytest.mark.parametrize("device", parity.DEVICES)
ODD = {"hidden_size": 72, "intermediate_size": 100, "vocab_size": 515, "num_attention_heads": 3}
ODD |= {"num_key_value_heads": 1, "head_dim": 32, "attention_bias": True, "mlp_bias": True}
SHAPES = {"plain": {}, "tied": {"tie_word_embeddings": True, "head_dim": 64}, "odd sizes and biases": ODD}


@on_each_device
@pytest.mark.parametrize("shape", SHAPES)
def test_float32_logits_match(build, device, shape):
    built = build(device=device, **SHAPES[shape])
    with built.executor() as executor:
        assert parity.largest_error(executor, tiny.reference(built.checkpoint)) < 1e-3


@on_each_device
def test_float32_greedy_text_matches_in_a_batch_with_chunked_prompts(build, device):
    built = build(device=device)
    reference, random = tiny.reference(built.checkpoint), np.random.default_rng(1)
    prompts = [random.integers(512, size=length).tolist() for length in (1, 16, 45, 130, 7)]
    with built.executor(overrides="prefill_chunk_size=32") as executor:
        outputs = Engine(executor).generate(EngineRequest(number, prompt, 20) for number, prompt in enumerate(prompts))
    assert list(outputs.values()) == [parity.greedy(reference, prompt, 20) for prompt in prompts]


@on_each_device
@pytest.mark.parametrize("scheme", ["q4f16_1", "q4bf16_1", "q4f32_1", "q0f16", "q0bf16"])
@pytest.mark.parametrize("shape", ["tied", "odd sizes and biases"])
def test_every_scheme_matches_its_own_stored_weights(build, device, scheme, shape):
    built = build(scheme, device=device, **SHAPES[shape])
    reference, dtype = tiny.reference(built.checkpoint, built.folder), ModelConfig.load(built.folder).quantization.dtype
    with built.executor() as executor:
        parity.assert_as_close_as_rounding_allows(executor, reference, dtype, device == "cpu" and "q4" in scheme)


@on_each_device
def test_each_token_of_a_tree_sees_its_ancestors_alone(build, device):
    built = build(device=device)
    reference, prompt = tiny.reference(built.checkpoint), list(range(100, 127))
    tree, parents = [5, 6, 7, 8, 9, 10, 11], [-1, 0, 0, 1, 2, 4, -1]

    def path(node):
        return [*path(parents[node]), tree[node]] if node >= 0 else prompt

    pages = array("i", [3, 1, 2])
    with built.executor() as executor:
        executor.logits([Span(0, prompt, 0, pages, SamplingParams())])
        logits = executor.logits([Span(0, tree, len(prompt), pages, SamplingParams(), targets=tree, parents=parents)])
    expected = [tiny.reference_logits(reference, path(node))[-1] for node in range(len(tree))]
    np.testing.assert_allclose(logits, expected, atol=1e-3)


def test_cpu_logprobs_have_the_same_bits_alone_and_in_a_batch(build):
    built, random = build("q4f16_1", **SHAPES["tied"]), np.random.default_rng(2)
    prompts = [random.integers(512, size=length).tolist() for length in (150, 1, 33, 70)]
    options = {"max_tokens": 12, "ignore_eos": True, "logprobs": 5, "temperature": 1, "seed": 7}
    settings = {"overrides": "prefill_chunk_size=48", "prefix_cache_mode": "disable"}
    with LLM(built.folder, model_lib=built.library, **settings) as llm:
        together = [output.logprobs for output in llm.generate(prompts, **options)]
        alone = [llm.generate(prompt, **options)[0].logprobs for prompt in prompts]
    assert together == alone and {len(logprobs) for logprobs in alone} == {12}
