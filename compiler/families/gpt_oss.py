"""gpt-oss: attention with sinks, and experts with biases and a clamped activation."""

from dataclasses import replace

from llmc.architecture import Architecture, Mlp
from llmc.compiler.families import experts, llama
from llmc.compiler.families.family import Family, FusedExperts
from llmc.compiler.families.rope import rope_section
from llmc.compiler.families.settings import Settings

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def _read(config: Settings, context: int) -> Architecture:
    """`hidden_act` means nothing here, whatever it says."""
    config.choice("swiglu_alpha", 1.702)
    if not rope_section(config).values:
        config = replace(config, values={**config.values, "rope_parameters": _YARN})
    expert, bias = (
        Mlp(intermediate_size=config.count("intermediate_size"), bias=True),
        config.flag("attention_bias", True),
    )
    limit = config.number("swiglu_limit", 7.0)
    sparse = experts.read_experts(config, expert, limit=limit, router_bias=True, normalized=True)
    mixer = llama.read_attention(config, context, qkv_bias=bias, out_bias=bias, sinks=True)
    windows = llama.read_windows(config, lambda layer: layer % 2 == 0)
    return llama.read_decoder(config, experts.read_layers(config, mixer, sparse, windows))


_WEIGHTS = replace(
    llama.WEIGHTS,
    layer={**llama.WEIGHTS.layer, "sinks": "self_attn.sinks", "router": "mlp.router"},
    fused=FusedExperts(experts.WEIGHTS.fused.tensors, transposed=True, interleaved=True),
)
_DEFAULTS = {"max_position_embeddings": 131072, "rope_theta": 150000.0, "rms_norm_eps": 1e-5}
_DEFAULTS |= {"head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128}
GPT_OSS = Family(_read, _WEIGHTS, _DEFAULTS, experts.ONE_WIDTH, honours=experts.COUNT_KEYS)
