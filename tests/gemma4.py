"""Tiny shapes of Gemma 4's kinds, and the layout of its releases."""

import torch

from tests import hybrids

LAYERS = ["sliding_attention", "full_attention"]
DENSE = {"layer_types": LAYERS, "sliding_window": 24, "head_dim": 32, "global_head_dim": 64}
DENSE |= {"tie_word_embeddings": True, "final_logit_softcapping": 8.0, "rms_norm_eps": 0.01}  # an eps that matters
K_EQ_V = DENSE | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
LARGE = K_EQ_V | {"hidden_size_per_layer_input": 0}
REAL_HEADS = {"head_dim": 256, "global_head_dim": 512}
EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 96}
SMALL = DENSE | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 512, "use_double_wide_mlp": True}
SMALL |= {"layer_types": ["sliding_attention", *LAYERS * 2], "num_hidden_layers": 5, "num_kv_shared_layers": 2}
UNIFIED = K_EQ_V | {
    "layer_types": LAYERS * 2,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 1,
    "attention_bias": True,
}


def as_released(model):
    """With towers, `global_head_dim`, and the weights that shared KV leaves unused."""
    model_type = model.config.model_type.removesuffix("_text")
    config, tensors = hybrids.with_tower(model, model_type, "model.language_model.", "model.embed_vision.pos_embedding")
    text, full = config["text_config"], model.config.per_layer_config["full_attention"]
    del text["per_layer_config"]
    text |= {"global_head_dim": full.head_dim, "num_global_key_value_heads": full.num_key_value_heads}
    for layer in range(text["num_hidden_layers"] - text["num_kv_shared_layers"], text["num_hidden_layers"]):
        for name in ("k_proj", "v_proj", "k_norm"):
            tensors[f"model.language_model.layers.{layer}.self_attn.{name}.weight"] = torch.ones(8)
    return config, tensors | {"model.audio_tower.output_proj.bias": torch.ones(8)}


# As in hybrids.py.
CASES = {
    "gemma4": ("gemma4_text", SMALL, as_released),
    "gemma4 with real heads": ("gemma4_text", K_EQ_V | SMALL | REAL_HEADS, as_released),
    "gemma4 with experts": ("gemma4_text", LARGE | EXPERTS, as_released),
    "gemma4_unified": ("gemma4_unified_text", K_EQ_V, as_released),
    "gemma4_unified with all keys": ("gemma4_unified_text", UNIFIED, None),
}
