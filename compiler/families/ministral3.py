"""Ministral 3 and Devstral 2, whose queries grow with their position, and the text model of any Mistral 3."""

from dataclasses import replace

from llmc.architecture import Architecture, QueryGrowth
from llmc.compiler.families import llama, mistral
from llmc.compiler.families.family import VISION_TOWER, Family
from llmc.compiler.families.rope import read_rope, rope_section
from llmc.compiler.families.settings import Settings

_BETA = "llama_4_scaling_beta"
_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}
_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, _BETA: 0.1}


def _read(config: Settings, context: int) -> Architecture:
    if not rope_section(config).values:
        config = replace(config, values={**config.values, "rope_parameters": _YARN})
    section, growth = rope_section(config), None
    if section.values.get(_BETA):
        growth = QueryGrowth(rate=section.number(_BETA), period=section.count("original_max_position_embeddings"))
    rope = read_rope(config, llama.head_dim(config), context, rope_section(config, _BETA))
    windows = llama.read_windows(config, lambda layer: True)
    return llama.read_llama_like(config, context, windows, rope=rope, query_growth=growth)


_WEIGHTS = replace(
    llama.WEIGHTS,
    prefixes=("model.", "language_model.model.", "model.language_model.", "language_model.", ""),
    left_out=dict.fromkeys(("vision_tower.", "multi_modal_projector."), VISION_TOWER),
)
_DEFAULTS = {"max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}
MINISTRAL3 = Family(_read, _WEIGHTS, _DEFAULTS)
MISTRAL3 = replace(
    MINISTRAL3, text_families={"mistral": replace(mistral.MISTRAL, weights=_WEIGHTS), "ministral3": MINISTRAL3}
)
