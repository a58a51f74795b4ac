"""Nemotron-H and Nemotron 3 Nano. A layer is one block: Mamba-2, attention without RoPE, an MLP or experts."""

from llmc.abi import CONV_TAPS
from llmc.architecture import Architecture, Experts, LayerSpec, Mlp
from llmc.compiler.families import experts, llama, recurrent
from llmc.compiler.families.family import MTP_LAYERS, Family, FusedExperts, WeightMap
from llmc.compiler.families.settings import Settings
from llmc.recurrent import Mamba2

_LETTERS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}


def _read_mamba(config: Settings) -> Mamba2:
    def key(usual: str, older: str) -> str:
        return older if older in config else usual

    config.choice("mamba_hidden_act", "silu")
    config.choice(key("conv_kernel", "mamba_d_conv"), CONV_TAPS)
    return recurrent.read_mamba(
        config,
        key("time_step_limit", "mamba_dt_limit"),
        heads=config.count("mamba_num_heads"),
        key_heads=config.count(key("n_groups", "mamba_n_groups"), 8),
        key_dim=config.count("ssm_state_size", 128),
        value_dim=config.count("mamba_head_dim", 64),
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        bias=config.flag("use_bias", False),
        conv_bias=config.flag(key("use_conv_bias", "mamba_conv_bias"), True),
    )


def _read_mlp(config: Settings, width_key: str, bias: bool) -> Mlp:
    config.choice("mlp_hidden_act", "relu2")
    return Mlp(intermediate_size=config.count(width_key), activation="relu2", gated=False, bias=bias)


def _read_experts(config: Settings) -> Experts:
    config.choice("moe_latent_size", None)
    config.choice("mlp_bias", False)
    shared = _read_mlp(config, "moe_shared_expert_intermediate_size", False)
    return experts.read_with_sigmoid_router(config, _read_mlp(config, "moe_intermediate_size", False), shared)


def _read_layer(config: Settings, context: int, name: str) -> LayerSpec:
    if name == "linear_attention":
        return LayerSpec(mixer=_read_mamba(config))
    if name == "full_attention":
        config.choice("sliding_window", None)
        return LayerSpec(mixer=llama.read_attention(config, context, rope=None))
    if name == "mlp":
        return LayerSpec(feed_forward=_read_mlp(config, "intermediate_size", config.flag("mlp_bias", False)))
    return LayerSpec(feed_forward=_read_experts(config))


def _read(config: Settings, context: int) -> Architecture:
    key = "layers_block_type" if "layers_block_type" in config else "layer_types"
    pattern = "" if key in config else config.values.get("hybrid_override_pattern")
    if not isinstance(pattern, str) or set(pattern) - _LETTERS.keys():
        config.malformed("hybrid_override_pattern", "a string of M, *, - and E")
    listed = config.values[key] if isinstance(config.values.get(key), list) else [_LETTERS[mark] for mark in pattern]
    types = llama.read_layer_types(config, listed, *_LETTERS.values(), key=key)
    decoder = llama.read_decoder(config, [_read_layer(config, context, name) for name in types])
    return decoder.model_copy(update={"norm_eps": config.number("layer_norm_epsilon", 1e-5)})


_WEIGHTS = WeightMap(
    model={"embed": "embeddings", "norm": "norm_f", "head": "lm_head"},
    layer_prefix="layers.{}.",
    layer={
        **recurrent.mamba_names("mixer"),
        **dict.fromkeys(("attention_norm", "mlp_norm"), "norm"),
        "qkv": ("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
        "out": "mixer.o_proj",
        "router": "mixer.gate",
        "score_bias": "mixer.gate.e_score_correction_bias",
        **{
            f"{kind}{part}": f"mixer.{module}{part}_proj"
            for kind, module in (("", ""), ("experts.", "experts.{}."), ("shared.", "shared_experts."))
            for part in ("up", "down")
        },
    },
    layouts=recurrent.MAMBA_LAYOUTS,
    prefixes=("backbone.", "model.", ""),
    fused=FusedExperts({"experts.up": "mixer.experts.up_proj", "experts.down": "mixer.experts.down_proj"}),
    left_out={"mtp.": MTP_LAYERS},
)
_DEFAULTS = {"max_position_embeddings": 4096, "head_dim": 128, "num_key_value_heads": 8}
NEMOTRON_H = Family(_read, _WEIGHTS, _DEFAULTS, honours=experts.COUNT_KEYS)
