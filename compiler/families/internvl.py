"""InternVL, in its makers' layout (InternVLChatModel) and in transformers'."""

import json
from typing import Any

from llmc.compiler.families.family import EncoderMap, VisionFamily
from llmc.compiler.families.settings import Settings
from llmc.compiler.families.vision_settings import ACTIVATIONS, check_processor, colours, square_side
from llmc.conv_templates.named import Template
from llmc.vision import EncoderArchitecture, Tiling, Vision

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
_BICUBIC = 3
_MARKUP: dict[str, Any] = {"token": "<IMG_CONTEXT>", "opening": "<img>", "closing": "</img>"}

# The makers keep their chat formats in code: what starts a turn, what ends it, and the system message trained with.
_SYSTEM_2 = (
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。"  # noqa: RUF001
)
_SYSTEM_2_5 = (
    "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"  # noqa: RUF001
)
_CHATS = {
    "Hermes-2": ("<|im_start|>%s\n", "<|im_end|>", _SYSTEM_2),
    "internlm2-chat": ("<|im_start|>%s\n", "<|im_end|>", _SYSTEM_2),
    "phi3-chat": ("<|%s|>\n", "<|end|>", _SYSTEM_2),
    "internvl2_5": ("<|im_start|>%s\n", "<|im_end|>\n", _SYSTEM_2_5),
}
_TEMPLATE = """\
{%- set opening, start, end, system = SETTINGS %}
{{- opening }}
{%- if messages[0].role != 'system' %}
    {{- start % 'system' + system + end }}
{%- endif %}
{%- for message in messages %}
    {{- start % message.role + message.content + end }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- start % 'assistant' }}
{%- endif %}
"""


def _encoder(config: Settings, layer_key: str, **fields: Any) -> EncoderArchitecture:
    vision = config.section("vision_config")
    vision.choice("num_channels", 3)
    merge = round(1 / config.number("downsample_ratio", 0.5))
    if abs(merge * config.number("downsample_ratio", 0.5) - 1) > 1e-6:
        config.refuse("downsample_ratio", "It implements 1 over a whole number.")
    # The layers after the one whose output is taken are left out.
    layers = vision.count("num_hidden_layers", 24)
    chosen = config.count(layer_key, -1, least=-layers)
    if not -layers <= chosen <= layers:
        config.malformed(layer_key, f"one of {layers} layers")
    return EncoderArchitecture(
        tile_size=square_side(vision, "image_size", 448),
        patch_size=square_side(vision, "patch_size", 14),
        class_token=True,
        hidden_size=vision.count("hidden_size", 1024),
        intermediate_size=vision.count("intermediate_size", 4096),
        num_layers=chosen % (layers + 1),
        num_heads=vision.count("num_attention_heads", 16),
        norm_eps=vision.number("layer_norm_eps", 1e-6),
        activation=ACTIVATIONS[vision.choice("hidden_act", *ACTIVATIONS)],
        merge=merge,
        projector="mlp",
        **fields,
    )


def _read_original(config: Settings, _: Settings) -> Vision:
    """Its preprocessor_config.json is a leftover that the makers' code does not read."""
    vision = config.section("vision_config")
    config.with_defaults(ps_version="v1").choice("ps_version", "v2")
    config.choice("pad2square", False)
    config.choice("force_image_size", square_side(vision, "image_size", 448))
    vision.choice("use_moe", False)
    encoder = _encoder(
        config,
        "select_layer",
        mean=_MEAN,
        deviation=_DEVIATION,
        norm=vision.choice("norm_type", "rms_norm", "layer_norm").removesuffix("_norm"),
        qk_norm=vision.flag("qk_normalization", True),
        qkv_bias=vision.flag("qkv_bias", False),
    )
    dynamic = config.flag("dynamic_image_size", False)
    tiling = Tiling(
        grid="closest_ratio",
        resample=_BICUBIC,
        min_tiles=config.count("min_dynamic_patch", 1) if dynamic else 1,
        max_tiles=config.count("max_dynamic_patch", 6) if dynamic else 1,
        overview=config.flag("use_thumbnail", False),
        **_MARKUP,
    )
    return Vision(encoder=encoder, tiling=tiling)


