"""Llama 1 to 3 and Vicuna, and the config keys that most other families share with them."""

from collections.abc import Callable
from typing import Any

from llmc.architecture import Architecture
from llmc.compiler.families.family import Family, WeightMap
from llmc.compiler.families.rope import read_rope
from llmc.compiler.families.settings import Settings

ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}

WEIGHTS = WeightMap(
    model={"embed": "embed_tokens", "norm": "norm", "head": "lm_head"},
    layer_prefix="layers.{}.",
    layer={
        "attention_norm": "input_layernorm",
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "query_norm": "self_attn.q_norm",
        "key_norm": "self_attn.k_norm",
        "out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "up": ("mlp.gate_proj", "mlp.up_proj"),
        "down": "mlp.down_proj",
    },
)


def head_dim(config: Settings) -> int:
    return config.count("head_dim", config.count("hidden_size") // config.count("num_attention_heads"))


def read_llama_like(config: Settings, context: int, **differences: Any) -> Architecture:
    heads = config.count("num_attention_heads")
    fields: dict[str, Any] = {
        "vocab_size": config.count("vocab_size"),
        "hidden_size": config.count("hidden_size"),
        "intermediate_size": config.count("intermediate_size"),
        "num_layers": config.count("num_hidden_layers"),
        "num_heads": heads,
        "num_kv_heads": config.count("num_key_value_heads", heads),
        "head_dim": head_dim(config),
        "tied_embeddings": config.flag("tie_word_embeddings", False),
        "norm_eps": config.number("rms_norm_eps", 1e-6),
    }
    if "activation" not in differences:
        fields["activation"] = ACTIVATIONS[config.choice("hidden_act", *ACTIVATIONS)]
    if "rope" not in differences:
        fields["rope"] = read_rope(config, head_dim(config), context)
    return Architecture(**fields | differences)


def read_windows(config: Settings, slides: Callable[[int], bool]) -> tuple[int, ...]:
    """`layer_types` says which layers have the window; in configs without it, `slides` does."""
    layers = range(config.count("num_hidden_layers"))
    kinds = config.values.get("layer_types") or ["sliding_attention" if slides(n) else "full_attention" for n in layers]
    if not isinstance(kinds, list) or len(kinds) != len(layers):
        config.malformed("layer_types", f"a list of {len(layers)} names")
    if any(kind not in ("sliding_attention", "full_attention") for kind in kinds):
        config.refuse("layer_types", "It implements full_attention and sliding_attention.")
    window = config.count("sliding_window", 0, least=0)
    windows = tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
    return windows if any(windows) else ()


def _read(config: Settings, context: int) -> Architecture:
    bias = config.flag("attention_bias", False)
    return read_llama_like(config, context, qkv_bias=bias, out_bias=bias, mlp_bias=config.flag("mlp_bias", False))


LLAMA = Family(_read, WEIGHTS, defaults={"max_position_embeddings": 2048})
