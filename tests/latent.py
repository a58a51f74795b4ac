"""Tiny shapes of the families with latent attention, and the layout of their releases."""

import torch

from tests import foreign

SHAPE = {"num_key_value_heads": 4, "q_lora_rank": 96, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 96}
SHAPE |= {"qk_rope_head_dim": 32, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
SHAPE |= {"rms_norm_eps": 0.05}  # which the inner norms must not take
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 32}
DEEPSEEK = SHAPE | {"first_k_dense_replace": 1, "n_group": 4, "topk_group": 2}
DEEPSEEK |= {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}
REAL_HEADS = {"kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256}
REAL_HEADS |= {"num_attention_heads": 5, "num_key_value_heads": 5}
VARIED = {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}


def as_released(model):
    """A tensor for each expert, a layer for MTP after the last, and the RoPE keys of transformers 4."""
    config, tensors = model.config.to_dict(), foreign.one_by_one(foreign.state_of(model))
    for key in ("rope_interleave", "mlp_layer_types", "head_dim", "qk_head_dim"):
        config.pop(key, None)
    rope = dict(config.pop("rope_parameters"))
    config |= {"rope_theta": rope.pop("rope_theta"), "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    config["rope_scaling"] = {"type": rope.pop("rope_type"), **rope} if "factor" in rope else None
    mtp = f"model.layers.{config['num_hidden_layers']}"
    return config, tensors | {f"{mtp}.{name}.weight": torch.ones(8) for name in ("eh_proj", "self_attn.kv_b_proj")}


# As in hybrids.py.
CASES = {
    "deepseek_v3": ("deepseek_v3", DEEPSEEK, as_released),
    "deepseek_v3 with plain queries": ("deepseek_v3", DEEPSEEK | VARIED, None),
    "glm4_moe_lite": ("glm4_moe_lite", SHAPE | REAL_HEADS, as_released),
}
