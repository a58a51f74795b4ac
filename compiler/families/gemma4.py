"""Gemma 4's text model. Full layers have wider heads; some sizes have experts, or per-layer inputs and shared KV."""

from collections.abc import Iterator
from dataclasses import replace

from llmc.architecture import Architecture, Attention, Experts, LayerInputs, LayerSpec, Mlp
from llmc.compiler.families import experts, gemma, llama
from llmc.compiler.families.family import VISION_TOWER, Family, FusedExperts
from llmc.compiler.families.rope import read_rope
from llmc.compiler.families.settings import Settings

_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}


def _head_sizes(config: Settings, layer: int, is_full: bool) -> Settings:
    """`config`, with this layer's head_dim and num_key_value_heads."""
    own: dict[str, int] = {}
    if "per_layer_config" in config:  # as transformers saves it; releases have the keys below
        listed = config.section("per_layer_config")
        for key in listed.values:
            if not key.isdecimal() or listed.section(key).values.keys() - {"head_dim", "num_key_value_heads"}:
                listed.refuse(key, "It implements head_dim and num_key_value_heads, by a layer's number.")
            own |= listed.values[key] if int(key) == layer else {}
    elif is_full:
        own["head_dim"] = config.count("global_head_dim", 512)
        if config.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in config:
            own["num_key_value_heads"] = config.count("num_global_key_value_heads")
    return replace(config, values={**config.values, **own})


def _read_attention(config: Settings, context: int, layer: int, window: int, shared_kv: bool) -> Attention:
    config, bias = _head_sizes(config, layer, not window), config.flag("attention_bias", False)
    kind = "sliding_attention" if window else "full_attention"
    section = config.section("rope_parameters").with_defaults(**_ROPES).section(kind)
    return llama.read_attention(
        config,
        context,
        window=window,
        rope=read_rope(config, llama.head_dim(config), context, section),
        scale=1.0,
        qk_norm=True,
        value_norm=True,
        keys_are_values=config.flag("attention_k_eq_v", False) and not window,
        shared_kv=shared_kv,
        qkv_bias=bias,
        out_bias=bias,
    )


def _beside_experts(config: Settings, mlp: Mlp) -> Experts:
    expert = mlp.model_copy(update={"intermediate_size": config.count("moe_intermediate_size")})
    return experts.read_experts(
        config, expert, "top_k_experts", normalized=True, expert_scales=True, shared=mlp, own_norms=True
    )


def _read(config: Settings, context: int) -> Architecture:
    config.choice("use_bidirectional_attention", None, "vision")
    activation = llama.ACTIVATIONS[config.choice("hidden_activation", "gelu_pytorch_tanh", "gelu_new", "silu")]
    # The last layer sees the whole context whatever the config says, as in transformers.
    windows = (*llama.read_windows(config, lambda layer: (layer + 1) % 6 != 0)[:-1], 0)
    first_shared, layers = len(windows) - config.count("num_kv_shared_layers", 0, least=0), []
    for layer, window in enumerate(windows):
        doubled = layer >= first_shared and config.flag("use_double_wide_mlp", False)
        width = config.count("intermediate_size") * (2 if doubled else 1)
        mlp = Mlp.model_validate({"intermediate_size": width, "activation": activation})
        feed_forward = _beside_experts(config, mlp) if config.flag("enable_moe_block", False) else mlp
        mixer = _read_attention(config, context, layer, window, layer >= first_shared)
        layers.append(LayerSpec(mixer=mixer, feed_forward=feed_forward, post_norms=True, scaled=True))
    if size := config.count("hidden_size_per_layer_input", 0, least=0):
        config.choice("vocab_size_per_layer_input", config.count("vocab_size"))
    return llama.read_decoder(
        config,
        layers,
        embedding_scale=config.count("hidden_size") ** 0.5,
        logit_softcap=config.number("final_logit_softcapping", 0),
        layer_inputs=LayerInputs.model_validate({"size": size, "activation": activation}) if size else None,
    )


def _unread(arch: Architecture) -> Iterator[str]:
    """Releases keep the keys and values of the layers that share another's."""
    for layer in range(arch.num_layers):
        if arch.kv_source(layer) != layer:
            yield from (f"layers.{layer}.self_attn.{name}." for name in ("k_proj", "v_proj", "k_norm"))


_WEIGHTS = replace(
    gemma.WEIGHTS,
    model={
        **gemma.WEIGHTS.model,
        "embed.layers": "embed_tokens_per_layer",
        "embed.projection": "per_layer_model_projection",
        "layer_inputs.norm": "per_layer_projection_norm",
    },
    layer={
        **gemma.WEIGHTS.layer,
        "scale": "layer_scalar",
        "input.gate": "per_layer_input_gate",
        "input.out": "per_layer_projection",
        "input.post_norm": "post_per_layer_input_norm",
        "router": "router.proj",
        "router_norm": "router.scale",
        "expert_scales": "router.per_expert_scale",
        "experts.norm": "pre_feedforward_layernorm_2",
        "experts.up": ("experts.{}.gate_proj", "experts.{}.up_proj"),
        "experts.down": "experts.{}.down_proj",
        "experts.post_norm": "post_feedforward_layernorm_2",
        "shared.up": gemma.WEIGHTS.layer["up"],
        "shared.down": gemma.WEIGHTS.layer["down"],
        "shared.post_norm": "post_feedforward_layernorm_1",
    },
    fused=FusedExperts({"experts.up": "experts.gate_up_proj", "experts.down": "experts.down_proj"}),
    left_out=dict.fromkeys(("vision_tower.", "embed_vision."), VISION_TOWER)
    | dict.fromkeys(("audio_tower.", "embed_audio."), "audio tower"),
    unread=_unread,
    norm_offset=0.0,
)
_HONOURS = ("per_layer_config", *experts.COUNT_KEYS)
_DEFAULTS = gemma.DEFAULTS | {"num_hidden_layers": 30, "vocab_size": 262144}
GEMMA4 = Family(
    _read,
    _WEIGHTS,
    _DEFAULTS | {"max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256},
    honours=_HONOURS,
)
GEMMA4_UNIFIED = replace(GEMMA4, defaults=_DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024})