def _read_transformers(config: Settings, processor: Settings) -> Vision:
    vision = config.section("vision_config")
    config.choice("vision_feature_select_strategy", "default")
    config.choice("projector_hidden_act", "gelu")
    vision.choice("use_absolute_position_embeddings", True)
    check_processor(processor)
    encoder = _encoder(
        config,
        "vision_feature_layer",
        **colours(processor, _MEAN, _DEVIATION),
        norm=vision.choice("norm_type", "layer_norm", "rms_norm").removesuffix("_norm"),
        qk_norm=vision.flag("use_qk_norm", False),
        qkv_bias=vision.flag("attention_bias", False),
        last_norm=not vision.flag("use_mean_pooling", True) and config.values.get("vision_feature_layer", -1) == -1,
    )
    for key in ("height", "width"):
        processor.section("size").choice(key, encoder.tile_size)
    # InternVLProcessor asks for a grid, whatever the file's crop_to_patches says.
    tiling = Tiling(
        grid="closest_ratio",
        resample=processor.count("resample", _BICUBIC, least=0),
        min_tiles=processor.count("min_patches", 1),
        max_tiles=processor.count("max_patches", 12),
        **_MARKUP,
    )
    return Vision(encoder=encoder, tiling=tiling)


def _template(config: Settings, opening: str) -> Template | None:
    if (chat := _CHATS.get(str(config.values.get("template")))) is None:
        return None
    start, end, system = chat
    settings = json.dumps([opening, start, end, str(config.values.get("system_message") or system)], ensure_ascii=False)
    return Template(None, _TEMPLATE.replace("SETTINGS", settings), (end.strip(),))


_ORIGINAL = EncoderMap(
    model={
        "patches": "vision_model.embeddings.patch_embedding",
        "projector_norm": "mlp1.0",
        "projector_up": "mlp1.1",
        "projector": "mlp1.3",
    },
    positions="vision_model.embeddings.position_embedding",
    class_token="vision_model.embeddings.class_embedding",
    layer_prefix="vision_model.encoder.layers.{}.",
    layer={
        "attention_norm": "norm1",
        "qkv": "attn.qkv",
        "query_norm": "attn.q_norm",
        "key_norm": "attn.k_norm",
        "out": "attn.proj",
        "mlp_norm": "norm2",
        "up": "mlp.fc1",
        "down": "mlp.fc2",
    },
    scales={"out": "ls1", "down": "ls2"},
    roots=("vision_model.", "mlp1."),
)
_TRANSFORMERS = EncoderMap(
    model={
        "patches": "vision_tower.embeddings.patch_embeddings.projection",
        "norm": "vision_tower.layernorm",
        "projector_norm": "multi_modal_projector.layer_norm",
        "projector_up": "multi_modal_projector.linear_1",
        "projector": "multi_modal_projector.linear_2",
    },
    positions="vision_tower.embeddings.position_embeddings",
    class_token="vision_tower.embeddings.cls_token",
    layer_prefix="vision_tower.encoder.layer.{}.",
    layer={
        "attention_norm": "layernorm_before",
        "qkv": ("attention.q_proj", "attention.k_proj", "attention.v_proj"),
        "query_norm": "attention.q_norm",
        "key_norm": "attention.k_norm",
        "out": "attention.projection_layer",
        "mlp_norm": "layernorm_after",
        "up": "mlp.fc1",
        "down": "mlp.fc2",
    },
    scales={"out": "lambda_1", "down": "lambda_2"},
    roots=("vision_tower.", "multi_modal_projector."),
    unused=("vision_tower.embeddings.mask_token", "vision_tower.layernorm."),
)
_TEXT_PREFIXES = ("language_model.model.", "model.language_model.", "language_model.", "")

INTERNVL_CHAT = VisionFamily(_read_original, _ORIGINAL, "llm_config", None, _TEXT_PREFIXES, _template)
INTERNVL = VisionFamily(_read_transformers, _TRANSFORMERS, "text_config", "qwen2", _TEXT_PREFIXES)
