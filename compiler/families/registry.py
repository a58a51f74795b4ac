"""The families by `model_type`, and the reading of a config by its family."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import pydantic

from llmc.architecture import Architecture
from llmc.compiler.families import (
    bert,
    deepseek_v3,
    gemma,
    gemma4,
    glm,
    glm4_moe,
    gpt2,
    gpt_oss,
    granite,
    granite_hybrid,
    idefics3,
    internlm2,
    internvl,
    lfm2,
    llama,
    ministral3,
    mistral,
    mixtral,
    nemotron_h,
    olmo3,
    olmoe,
    phi3,
    qwen,
    qwen3_5,
    qwen_moe,
    smollm3,
)
from llmc.compiler.families.family import Family, VisionFamily
from llmc.compiler.families.rope import default_context
from llmc.compiler.families.settings import Settings
from llmc.errors import LlmcError
from llmc.pooling import ENCODER_TYPES
from llmc.vision import Vision

FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "internlm2": internlm2.INTERNLM2,
    "chatglm": glm.CHATGLM,
    "glm": glm.GLM,
    "glm4": glm.GLM,
    "phi3": phi3.PHI3,
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.GEMMA3,
    "gemma3_text": gemma.GEMMA3,
    "gemma4": gemma4.GEMMA4,
    "gemma4_text": gemma4.GEMMA4,
    "gemma4_unified": gemma4.GEMMA4_UNIFIED,
    "gemma4_unified_text": gemma4.GEMMA4_UNIFIED,
    "gpt2": gpt2.GPT2,
    "smollm3": smollm3.SMOLLM3,
    "granite": granite.GRANITE,
    "granitemoe": granite.GRANITE_MOE,
    "mixtral": mixtral.MIXTRAL,
    "qwen2_moe": qwen_moe.QWEN2_MOE,
    "qwen3_moe": qwen_moe.QWEN3_MOE,
    "olmoe": olmoe.OLMOE,
    "glm4_moe": glm4_moe.GLM4_MOE,
    "glm4_moe_lite": deepseek_v3.GLM4_MOE_LITE,
    "deepseek_v3": deepseek_v3.DEEPSEEK_V3,
    "gpt_oss": gpt_oss.GPT_OSS,
    "qwen3_5": qwen3_5.QWEN3_5,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_5_moe": qwen3_5.QWEN3_5_MOE,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE,
    "qwen3_next": qwen3_5.QWEN3_NEXT,
    "nemotron_h": nemotron_h.NEMOTRON_H,
    "granitemoehybrid": granite_hybrid.GRANITE_HYBRID,
    "lfm2": lfm2.LFM2,
    "ministral3": ministral3.MINISTRAL3,
    "mistral3": ministral3.MISTRAL3,
    "olmo3": olmo3.OLMO3,
    **dict.fromkeys(ENCODER_TYPES, bert.BERT),
}
VISION_FAMILIES = {
    "internvl_chat": internvl.INTERNVL_CHAT,
    "internvl": internvl.INTERNVL,
    "idefics3": idefics3.IDEFICS3,
    "smolvlm": idefics3.IDEFICS3,
}

_LONGEST_AXIS = 1 << 22  # of a weight. Rows are listed before any tensor is read, so more would use up the memory.

# What llmc lacks for some well-known model types.
_LACKING = {
    **dict.fromkeys(
        ("qwen4_exp", "qwen4_exp_text"), "several residual streams, n-gram embeddings and indexed attention"
    ),
    **dict.fromkeys(("gemma3n", "gemma3n_text"), "several residual streams (AltUp)"),
    "deepseek_v2": "a router that scores each group by its best expert",
    "deepseek_v32": "indexed attention",
}

# Keys with which derived models change the maths but keep a known model_type, and the values that change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), (0, 1)),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"), (1,)),
    **dict.fromkeys(("scale_emb",), (1,)),
    **dict.fromkeys(("scale_depth", "attention_multiplier", "clip_qkv", "attention_chunk_size"), (None,)),
    **dict.fromkeys(("kv_lora_rank", "no_rope_layers", "dual_chunk_attention_config", "per_layer_config"), (None,)),
    **dict.fromkeys(("alibi", "rope_interleaved", "use_parallel_residual", "parallel_attn"), (False,)),
    **dict.fromkeys(("use_qk_norm", "qk_layernorm", "use_logn_attn", "use_mrope", "is_encoder_decoder"), (False,)),
    "is_causal": (True,),
}


class VisionSource(NamedTuple):
    model_type: str
    family: VisionFamily
    vision: Vision
    settings: Settings  # the encoder's part of the config


class Described(NamedTuple):
    model_type: str  # the decoder's
    family: Family
    architecture: Architecture
    context_window_size: int
    trained_context: int
    text: Settings  # the text model's part of the config
    vision_source: VisionSource | None = None


def describe(config: Settings, context: int | None = None, model_type: str | None = None) -> Described:
    """`model_type` replaces the config's own. `context` defaults to the model's."""
    model_type = model_type or config.values.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        classes = config.values.get("architectures")
        named = f" ({classes[0]})" if classes and isinstance(classes, list) else ""
        fault = f"does not implement model_type {model_type!r}{named}" if model_type else "finds no model_type"
        fault += f", which needs {_LACKING[str(model_type)]}" if str(model_type) in _LACKING else ""
        raise LlmcError(f"{config.source}: llmc {fault}.\nIt runs {', '.join(FAMILIES | VISION_FAMILIES)}.")
    family = FAMILIES[model_type]
    text = config.section("text_config") if "text_config" in config else config
    if family.text_families:
        family = family.text_families[text.choice("model_type", *family.text_families)]
    outer = {key: config.values[key] for key in ["tie_word_embeddings"] if key in config}  # transformers goes by it
    text = replace(text, values={**family.defaults, **text.values, **outer, "model_type": model_type})
    for key, neutral in _NEUTRAL.items():
        if key in text and key not in family.honours and text.values[key] not in (*neutral, {}):
            text.refuse(key)
    context_key = family.key("max_position_embeddings")
    context = context or default_context(text, context_key)
    with _checking(config):
        architecture = family.read(text, context)
    if huge := next((weight for weight in architecture.weights() if max(weight.shape) > _LONGEST_AXIS), None):
        raise LlmcError(f"{config.source} makes {huge.name} {list(huge.shape)}, which no model has. Correct the file.")
    if family.weights_for:
        family = replace(family, weights=family.weights_for(text))
    return Described(model_type, family, architecture, context, text.count(context_key), text)


def describe_vision(config: Settings, processor: Settings, context: int | None, model_type: str) -> Described:
    """The same for one of VISION_FAMILIES. `processor` is the config of its image processor."""
    family = VISION_FAMILIES[model_type]
    text = config.section(family.text_key).with_defaults(model_type=family.text_type)
    if family.text_key == "text_config" and "tie_word_embeddings" in config:  # transformers goes by the outer one
        text = replace(text, values={**text.values, "tie_word_embeddings": config.flag("tie_word_embeddings", False)})
    described = describe(text, context)
    for key in ("embedding_multiplier", "residual_multiplier"):  # they would have to scale an image's embeddings too
        if text.number(key, 1.0) != 1:
            text.refuse(key, "It implements that only in a model without a vision encoder.")
    with _checking(config):
        vision_source = VisionSource(
            model_type, family, family.read(config, processor), config.section("vision_config")
        )
    weights = described.family.weights
    weights = replace(weights, prefixes=family.text_prefixes, foreign=(*weights.foreign, *family.weights.roots))
    return described._replace(family=replace(described.family, weights=weights), vision_source=vision_source)


@contextlib.contextmanager
def _checking(config: Settings) -> Iterator[None]:
    try:
        yield
    except pydantic.ValidationError as error:
        fault = ": ".join([*map(str, error.errors()[0]["loc"]), error.errors()[0]["msg"].removeprefix("Value error, ")])
        raise LlmcError(f"{config.source} describes a shape that llmc cannot run: {fault}.") from error
    except ArithmeticError as error:  # such as RoPE's frequencies with a base of 1
        raise LlmcError(f"{config.source} has numbers that make no model: {error}. Correct the file.") from error
