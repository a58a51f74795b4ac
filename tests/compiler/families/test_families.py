"""Each family against transformers, whole and sharded, in float32 and in 4 bits."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from llmc.compiler.convert.weights import convert_weight
from llmc.compiler.families.registry import FAMILIES
from llmc.compiler.gen_config.config import gen_config
from llmc.config import ModelConfig
from llmc.runtime.engine.engine import Engine
from llmc.runtime.frontend.tokenizer import load_tokenizer
from llmc.runtime.messages.request import EngineRequest
from tests import foreign, gemma4, hybrids, latent, parity, pooled, tiny
from tests.conftest import Built

WINDOW = {"sliding_window": 24}
GEMMA = WINDOW | {"head_dim": 32, "query_pre_attn_scalar": 48, "tie_word_embeddings": True}
GEMMA3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
}
GLM = {"head_dim": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5, "partial_rotary_factor": 0.5}}
GRANITE = {"embedding_multiplier": 6.0, "attention_multiplier": 0.1, "residual_multiplier": 0.22, "logits_scaling": 3.0}
GRANITE |= {"rms_norm_eps": 0.05, "tie_word_embeddings": True}  # an eps that matters
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 96}
QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
GLM_EXPERTS = {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "n_shared_experts": 2}
GLM_EXPERTS |= {"moe_intermediate_size": 32, "routed_scaling_factor": 2.5, "use_qk_norm": True, "attention_bias": True}
# The transformers family, its config, and what writes it out in another layout.
CASES = {
    "llama": ("llama", {}, None),
    "mistral": ("mistral", WINDOW, None),
    "qwen2": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}, None),
    "qwen3": ("qwen3", {"head_dim": 32, "num_attention_heads": 6, "tie_word_embeddings": True}, None),
    "internlm2": ("llama", {"rope_theta": 1e6, "attention_bias": True}, foreign.as_internlm2),
    "chatglm": ("glm", GLM, foreign.as_chatglm),
    "glm4": ("glm4", GLM, None),
    "phi3": ("phi3", WINDOW, None),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 2.0}, None),
    "gemma3_text": ("gemma3_text", GEMMA | {"layer_types": list(GEMMA3_ROPE), "rope_parameters": GEMMA3_ROPE}, None),
    "granite": ("granite", GRANITE | {"mlp_bias": True}, None),
    "granitemoe": ("granitemoe", GRANITE | EXPERTS, None),
    "mixtral": ("mixtral", WINDOW | EXPERTS, None),
    "qwen2_moe": ("qwen2_moe", QWEN_EXPERTS | {"shared_expert_intermediate_size": 160, "mlp_only_layers": [0]}, None),
    "qwen3_moe": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}, None),
    "olmoe": ("olmoe", EXPERTS | {"clip_qkv": 2.0, "num_key_value_heads": 1}, None),
    "glm4_moe": ("glm4_moe", GLM_EXPERTS, None),
    "gpt_oss": ("gpt_oss", WINDOW | EXPERTS | {"head_dim": 32, "swiglu_limit": 1.5}, None),
    "gpt2": ("gpt2", {"tie_word_embeddings": True, "max_position_embeddings": 256}, None),
    "smollm3": ("smollm3", WINDOW | {"use_sliding_window": True, "no_rope_layers": [0, 1]}, None),
}
WITH_EXPERTS = [case for case, (_, shape, _) in CASES.items() if "num_experts_per_tok" in shape]
# `make test` runs the other families with experts on one shard, and these on two: they share out more than experts.
SHARDED = ("qwen2_moe", "olmoe", "glm4_moe")


def saved(case, folder, four_bits=False):
    model_type, shape, layout = CASES[case]
    model = tiny.tiny_model(model_type, **shape)
    if four_bits:
        foreign.snap_to_four_bits(model)
    config, tensors = layout(model) if layout else (model.config.to_dict(), foreign.state_of(model))
    return model, foreign.save(folder, config, tensors)


def same_conversion(first, second):
    configs = [gen_config(str(source), source / "out", "q0f32") for source in (first, second)]
    for source in (first, second):
        convert_weight(str(source), source / "out", "q0f32")
    weights = [(source / "out/weights.safetensors").read_bytes() for source in (first, second)]
    return configs[0].architecture == configs[1].architecture and weights[0] == weights[1]


def test_every_family_has_a_test():
    released = hybrids.CASES | gemma4.CASES | latent.CASES
    elsewhere = {name for case, (saved_as, *_) in released.items() for name in (case.split()[0], saved_as)}
    assert set(FAMILIES) == {*CASES, *elsewhere, *pooled.ENCODERS, "glm", "gemma3"}


def on_each_device(*values, soak):
    """`soak` takes the CPU's run out of `make test`."""
    marks = {"cpu": [pytest.mark.soak] * soak, "cuda": [pytest.mark.gpu]}
    return [pytest.param(*values, device, marks=marks[device]) for device in marks]


