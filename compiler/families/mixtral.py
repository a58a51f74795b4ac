"""Mixtral: Mistral with experts."""

from dataclasses import replace

from llmc.architecture import Architecture
from llmc.compiler.families import experts, llama
from llmc.compiler.families.family import Family
from llmc.compiler.families.settings import Settings


def _read(config: Settings, context: int) -> Architecture:
    sparse = experts.read_experts(config, llama.read_mlp(config), normalized=True)
    mixer, windows = llama.read_attention(config, context), llama.read_windows(config, lambda layer: True)
    return llama.read_decoder(config, experts.read_layers(config, mixer, sparse, windows))


_LAYER: dict[str, str | tuple[str, ...]] = {
    "router": "block_sparse_moe.gate",
    "experts.up": ("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
    "experts.down": "block_sparse_moe.experts.{}.w2",
}
MIXTRAL = Family(
    _read,
    replace(experts.WEIGHTS, layer={**experts.WEIGHTS.layer, **_LAYER}, synonyms={"block_sparse_moe": "mlp"}),
    {"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    experts.ONE_WIDTH,
    honours=experts.COUNT_KEYS,
)
