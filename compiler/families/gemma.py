"""Gemma 2, and Gemma 3's text model: norms on both sides of each block, and windows in most layers."""

from dataclasses import replace
from typing import Any

from llmc.architecture import Architecture
from llmc.compiler.families import llama
from llmc.compiler.families.family import Family
from llmc.compiler.families.rope import read_rope
from llmc.compiler.families.settings import Settings

_WEIGHTS = replace(
    llama.WEIGHTS,
    layer={
        **llama.WEIGHTS.layer,
        "attention_post_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_post_norm": "post_feedforward_layernorm",
    },
    prefixes=("model.", "language_model.model.", "model.language_model.", "language_model.", ""),
    foreign=("vision_tower.", "multi_modal_projector."),
    norm_offset=1.0,
)
# Gemma 3's configs with a vision tower leave out every key that has its default.
_DEFAULTS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096}
_DEFAULTS |= {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "tie_word_embeddings": True}


def _read(config: Settings, context: int, period: int, **differences: Any) -> Architecture:
    """Every `period`th layer sees the whole context."""
    config.choice("use_bidirectional_attention", False)
    bias = config.flag("attention_bias", False)
    return llama.read_llama_like(
        config,
        context,
        activation=llama.ACTIVATIONS[config.choice("hidden_activation", "gelu_pytorch_tanh", "gelu_new", "silu")],
        embedding_scale=config.count("hidden_size") ** 0.5,
        post_norms=True,
        qkv_bias=bias,
        out_bias=bias,
        windows=llama.read_windows(config, lambda layer: (layer + 1) % period != 0),
        attention_scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        logit_softcap=config.number("final_logit_softcapping", 0),
        **differences,
    )


def _read_gemma2(config: Settings, context: int) -> Architecture:
    return _read(config, context, 2, attention_softcap=config.number("attn_logit_softcapping", 0))


def _read_gemma3(config: Settings, context: int) -> Architecture:
    config.choice("attn_logit_softcapping", None)
    by_layer, head_dim = config.section("rope_parameters"), llama.head_dim(config)
    full = by_layer.section("full_attention")
    if "rope_scaling" in config:
        full = config.section("rope_scaling").with_defaults(**full.values)
    local = by_layer.section("sliding_attention").with_defaults(rope_theta=config.number("rope_local_base_freq", 1e4))
    return _read(
        config,
        context,
        config.count("sliding_window_pattern", 6),
        qk_norm=True,
        rope=read_rope(config, head_dim, context, full),
        window_rope=read_rope(config, head_dim, context, local),
    )


GEMMA2 = Family(
    _read_gemma2,
    _WEIGHTS,
    _DEFAULTS | {"max_position_embeddings": 8192, "attn_logit_softcapping": 50, "final_logit_softcapping": 30},
)
GEMMA3 = Family(
    _read_gemma3, _WEIGHTS, _DEFAULTS | {"max_position_embeddings": 131072, "vocab_size": 262208, "rope_theta": 1000000}
)
