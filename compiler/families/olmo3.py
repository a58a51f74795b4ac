"""Olmo 3: norms after each block and none before, norms of queries and keys over all heads, and windows."""

from dataclasses import replace

from llmc.architecture import Architecture, LayerSpec
from llmc.compiler.families import llama
from llmc.compiler.families.family import Family
from llmc.compiler.families.rope import read_rope
from llmc.compiler.families.settings import Settings


def _read(config: Settings, context: int) -> Architecture:
    by_layer, head_dim = config.section("rope_parameters"), llama.head_dim(config)
    if by_layer.values.keys() - {"full_attention", "sliding_attention"}:
        config.malformed("rope_parameters", "an object with full_attention and sliding_attention")
    full = by_layer.section("full_attention")
    if "rope_scaling" in config:  # it is for the full layers only
        full = config.section("rope_scaling").with_defaults(**full.values)
    full_rope = read_rope(config, head_dim, context, full)
    # An older config's rope_theta is for both kinds of layer, although transformers 5 gives it only to the full ones.
    window_rope = read_rope(config, head_dim, context, by_layer.section("sliding_attention"))
    bias, mlp, layers = config.flag("attention_bias", False), llama.read_mlp(config), []
    for window in llama.read_windows(config, lambda layer: (layer + 1) % 4 != 0):
        rope = window_rope if window else full_rope
        mixer = llama.read_attention(
            config, context, window=window, rope=rope, wide_qk_norm=True, qkv_bias=bias, out_bias=bias
        )
        layers.append(LayerSpec(mixer=mixer, feed_forward=mlp, pre_norms=False, post_norms=True))
    return llama.read_decoder(config, layers)


_NORMS = {"attention_post_norm": "post_attention_layernorm", "mlp_post_norm": "post_feedforward_layernorm"}
_DEFAULTS = {"max_position_embeddings": 2048, "rope_theta": 5e5, "sliding_window": 4096, "rms_norm_eps": 1e-5}
OLMO3 = Family(_read, replace(llama.WEIGHTS, layer={**llama.WEIGHTS.layer, **_NORMS}), _DEFAULTS)
