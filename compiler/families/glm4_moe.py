"""GLM-4.5 and 4.6: a sigmoid router with a bias and groups, a shared expert, and dense first layers."""

from dataclasses import replace

from llmc.architecture import Architecture, Experts
from llmc.compiler.families import experts, llama
from llmc.compiler.families.family import Family
from llmc.compiler.families.settings import Settings

WEIGHTS = replace(
    experts.with_shared_expert("mlp.shared_experts", score_bias="mlp.gate.e_score_correction_bias"),
    drafting_module="eh_proj",
)


def read_experts(config: Settings) -> Experts:
    config.choice("scoring_func", "sigmoid")
    config.choice("topk_method", "noaux_tc")
    expert = experts.read_mlp(config, "moe_intermediate_size")
    shared_width = expert.intermediate_size * config.count("n_shared_experts", 1, least=0)
    shared = expert.model_copy(update={"intermediate_size": shared_width}) if shared_width else None
    return experts.read_with_sigmoid_router(config, expert, shared)


def _read(config: Settings, context: int) -> Architecture:
    bias, dense = config.flag("attention_bias", False), config.count("first_k_dense_replace", 1, least=0)
    mixer = llama.read_attention(config, context, qkv_bias=bias, qk_norm=config.flag("use_qk_norm", False))
    layers = experts.read_layers(config, mixer, read_experts(config), is_dense=lambda layer: layer < dense)
    return llama.read_decoder(config, layers)


GLM4_MOE = Family(
    _read,
    WEIGHTS,
    {"max_position_embeddings": 131072, "num_key_value_heads": 8, "partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5},
    {"num_local_experts": "n_routed_experts"},
    honours=(*experts.COUNT_KEYS, "use_qk_norm"),
)
