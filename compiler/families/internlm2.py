"""InternLM2 and 2.5: Llama, with queries, keys and values interleaved in one matrix."""

import numpy as np

from llmc.architecture import Architecture, Attention
from llmc.compiler.families import llama
from llmc.compiler.families.family import Family, WeightMap
from llmc.compiler.families.settings import Settings


def _qkv_rows(attention: Attention) -> np.ndarray:
    """`wqkv` holds, for each KV head in turn, its query heads, its key and its value."""
    heads, kv_heads, width = attention.heads, attention.kv_heads, attention.head_dim
    rows = np.arange((heads + 2 * kv_heads) * width).reshape(kv_heads, -1, width)
    return np.concatenate([rows[:, :-2], rows[:, -2], rows[:, -1]], axis=None)


def _read(config: Settings, context: int) -> Architecture:
    bias = config.flag("bias", True)
    return llama.read_llama_like(config, context, qkv_bias=bias, out_bias=bias)


_WEIGHTS = WeightMap(
    model={"embed": "tok_embeddings", "norm": "norm", "head": "output"},
    layer_prefix="layers.{}.",
    layer={
        "attention_norm": "attention_norm",
        "qkv": "attention.wqkv",
        "out": "attention.wo",
        "mlp_norm": "ffn_norm",
        "up": ("feed_forward.w1", "feed_forward.w3"),
        "down": "feed_forward.w2",
    },
    qkv_rows=_qkv_rows,
)

INTERNLM2 = Family(_read, _WEIGHTS, {"max_position_embeddings": 2048})
