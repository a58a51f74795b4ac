"""LFM2: gated short convolutions in most layers, and attention in the rest."""

import numpy as np

from llmc.architecture import Architecture, LayerSpec, Mlp
from llmc.compiler.families import llama, recurrent
from llmc.compiler.families.family import Family, WeightMap
from llmc.compiler.families.settings import Settings
from llmc.recurrent import ShortConv


def _mlp_width(config: Settings) -> int:
    width = config.count("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if config.flag("block_auto_adjust_ff_dim", True):
        width = 2 * width // 3
        if "block_ffn_dim_multiplier" in config:
            multiple = config.count("block_multiple_of", 256)
            width = -(-int(config.number("block_ffn_dim_multiplier") * width) // multiple) * multiple
    return width


def _read(config: Settings, context: int) -> Architecture:
    layers = range(config.count("num_hidden_layers"))
    attending = config.values["full_attn_idxs"] if "full_attn_idxs" in config else list(layers)
    if not isinstance(attending, list):
        config.malformed("full_attn_idxs", "a list of layer numbers")
    default = ["full_attention" if layer in attending else "conv" for layer in layers]
    taps, bias = config.count("conv_L_cache", 3), config.flag("conv_bias", False)
    conv = ShortConv(channels=config.count("hidden_size"), taps=taps, bias=bias)
    attention, mlp = llama.read_attention(config, context, qk_norm=True), Mlp(intermediate_size=_mlp_width(config))
    types = llama.read_layer_types(config, default, "conv", "full_attention")
    specs = [LayerSpec(mixer=conv if name == "conv" else attention, feed_forward=mlp) for name in types]
    tied = config.flag("tie_embedding", config.flag("tie_word_embeddings", True))
    update = {"norm_eps": config.number("norm_eps", 1e-5), "tied_embeddings": tied}
    return llama.read_decoder(config, specs).model_copy(update=update)


_WEIGHTS = WeightMap(
    model={**llama.WEIGHTS.model, "norm": "embedding_norm"},
    layer_prefix="layers.{}.",
    layer={
        "attention_norm": "operator_norm",
        "qkv": llama.WEIGHTS.layer["qkv"],
        "query_norm": "self_attn.q_layernorm",
        "key_norm": "self_attn.k_layernorm",
        "out": "self_attn.out_proj",
        "recurrent.in": "conv.in_proj",
        "conv": "conv.conv",
        "conv_bias": "conv.conv.bias",
        "recurrent.out": "conv.out_proj",
        "mlp_norm": "ffn_norm",
        "up": ("feed_forward.w1", "feed_forward.w3"),
        "down": "feed_forward.w2",
    },
    layouts={"conv": lambda mixer: recurrent.conv_layout(np.arange(mixer.channels), mixer.taps)},
)
_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 1e6, "block_ffn_dim_multiplier": 1.0}
LFM2 = Family(_read, _WEIGHTS, _DEFAULTS | {"num_key_value_heads": 8})
