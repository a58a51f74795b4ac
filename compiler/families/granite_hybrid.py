"""Granite 4: Granite 3 with Mamba-2 in most layers, and with a shared MLP beside its experts or in their place."""

from dataclasses import replace

from llmc.abi import CONV_TAPS
from llmc.architecture import Architecture, FeedForward, LayerSpec
from llmc.compiler.families import experts, granite, llama, recurrent
from llmc.compiler.families.family import Family
from llmc.compiler.families.settings import Settings
from llmc.recurrent import Mamba2


def _read_mamba(config: Settings) -> Mamba2:
    config.choice("hidden_act", "silu")
    config.choice("mamba_d_conv", CONV_TAPS)
    heads, width = config.count("mamba_n_heads"), config.count("mamba_expand", 2) * config.count("hidden_size")
    if width % heads or config.values.get("mamba_d_head") not in (None, "auto", width // heads):
        config.malformed("mamba_d_head", "mamba_expand * hidden_size / mamba_n_heads")
    return recurrent.read_mamba(
        config,
        heads=heads,
        key_heads=config.count("mamba_n_groups", 1),
        key_dim=config.count("mamba_d_state"),
        value_dim=width // heads,
        norm_eps=config.number("rms_norm_eps", 1e-6),
        bias=config.flag("mamba_proj_bias", False),
        conv_bias=config.flag("mamba_conv_bias", True),
    )


def _read(config: Settings, context: int) -> Architecture:
    attention = granite.read_attention(config, context)
    if config.choice("position_embedding_type", "nope", "rope") == "nope":
        attention = attention.model_copy(update={"rope": None})
    shared = experts.read_mlp(config, "shared_intermediate_size")
    feed_forward: FeedForward = shared
    if config.count("num_local_experts", least=0):
        feed_forward = experts.read_experts(config, llama.read_mlp(config), normalized=True, shared=shared)
    default = ["linear_attention"] * config.count("num_hidden_layers")
    key = "layer_types" if "layer_types" in config else "layers_block_type"
    types = llama.read_layer_types(config, default, "linear_attention", "full_attention", key=key)
    mixers = [attention if name == "full_attention" else _read_mamba(config) for name in types]
    return granite.read_decoder(config, [LayerSpec(mixer=mixer, feed_forward=feed_forward) for mixer in mixers])


_WEIGHTS = replace(
    granite.EXPERT_WEIGHTS,
    layer={
        **granite.EXPERT_WEIGHTS.layer,
        **recurrent.mamba_names("mamba"),
        **dict.fromkeys(("up", "shared.up"), "shared_mlp.input_linear"),
        **dict.fromkeys(("down", "shared.down"), "shared_mlp.output_linear"),
    },
    layouts=recurrent.MAMBA_LAYOUTS,
)
GRANITE_HYBRID = Family(
    _read, _WEIGHTS, {"max_position_embeddings": 2048}, honours=(*granite.MULTIPLIERS, *experts.COUNT_KEYS)
)
