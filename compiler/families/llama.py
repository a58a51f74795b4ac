"""Llama 1 to 3 and Vicuna, and the config keys that most other families share with them."""

from collections.abc import Callable, Sequence
from typing import Any

from llmc.architecture import Architecture, Attention, LayerSpec, Mlp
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


def read_attention(config: Settings, context: int, **differences: Any) -> Attention:
    heads, dim = config.count("num_attention_heads"), head_dim(config)
    if "rope" not in differences:
        differences["rope"] = read_rope(config, dim, context)
    return Attention(heads=heads, kv_heads=config.count("num_key_value_heads", heads), head_dim=dim, **differences)


def read_mlp(config: Settings, **differences: Any) -> Mlp:
    if "activation" not in differences:
        differences["activation"] = ACTIVATIONS[config.choice("hidden_act", *ACTIVATIONS)]
    return Mlp(intermediate_size=config.count("intermediate_size"), **differences)


def read_decoder(config: Settings, layers: Sequence[LayerSpec], **differences: Any) -> Architecture:
    return Architecture.of_layers(
        layers,
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        tied_embeddings=config.flag("tie_word_embeddings", False),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        **differences,
    )


def read_llama_like(
    config: Settings,
    context: int,
    windows: Sequence[int] = (),
    mlp_bias: bool = False,
    post_norms: bool = False,
    **attention: Any,
) -> Architecture:
    """Layers that differ at most in their windows. `attention` holds fields of Attention."""
    mixer, mlp = read_attention(config, context, **attention), read_mlp(config, bias=mlp_bias)
    layers = [
        LayerSpec(mixer=mixer.model_copy(update={"window": window}), feed_forward=mlp, post_norms=post_norms)
        for window in windows or (0,) * config.count("num_hidden_layers")
    ]
    return read_decoder(config, layers)


def read_layer_types(config: Settings, default: list[str], *known: str, key: str = "layer_types") -> list[str]:
    """Each layer's, which must be one of `known`. Older configs' names are replaced by those of today."""
    types = config.values.get(key) or default
    if not isinstance(types, list) or len(types) != config.count("num_hidden_layers", len(default)):
        config.malformed(key, "a list with a name for each of num_hidden_layers")
    types = [{"mamba": "linear_attention", "attention": "full_attention"}.get(str(name), name) for name in types]
    if any(name not in known for name in types):
        config.refuse(key, f"It implements {', '.join(known)}.")
    return types


def read_windows(config: Settings, slides: Callable[[int], bool]) -> tuple[int, ...]:
    """Each layer's window, or 0. `layer_types` says which have one; in configs without it, `slides` does."""
    layers = range(config.count("num_hidden_layers"))
    kinds = config.values.get("layer_types") or ["sliding_attention" if slides(n) else "full_attention" for n in layers]
    if not isinstance(kinds, list) or len(kinds) != len(layers):
        config.malformed("layer_types", f"a list of {len(layers)} names")
    if any(kind not in ("sliding_attention", "full_attention") for kind in kinds):
        config.refuse("layer_types", "It implements full_attention and sliding_attention.")
    window = config.count("sliding_window", 0, least=0)
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)


def _read(config: Settings, context: int) -> Architecture:
    bias = config.flag("attention_bias", False)
    return read_llama_like(config, context, qkv_bias=bias, out_bias=bias, mlp_bias=config.flag("mlp_bias", False))


LLAMA = Family(_read, WEIGHTS, defaults={"max_position_embeddings": 2048})
