"""Tiny shapes of the families with recurrent layers, and the layouts that their makers release them in."""

import torch

from tests import foreign

DELTA_NET = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "num_hidden_layers": 3}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "head_dim": 32}
DELTA_NET |= {"linear_key_head_dim": 32, "linear_value_head_dim": 64}
DELTA_NET["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
M_ROPE = {"rope_parameters": DELTA_NET["rope_parameters"] | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}}
QWEN3_5 = DELTA_NET | M_ROPE
REAL_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
QWEN_EXPERTS |= {"shared_expert_intermediate_size": 64}

NEMOTRON = {"layers_block_type": ["linear_attention", "moe", "full_attention", "linear_attention", "mlp"]}
NEMOTRON |= {"mamba_num_heads": 8, "mamba_head_dim": 64, "n_groups": 4, "ssm_state_size": 128, "head_dim": 128}
NEMOTRON |= {"n_routed_experts": 8, "moe_intermediate_size": 96, "moe_shared_expert_intermediate_size": 64}
NEMOTRON |= {"routed_scaling_factor": 2.5, "num_hidden_layers": 5, "chunk_size": 16}

GRANITE = {"layer_types": ["linear_attention", "full_attention"], "mamba_n_heads": 4, "mamba_d_state": 128}
GRANITE |= {
    "embedding_multiplier": 6.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.22,
    "logits_scaling": 3.0,
}
GRANITE |= {"shared_intermediate_size": 64, "intermediate_size": 96, "tie_word_embeddings": True, "rms_norm_eps": 0.05}
GRANITE |= {"mamba_chunk_size": 16}
DENSE_GRANITE = GRANITE | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"}
DENSE_GRANITE |= {"mamba_proj_bias": True, "mamba_conv_bias": False, "time_step_limit": [0.4, 1.0], "mamba_n_groups": 2}

LFM2 = {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3, "block_multiple_of": 96}
LFM2 |= {"conv_bias": True, "tie_word_embeddings": True}


def with_tower(model, model_type, prefix, tower):
    """A text model inside one that also sees. `prefix` replaces `model.` in its names."""
    text, tensors = model.config.to_dict(), foreign.state_of(model)
    config = {"model_type": model_type, "tie_word_embeddings": text.pop("tie_word_embeddings")}
    config |= {"text_config": text, "vision_config": {"hidden_size": 8}}
    head = "language_model.lm_head" if prefix == "language_model.model." else "lm_head"
    return config, foreign.renamed(tensors, {"model.": prefix, "lm_head": head}) | {tower: torch.ones(8)}


def as_qwen3_5(model):
    model_type = model.config.model_type.removesuffix("_text")
    config, tensors = with_tower(model, model_type, "model.language_model.", "model.visual.merger.norm.weight")
    return config, tensors | {"mtp.fc.weight": torch.ones(8, 16), "mtp.layers.0.input_layernorm.weight": torch.ones(8)}


def as_mistral3(model):
    return with_tower(model, "mistral3", "language_model.model.", "vision_tower.ln_pre.weight")


def as_nemotron(model):
    """A pattern of letters, `backbone.`, and a tensor for each expert."""
    config, tensors = model.config.to_dict(), foreign.renamed(foreign.state_of(model), {"model.": "backbone."})
    del config["layers_block_type"]
    for name in [name for name in tensors if ".mixer.experts." in name]:
        module, _, matrix = name.rpartition(".")
        tensors |= {f"{module}.{expert}.{matrix}.weight": one for expert, one in enumerate(tensors.pop(name))}
    pattern = model.config.hybrid_override_pattern
    return config | {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern), "rope_theta": 1e4}, tensors


def as_granite(model):
    config = model.config.to_dict() | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}
    names = {"experts.gate_up_proj": "input_linear.weight", "experts.down_proj": "output_linear.weight"}
    return config, foreign.renamed(foreign.state_of(model), names | {"router.": "router.layer."})


def as_lfm2(model):
    config = model.config.to_dict() | {"full_attn_idxs": [1], "block_ff_dim": model.config.intermediate_size}
    del config["layer_types"], config["intermediate_size"]
    return config, foreign.state_of(model)


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 32}
MINISTRAL = {
    "head_dim": 32,
    "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0},
}
OLMO = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
OLMO["rope_parameters"] = {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}

# The transformers family, its config, and what writes it out as it is released.
CASES = {
    "qwen3_5": ("qwen3_5_text", QWEN3_5, as_qwen3_5),
    "qwen3_5 with real heads": ("qwen3_5_text", QWEN3_5 | REAL_HEADS | {"tie_word_embeddings": True}, as_qwen3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN3_5 | QWEN_EXPERTS | {"shared_expert_intermediate_size": 96}, as_qwen3_5),
    "qwen3_next": ("qwen3_next", DELTA_NET | QWEN_EXPERTS | {"mlp_only_layers": [1], "attention_bias": True}, None),
    "nemotron_h": ("nemotron_h", NEMOTRON, as_nemotron),
    "granitemoehybrid": ("granitemoehybrid", GRANITE, as_granite),
    "granitemoehybrid without experts": ("granitemoehybrid", DENSE_GRANITE, None),
    "lfm2": ("lfm2", LFM2, as_lfm2),
    "mistral3": ("ministral3", MINISTRAL, as_mistral3),
    "olmo3": ("olmo3", OLMO, None),
}
