"""Granite 3, dense or with experts: Llama with multipliers on embeddings, scores, each block's output and logits."""

from collections.abc import Sequence
from dataclasses import replace

from llmc.architecture import Architecture, Attention, LayerSpec
from llmc.compiler.families import experts, llama
from llmc.compiler.families.family import Family, FusedExperts
from llmc.compiler.families.settings import Settings

MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
_DEFAULTS = {"max_position_embeddings": 2048}

EXPERT_WEIGHTS = replace(
    llama.WEIGHTS,
    layer={**llama.WEIGHTS.layer, "router": "block_sparse_moe.router.layer"},
    fused=FusedExperts(
        {"experts.up": "block_sparse_moe.input_linear", "experts.down": "block_sparse_moe.output_linear"}
    ),
    synonyms={"router.layer": "router", "input_linear": "experts.gate_up_proj", "output_linear": "experts.down_proj"},
)


def read_attention(config: Settings, context: int) -> Attention:
    bias, scale = config.flag("attention_bias", False), config.number("attention_multiplier", 1.0)
    return llama.read_attention(config, context, qkv_bias=bias, out_bias=bias, scale=scale)


def read_decoder(config: Settings, layers: Sequence[LayerSpec]) -> Architecture:
    """The residual stream is kept divided by the blocks' multiplier m, so that their outputs join it as they are.

    Only norms read the stream, and an RMS norm of x / m with eps / m^2 is that of x with eps.
    """
    m = config.number("residual_multiplier", 1.0)
    decoder = llama.read_decoder(
        config,
        layers,
        embedding_scale=config.number("embedding_multiplier", 1.0) / m,
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )
    return decoder.model_copy(update={"norm_eps": decoder.norm_eps / m**2})


def _read_dense(config: Settings, context: int) -> Architecture:
    mlp = llama.read_mlp(config, bias=config.flag("mlp_bias", False))
    layer = LayerSpec(mixer=read_attention(config, context), feed_forward=mlp)
    return read_decoder(config, [layer] * config.count("num_hidden_layers"))


def _read_experts(config: Settings, context: int) -> Architecture:
    sparse = experts.read_experts(config, llama.read_mlp(config), normalized=True)
    return read_decoder(config, experts.read_layers(config, read_attention(config, context), sparse))


GRANITE = Family(_read_dense, llama.WEIGHTS, _DEFAULTS, honours=MULTIPLIERS)
GRANITE_MOE = Family(
    _read_experts, EXPERT_WEIGHTS, _DEFAULTS, experts.ONE_WIDTH, honours=(*MULTIPLIERS, *experts.COUNT_KEYS)
)
