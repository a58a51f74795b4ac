"""ChatGLM2, ChatGLM3 and GLM-4, whose RoPE turns neighbouring pairs in the first half of each head."""

from dataclasses import replace

import numpy as np

from llmc.architecture import Architecture, Attention, LayerSpec, Mlp
from llmc.compiler.families import llama
from llmc.compiler.families.family import Family, WeightMap
from llmc.compiler.families.settings import Settings
from llmc.rope import Rope


def _qkv_rows(attention: Attention) -> np.ndarray:
    """Move pair (2i, 2i + 1) to (i, i + dims / 2). Queries and keys move alike, so their products do not change."""
    assert attention.rope
    dims, kv_heads = attention.rope.dims, attention.kv_heads
    rows = np.arange((attention.heads + 2 * kv_heads) * attention.head_dim).reshape(-1, attention.head_dim)
    rows[:-kv_heads, :dims] = np.hstack([rows[:-kv_heads, 0:dims:2], rows[:-kv_heads, 1:dims:2]])
    return rows.ravel()


def _read_chatglm(config: Settings, context: int) -> Architecture:
    if "position_encoding_2d" in config:
        config.refuse("position_encoding_2d", "That is the first ChatGLM; llmc runs ChatGLM2 and later.")
    config.choice("rmsnorm", True)
    config.choice("post_layer_norm", True)
    config.choice("apply_residual_connection_post_layernorm", False)
    config.choice("pre_seq_len", None)
    config.choice("quantization_bit", 0)
    heads, head_dim = config.count("num_attention_heads"), config.count("kv_channels", 128)
    bias, ratio = config.flag("add_bias_linear", False), config.number("rope_ratio", 1.0)
    # ChatGLM2-32K divides positions by rope_ratio. Its successors multiply theta by it.
    if "chatglm2" in str(config.values.get("_name_or_path")).lower():
        rope = Rope(dims=head_dim // 2, theta=10000, divisors=(ratio,) * (head_dim // 4))
    else:
        rope = Rope(dims=head_dim // 2, theta=10000 * ratio)
    mixer = Attention(
        heads=heads,
        kv_heads=config.count("multi_query_group_num", 1) if config.flag("multi_query_attention", False) else heads,
        head_dim=head_dim,
        rope=rope,
        qkv_bias=bias or config.flag("add_qkv_bias", False),
        out_bias=bias,
    )
    mlp = Mlp(intermediate_size=config.count("ffn_hidden_size"), bias=bias)
    return Architecture.of_layers(
        [LayerSpec(mixer=mixer, feed_forward=mlp)] * config.count("num_layers"),
        vocab_size=config.count("padded_vocab_size"),
        hidden_size=config.count("hidden_size"),
        norm_eps=config.number("layernorm_epsilon", 1e-5),
    )


def _read_glm(config: Settings, context: int) -> Architecture:
    post_norms = config.values["model_type"] == "glm4"
    return llama.read_llama_like(config, context, qkv_bias=config.flag("attention_bias", True), post_norms=post_norms)


_CHATGLM_WEIGHTS = WeightMap(
    model={"embed": "embedding.word_embeddings", "norm": "encoder.final_layernorm", "head": "output_layer"},
    layer_prefix="encoder.layers.{}.",
    layer={
        "attention_norm": "input_layernorm",
        "qkv": "self_attention.query_key_value",
        "out": "self_attention.dense",
        "mlp_norm": "post_attention_layernorm",
        "up": "mlp.dense_h_to_4h",
        "down": "mlp.dense_4h_to_h",
    },
    prefixes=("transformer.", ""),
    qkv_rows=_qkv_rows,
)
_CHATGLM_KEYS = {"vocab_size": "padded_vocab_size", "intermediate_size": "ffn_hidden_size", "head_dim": "kv_channels"}
_CHATGLM_KEYS |= {"num_hidden_layers": "num_layers", "num_key_value_heads": "multi_query_group_num"}
_GLM_LAYER = {"up": "mlp.gate_up_proj", "attention_post_norm": "post_self_attn_layernorm"}
_GLM_LAYER |= {"mlp_post_norm": "post_mlp_layernorm"}

# The makers' own layout, then the one that GLM-4 has in transformers.
CHATGLM = Family(
    _read_chatglm, _CHATGLM_WEIGHTS, {"seq_length": 2048}, _CHATGLM_KEYS | {"max_position_embeddings": "seq_length"}
)
GLM = Family(
    _read_glm,
    replace(llama.WEIGHTS, layer={**llama.WEIGHTS.layer, **_GLM_LAYER}, qkv_rows=_qkv_rows),
    {"max_position_embeddings": 131072, "partial_rotary_factor": 0.5, "head_dim": 128, "rms_norm_eps": 1.5625e-7},
)
