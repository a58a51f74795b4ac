"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, with the experts of GLM-4.5."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from llmc.architecture import Architecture, LayerSpec
from llmc.compiler.families import experts, glm4_moe, llama
from llmc.compiler.families.family import Family, Layout, WeightMap
from llmc.compiler.families.rope import read_rope, yarn_score_factor
from llmc.compiler.families.settings import Settings
from llmc.latent_attention import LatentAttention


def _read(config: Settings, context: int, is_dense: Sequence[bool]) -> Architecture:
    config.choice("moe_layer_freq", 1)
    config.choice("partial_rotary_factor", 1.0)
    key_dim, rope_dim = config.count("qk_nope_head_dim"), config.count("qk_rope_head_dim")
    mixer = LatentAttention(
        heads=config.count("num_attention_heads"),
        query_rank=config.count("q_lora_rank", 0, least=0),
        latent_rank=config.count("kv_lora_rank"),
        key_dim=key_dim,
        value_dim=config.count("v_head_dim"),
        rope=read_rope(config, rope_dim, context),
        scale=yarn_score_factor(config) / (key_dim + rope_dim) ** 0.5,
        bias=config.flag("attention_bias", False),
    )
    feed_forwards = [llama.read_mlp(config) if dense else glm4_moe.read_experts(config) for dense in is_dense]
    return llama.read_decoder(config, [LayerSpec(mixer=mixer, feed_forward=block) for block in feed_forwards])


def _read_deepseek(config: Settings, context: int) -> Architecture:
    dense = config.count("first_k_dense_replace", least=0)
    return _read(config, context, [layer < dense for layer in range(config.count("num_hidden_layers"))])


def _read_glm(config: Settings, context: int) -> Architecture:
    dense = config.count("first_k_dense_replace", 1, least=0)
    default = ["dense" if layer < dense else "sparse" for layer in range(config.count("num_hidden_layers"))]
    types = llama.read_layer_types(config, default, "dense", "sparse", key="mlp_layer_types")
    return _read(config, context, [name == "dense" for name in types])


def _with_pairs_apart(heads: int, still: int, rotating: int) -> Layout:
    """Each head ends in RoPE's pairs, which the checkpoint has side by side."""
    order = np.concatenate([np.arange(still), still + np.arange(rotating).reshape(-1, 2).T], axis=None)
    return Layout([(heads * len(order),)], (order + len(order) * np.arange(heads)[:, None]).ravel())


def _half_of_kv_b(mixer: LatentAttention, keys: bool) -> Layout:
    """`kv_b_proj` has each head's key rows and then its value rows."""
    rows = np.arange(mixer.heads * (mixer.key_dim + mixer.value_dim)).reshape(mixer.heads, -1)
    own = rows[:, : mixer.key_dim] if keys else rows[:, mixer.key_dim :]
    return Layout([(rows.size,)], own.ravel(), transposed=keys)


def _weights(config: Settings) -> WeightMap:
    modules = {
        "latent.query_in": "q_a_proj",
        "latent.query_norm": "q_a_layernorm",
        "latent.queries": "q_b_proj" if config.values.get("q_lora_rank") else "q_proj",
        "latent.in": "kv_a_proj_with_mqa",
        "latent.norm": "kv_a_layernorm",
        **dict.fromkeys(("latent.keys", "latent.values"), "kv_b_proj"),
    }
    layouts = {
        "latent.keys": functools.partial(_half_of_kv_b, keys=True),
        "latent.values": functools.partial(_half_of_kv_b, keys=False),
    }
    pairs = {
        "latent.queries": lambda mixer: _with_pairs_apart(mixer.heads, mixer.key_dim, mixer.rope.dims),
        "latent.in": lambda mixer: _with_pairs_apart(1, mixer.latent_rank, mixer.rope.dims),
    }
    return replace(
        glm4_moe.WEIGHTS,
        layer={**glm4_moe.WEIGHTS.layer, **{kind: f"self_attn.{name}" for kind, name in modules.items()}},
        layouts={**layouts, **(pairs if config.flag("rope_interleave", True) else {})},
    )


_FAMILY = functools.partial(
    Family,
    weights=glm4_moe.WEIGHTS,
    weights_for=_weights,
    keys={"num_local_experts": "n_routed_experts"},
    honours=(*experts.COUNT_KEYS, "kv_lora_rank"),
)
_DEEPSEEK = {"max_position_embeddings": 4096, "q_lora_rank": 1536, "routed_scaling_factor": 2.5}
_DEEPSEEK |= {"n_group": 8, "topk_group": 4, "first_k_dense_replace": 3}
_GLM = {"max_position_embeddings": 202752, "q_lora_rank": 768, "rms_norm_eps": 1e-5, "routed_scaling_factor": 1.8}
DEEPSEEK_V3, GLM4_MOE_LITE = _FAMILY(_read_deepseek, defaults=_DEEPSEEK), _FAMILY(_read_glm, defaults=_GLM)