@pytest.mark.parametrize(
    ("case", "shards", "device"),
    [
        each
        for case in CASES
        for shards in (1, 2)
        for each in on_each_device(case, shards, soak=case in WITH_EXPERTS and shards != 1 + (case in SHARDED))
    ]
    + on_each_device("smollm3", 3, soak=True),
)
def test_float32_logits_match(build, tmp_path, case, shards, device):
    model, checkpoint = saved(case, tmp_path / case)
    with foreign.built_from(build, checkpoint, "q0f32", device=device, shards=shards).executor() as executor:
        assert parity.largest_error(executor, model) < 1e-3


@pytest.mark.parametrize(
    ("case", "device"), [each for case in CASES for each in on_each_device(case, soak=case in WITH_EXPERTS)]
)
def test_four_bits_match_on_two_shards(build, tmp_path, case, device):
    model, checkpoint = saved(case, tmp_path / case, four_bits=True)
    built = foreign.built_from(build, checkpoint, "q4f16_1", device=device, shards=2, embedding_bits=4)
    with built.executor() as executor:
        parity.assert_as_close_as_rounding_allows(executor, model, "float16", device == "cpu")


@pytest.mark.parametrize("case", WITH_EXPERTS)
def test_experts_as_their_makers_store_them_convert_as_those_in_memory_do(tmp_path, case):
    """Most makers have a tensor for each expert, and transformers has one for all."""
    model, in_memory = saved(case, tmp_path / "memory")
    model.save_pretrained(tmp_path / "makers")
    names = [set(load_file(folder / "model.safetensors")) for folder in (in_memory, tmp_path / "makers")]
    assert (names[0] != names[1] or case == "gpt_oss") and same_conversion(in_memory, tmp_path / "makers")


def test_glm_in_the_layout_of_transformers_converts_as_the_makers_does(tmp_path):
    model, makers = saved("chatglm", tmp_path / "makers")
    assert same_conversion(makers, foreign.save(tmp_path / "glm", model.config.to_dict(), foreign.state_of(model)))


def test_gemma3_with_a_vision_tower_and_older_keys_converts_as_its_text_model_does(tmp_path, caplog):
    model, text_only = saved("gemma3_text", tmp_path / "text")
    text = tiny.SHAPE | GEMMA | {"sliding_window_pattern": 2, "rope_local_base_freq": 100}
    config = {"model_type": "gemma3", "text_config": text | {"rope_scaling": {"rope_type": "linear", "factor": 8}}}
    tensors = {f"language_model.{name}": tensor for name, tensor in foreign.state_of(model).items()}
    tensors["vision_tower.vision_model.post_layernorm.weight"] = torch.ones(8)
    whole = foreign.save(tmp_path / "whole", config | {"vision_config": {"hidden_size": 8}}, tensors)
    assert same_conversion(text_only, whole) and ModelConfig.load(whole / "out").vision_left_out
    assert caplog.text.count("llmc does not run this checkpoint's vision tower") == 1


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.soak)]
)
def test_real_weights_match(build, tmp_path, name):
    """`make test` has SmolLM2 in test_real_model.py."""
    convert_weight(name, tmp_path, "q0f32")
    gen_config(name, tmp_path, "q0f32")
    reference, tokens = tiny.reference(name), transformers.AutoTokenizer.from_pretrained(name).encode(tiny.TEXT)
    assert load_tokenizer(tmp_path).encode(tiny.TEXT, add_special_tokens=True) == tokens
    with Built(None, tmp_path, build.library(tmp_path), "cpu").executor() as executor:
        assert parity.largest_error(executor, reference, texts=[tokens[start:] for start in (0, 9, 40, 60)]) < 1e-3
        assert Engine(executor).generate([EngineRequest(0, tokens[:12], 6)])[0] == parity.greedy(
            reference, tokens[:12], 6
        )
    (tmp_path / "weights.safetensors").unlink()
