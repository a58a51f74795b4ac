"""OLMoE, whose norms of queries and of keys each span all heads."""

from llmc.architecture import Architecture
from llmc.compiler.families import experts, llama
from llmc.compiler.families.family import Family
from llmc.compiler.families.settings import Settings


def _read(config: Settings, context: int) -> Architecture:
    bias, clip = config.flag("attention_bias", False), config.number("clip_qkv", 0.0)
    mixer = llama.read_attention(config, context, wide_qk_norm=True, clip=clip, qkv_bias=bias, out_bias=bias)
    sparse = experts.read_experts(config, llama.read_mlp(config), normalized=config.flag("norm_topk_prob", False))
    return llama.read_decoder(config, experts.read_layers(config, mixer, sparse))


_DEFAULTS = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
_KEYS = experts.ONE_WIDTH | {"num_local_experts": "num_experts"}
OLMOE = Family(_read, experts.WEIGHTS, _DEFAULTS, _KEYS, honours=(*experts.COUNT_KEYS, "clip_qkv"))
