"""Gemma 2, and Gemma 3's text model: norms on both sides of each block, and windows in most layers."""

from dataclasses import replace
from typing import Any

from llmc.architecture import Architecture, LayerSpec
from llmc.compiler.families import llama
from llmc.compiler.families.family import VISION_TOWER, Family
from llmc.compiler.families.rope import read_rope
from llmc.compiler.families.settings import Settings
from llmc.rope import Rope

WEIGHTS = replace(
    llama.WEIGHTS,
    layer={
        **llama.WEIGHTS.layer,
        "attention_post_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_post_norm": "post_feedforward_layernorm",
    },
    prefixes=("model.", "language_model.model.", "model.language_model.", "language_model.", ""),
    left_out=dict.fromkeys(("vision_tower.", "multi_modal_projector."), VISION_TOWER),
    norm_offset=1.0,
)
# Gemma 3's configs with a vision tower leave out every key that has its default.
DEFAULTS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096}
DEFAULTS |= {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "tie_word_embeddings": True}


def _read(
    config: Settings, context: int, period: int, full_rope: Rope, window_rope: Rope, **attention: Any
) -> Architecture:
    """Every `period`th layer sees the whole context. `attention` holds fields of Attention."""
    config.choice("use_bidirectional_attention", False)
    bias, scale = config.flag("attention_bias", False), config.number("query_pre_attn_scalar", 256) ** -0.5
    activation = llama.ACTIVATIONS[config.choice("hidden_activation", "gelu_pytorch_tanh", "gelu_new", "silu")]
    mlp, layers = llama.read_mlp(config, activation=activation), []
    attention |= {"qkv_bias": bias, "out_bias": bias, "scale": scale}
    for window in llama.read_windows(config, lambda layer: (layer + 1) % period != 0):
        mixer = llama.read_attention(
            config, context, window=window, rope=window_rope if window else full_rope, **attention
        )
        layers.append(LayerSpec(mixer=mixer, feed_forward=mlp, post_norms=True))
    return llama.read_decoder(
        config,
        layers,
        embedding_scale=config.count("hidden_size") ** 0.5,
        logit_softcap=config.number("final_logit_softcapping", 0),
    )


def _read_gemma2(config: Settings, context: int) -> Architecture:
    rope = read_rope(config, llama.head_dim(config), context)
    return _read(config, context, 2, rope, rope, softcap=config.number("attn_logit_softcapping", 0))


def _read_gemma3(config: Settings, context: int) -> Architecture:
    config.choice("attn_logit_softcapping", None)
    by_layer, head_dim = config.section("rope_parameters"), llama.head_dim(config)
    full = by_layer.section("full_attention")
    if "rope_scaling" in config:
        full = config.section("rope_scaling").with_defaults(**full.values)
    local = by_layer.section("sliding_attention").with_defaults(rope_theta=config.number("rope_local_base_freq", 1e4))
    full_rope, window_rope = (read_rope(config, head_dim, context, section) for section in (full, local))
    return _read(config, context, config.count("sliding_window_pattern", 6), full_rope, window_rope, qk_norm=True)


GEMMA2 = Family(
    _read_gemma2,
    WEIGHTS,
    DEFAULTS | {"max_position_embeddings": 8192, "attn_logit_softcapping": 50, "final_logit_softcapping": 30},
)
GEMMA3 = Family(
    _read_gemma3, WEIGHTS, DEFAULTS | {"max_position_embeddings": 131072, "vocab_size": 262208, "rope_theta": 1000000}
)
