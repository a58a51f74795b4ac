"""Qwen3.5 and Qwen3-Next: Gated DeltaNet in most layers, and attention with a gate on its output in the rest."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from llmc.abi import CONV_TAPS
from llmc.architecture import Architecture, Attention, FeedForward, LayerSpec
from llmc.compiler.families import experts, llama, qwen_moe, recurrent
from llmc.compiler.families.family import MTP_LAYERS, VISION_TOWER, Family, Layout
from llmc.compiler.families.rope import read_rope, rope_section
from llmc.compiler.families.settings import Settings
from llmc.recurrent import GatedDeltaNet


def _read(config: Settings, context: int, feed_forward: Callable[[int], FeedForward]) -> Architecture:
    for key, implemented in (("hidden_act", "silu"), ("linear_conv_kernel_dim", CONV_TAPS), ("attn_output_gate", True)):
        config.choice(key, implemented)
    config.choice("output_gate_type", "silu", "swish")
    # A text token has the same position on all three of M-RoPE's axes, which makes that plain RoPE.
    rope = read_rope(
        config, llama.head_dim(config), context, rope_section(config, "mrope_section", "mrope_interleaved")
    )
    bias = config.flag("attention_bias", False)
    attention = llama.read_attention(config, context, rope=rope, qk_norm=True, gated=True, qkv_bias=bias, out_bias=bias)
    sizes = {"heads": "num_value_heads", "key_heads": "num_key_heads", "key_dim": "key_head_dim"}
    sizes["value_dim"] = "value_head_dim"
    delta_net = GatedDeltaNet.model_validate({field: config.count(f"linear_{key}") for field, key in sizes.items()})
    period, layers = config.count("full_attention_interval", 4), range(config.count("num_hidden_layers"))
    default = ["linear_attention" if (layer + 1) % period else "full_attention" for layer in layers]
    types = llama.read_layer_types(config, default, "linear_attention", "full_attention")
    mixers = [attention if name == "full_attention" else delta_net for name in types]
    return llama.read_decoder(config, [LayerSpec(mixer=mixers[n], feed_forward=feed_forward(n)) for n in layers])


def _read_dense(config: Settings, context: int) -> Architecture:
    return _read(config, context, lambda layer: llama.read_mlp(config))


def _read_experts(config: Settings, context: int) -> Architecture:
    sparse = qwen_moe.read_with_shared_expert(config, normalized=True)
    return _read(config, context, lambda layer: sparse)


def _read_next(config: Settings, context: int) -> Architecture:
    sparse = qwen_moe.read_with_shared_expert(config, normalized=config.flag("norm_topk_prob", True))
    is_dense = qwen_moe.dense_layers(config)
    return _read(config, context, lambda layer: llama.read_mlp(config) if is_dense(layer) else sparse)


def _q_proj_rows(mixer: Attention) -> np.ndarray:
    """`q_proj` has each head's query and then its gate. Gives [2, rows]: those of the queries, and of the gates."""
    return np.arange(2 * mixer.heads * mixer.head_dim).reshape(mixer.heads, 2, -1).swapaxes(0, 1).reshape(2, -1)


def _qkv(mixer: Attention) -> Layout:
    q_proj, keys = _q_proj_rows(mixer), mixer.kv_heads * mixer.head_dim
    return Layout([(q_proj.size,), (keys,), (keys,)], np.concatenate([q_proj[0], q_proj.size + np.arange(2 * keys)]))


def _separate_input(mixer: GatedDeltaNet) -> Layout:
    return Layout([(recurrent.channel_count(mixer),), (mixer.values.length,), (mixer.heads,), (mixer.heads,)])


def _interleaved_input(mixer: GatedDeltaNet) -> Layout:
    """`in_proj_qkvz` has q, k, v and z for one key head after another, and `in_proj_ba` has b and a likewise."""
    wide = np.arange(recurrent.channel_count(mixer) + mixer.values.length).reshape(mixer.key_heads, -1)
    b, a = np.split(wide.size + np.arange(2 * mixer.heads).reshape(mixer.key_heads, -1), 2, axis=1)
    parts = [*np.split(wide, [mixer.key_dim, 2 * mixer.key_dim, -mixer.values.length // mixer.key_heads], 1), a, b]
    return Layout([(wide.size,), (2 * mixer.heads,)], np.concatenate(parts, axis=None))


_WEIGHTS = replace(
    qwen_moe.SHARED_EXPERT_WEIGHTS,
    layer={
        **qwen_moe.SHARED_EXPERT_WEIGHTS.layer,
        **recurrent.mamba_names("linear_attn"),
        "recurrent.in": tuple(f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "a", "b")),
        "gate": "self_attn.q_proj",
    },
    layouts={
        "qkv": _qkv,
        "gate": lambda mixer: Layout([(_q_proj_rows(mixer).size,)], _q_proj_rows(mixer)[1]),
        "recurrent.in": _separate_input,
        "conv": lambda mixer: recurrent.conv_layout(np.arange(recurrent.channel_count(mixer))),
    },
    prefixes=("model.", "model.language_model.", "language_model.model.", "language_model.", ""),
    left_out={"visual.": VISION_TOWER, "mtp.": MTP_LAYERS},
    norm_offset=1.0,
)
_NEXT_WEIGHTS = replace(
    _WEIGHTS,
    layer={**_WEIGHTS.layer, "recurrent.in": ("linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba")},
    layouts={**_WEIGHTS.layouts, "recurrent.in": _interleaved_input},
)
_DEFAULTS = {"max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25, "num_key_value_heads": 2}
QWEN3_5 = Family(_read_dense, _WEIGHTS, _DEFAULTS | {"num_key_value_heads": 4})
QWEN3_5_MOE = Family(_read_experts, _WEIGHTS, _DEFAULTS, honours=experts.COUNT_KEYS)
QWEN3_NEXT = Family(_read_next, _NEXT_WEIGHTS, _DEFAULTS, honours=experts.COUNT_KEYS)
