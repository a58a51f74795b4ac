"""Layers of experts against transformers: their routers, schemes and shards."""

import numpy as np
import pytest
import torch

from llmc.config import ModelConfig
from tests import foreign, parity, tiny
from tests.compiler.families.test_families import CASES, on_each_device, saved

QWEN3 = CASES["qwen3_moe"][1]  # 8 experts, 96 wide, and 2 to a token
ODD = {"hidden_size": 72, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 32, "num_experts": 5}
ODD |= {"num_experts_per_tok": 3, "moe_intermediate_size": 100, "shared_expert_intermediate_size": 40}


@pytest.mark.parametrize("device", parity.DEVICES)
@pytest.mark.parametrize("normalized", [False, True])
def test_the_chosen_experts_weights_are_normalized_only_if_the_config_says_so(build, device, normalized):
    built = build(model_type="qwen3_moe", device=device, **QWEN3 | {"norm_topk_prob": normalized})
    with built.executor() as executor:
        assert parity.largest_error(executor, tiny.reference(built.checkpoint)) < 1e-3


def leaning(offsets):
    """A model whose routers add about this much to each expert's logit. They have no bias, so one input is made one."""
    model = tiny.tiny_model("qwen3_moe", **QWEN3)
    with torch.no_grad():
        model.model.embed_tokens.weight.mul_(12.0)[:, 0] = 12.0
        for router in parity.routers(model):
            router.weight[:, 0] = torch.tensor(offsets) / 8
    return model


def watch(model):
    """Gives lists that collect every router's logits and choices."""
    logits, chosen = [], []
    for router in parity.routers(model):
        router.register_forward_hook(lambda _, __, out: logits.append(out[0]) or chosen.append(out[2]))
    return logits, chosen


@pytest.mark.parametrize("device", parity.DEVICES)
def test_logits_that_are_all_below_zero_choose_as_in_transformers(build, tmp_path, device):
    model = leaning([-10.0] * 8)
    logits, chosen = watch(model)
    checkpoint = foreign.save(tmp_path / "in", model.config.to_dict(), foreign.state_of(model))
    with foreign.built_from(build, checkpoint, "q0f32", device=device).executor() as executor:
        assert parity.largest_error(executor, model) < 1e-3
    assert torch.cat(logits).max() < 0 and len(torch.cat(chosen).unique()) == 8


@pytest.mark.parametrize("device", parity.DEVICES)
def test_a_full_chunk_and_padded_batches_in_which_every_token_picks_the_same_experts(build, tmp_path, device):
    model = leaning([0, 0, 0, 9.0, 0, 0, 0, 9.0])
    _, chosen = watch(model)
    checkpoint = foreign.save(tmp_path / "in", model.config.to_dict(), foreign.state_of(model))
    with foreign.built_from(build, checkpoint, "q0f32", device=device).executor() as executor:
        schedule = [(executor.limits.prefill_chunk_size, 0, 0), (1, 5, 9), (1, 1, 1)]
        assert parity.largest_error(executor, model, schedule=schedule) < 1e-3
    assert torch.cat(chosen).unique().tolist() == [3, 7]


@pytest.mark.parametrize(
    ("case", "shards", "device"),
    [
        each
        for case in ("gpt_oss", "glm4_moe", "olmoe")
        for shards in (3, 4)
        for each in on_each_device(case, shards, soak=(case, shards) != ("gpt_oss", 3))
    ],
)
def test_shards_that_divide_neither_the_experts_nor_their_width(build, tmp_path, case, shards, device):
    """The test of the families has two."""
    model, checkpoint = saved(case, tmp_path / case)
    with foreign.built_from(build, checkpoint, "q0f32", device=device, shards=shards).executor() as executor:
        assert parity.largest_error(executor, model) < 1e-3


@pytest.mark.parametrize("device", parity.DEVICES)
def test_four_bit_experts_96_wide_give_the_logprobs_of_one_shard_on_two_and_four(build, device):
    variants = ({"shards": shards} for shards in (1, 2, 4))
    builds = build.several(*variants, quantization="q4f32_1", model_type="qwen3_moe", device=device, **QWEN3)
    reference, logprobs = tiny.reference(builds[0].checkpoint), []
    texts = np.random.default_rng(0).integers(512, size=(4, 80)).tolist()
    for built in builds:
        with built.executor() as executor:
            logprobs.append(torch.tensor(parity.compare(executor, reference, texts=texts)[0]).log_softmax(1))
    for sharded in logprobs[1:]:
        errors = (sharded - logprobs[0]).abs().amax(1)
        # The sums differ in their last bit, which on the CPU now and then rounds an 8-bit activation the other way.
        assert errors.max() < 1e-3 if device == "cuda" else errors.max() < 0.2 and errors.min() < 1e-4


@pytest.mark.parametrize(
    ("scheme", "device"),
    [
        each
        for scheme in ("q4f16_1", "q4bf16_1", "q4f32_1", "q8f16_1", "q0f16", "q0bf16")
        for each in on_each_device(scheme, soak=scheme != "q4f16_1")
    ],
)
def test_every_scheme_matches_its_own_stored_weights_at_odd_sizes(build, scheme, device):
    built = build(scheme, model_type="qwen2_moe", device=device, **ODD)
    reference, format = tiny.reference(built.checkpoint, built.folder), ModelConfig.load(built.folder).quantization
    with built.executor() as executor:
        parity.assert_as_close_as_rounding_allows(executor, reference, format.dtype, device == "cpu" and format.bits)
    weights = tiny.load_file(built.folder / "weights.safetensors")
    assert "layers.0.router.weight" in weights and ("layers.0.experts.up.codes" in weights) == bool(format.bits)
