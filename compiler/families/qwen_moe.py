"""Qwen3's mixtures of experts, and those of Qwen1.5 and 2, which have a gated shared expert too."""

from collections.abc import Callable

from llmc.architecture import Architecture, Experts
from llmc.compiler.families import experts, llama
from llmc.compiler.families.family import Family
from llmc.compiler.families.settings import Settings


def dense_layers(config: Settings) -> Callable[[int], bool]:
    listed, step = config.values.get("mlp_only_layers") or [], config.count("decoder_sparse_step", 1)
    if not isinstance(listed, list) or not all(isinstance(layer, int) for layer in listed):
        config.malformed("mlp_only_layers", "a list of layer numbers")
    return lambda layer: layer in listed or (layer + 1) % step != 0


def read_with_shared_expert(config: Settings, normalized: bool) -> Experts:
    return experts.read_experts(
        config,
        experts.read_mlp(config, "moe_intermediate_size"),
        normalized=normalized,
        shared=experts.read_mlp(config, "shared_expert_intermediate_size"),
        shared_gated=True,
    )


def _read_qwen2(config: Settings, context: int) -> Architecture:
    sparse = read_with_shared_expert(config, config.flag("norm_topk_prob", False))
    windows: tuple[int, ...] = ()
    if config.flag("use_sliding_window", False):
        last = config.count("max_window_layers", 28, least=0)
        windows = llama.read_windows(config, lambda layer: layer % 2 == 0 and layer < last)
    mixer = llama.read_attention(config, context, qkv_bias=config.flag("qkv_bias", True))
    return llama.read_decoder(config, experts.read_layers(config, mixer, sparse, windows, dense_layers(config)))


def _read_qwen3(config: Settings, context: int) -> Architecture:
    expert, bias = experts.read_mlp(config, "moe_intermediate_size"), config.flag("attention_bias", False)
    sparse = experts.read_experts(config, expert, normalized=config.flag("norm_topk_prob", False))
    windows = llama.read_windows(config, lambda layer: True) if config.flag("use_sliding_window", False) else ()
    mixer = llama.read_attention(config, context, qk_norm=True, qkv_bias=bias, out_bias=bias)
    return llama.read_decoder(config, experts.read_layers(config, mixer, sparse, windows, dense_layers(config)))


_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}
SHARED_EXPERT_WEIGHTS = experts.with_shared_expert("mlp.shared_expert", router=("mlp.gate", "mlp.shared_expert_gate"))
QWEN2_MOE = Family(
    _read_qwen2,
    SHARED_EXPERT_WEIGHTS,
    _DEFAULTS | {"num_key_value_heads": 16},
    {"num_local_experts": "num_experts"},
    honours=experts.COUNT_KEYS,
)
QWEN3_MOE = Family(_read_qwen3, experts.WEIGHTS, _DEFAULTS | {"num_key_value_heads": 4}, honours=experts.COUNT_KEYS)
