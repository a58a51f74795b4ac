"""Phi-3: Mistral with its projections already fused."""

from dataclasses import replace

from llmc.compiler.families import llama, mistral
from llmc.compiler.families.family import Family

PHI3 = Family(
    mistral.read,
    replace(llama.WEIGHTS, layer={**llama.WEIGHTS.layer, "qkv": "self_attn.qkv_proj", "up": "mlp.gate_up_proj"}),
    defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
)
