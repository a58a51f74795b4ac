"""Idefics3 and SmolVLM: a SigLIP encoder, and a grid whose tiles are labelled with their row and column."""

import math

from llmc.compiler.families.family import EncoderMap, VisionFamily
from llmc.compiler.families.settings import Settings
from llmc.compiler.families.vision_settings import ACTIVATIONS, check_processor, colours
from llmc.vision import EncoderArchitecture, Tiling, Vision

_AROUND = "<fake_token_around_image>"
_LANCZOS = 1


def _read(config: Settings, processor: Settings) -> Vision:
    vision = config.section("vision_config")
    vision.choice("num_channels", 3)
    side = vision.count("image_size", 224)
    check_processor(processor)
    processor.section("max_image_size").choice("longest_edge", side)
    encoder = EncoderArchitecture(
        tile_size=side,
        patch_size=vision.count("patch_size", 32),
        **colours(processor, (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
        hidden_size=vision.count("hidden_size", 1152),
        intermediate_size=vision.count("intermediate_size", 3072),
        num_layers=vision.count("num_hidden_layers", 12),
        num_heads=vision.count("num_attention_heads", 16),
        norm_eps=vision.number("layer_norm_eps", 1e-6),
        activation=ACTIVATIONS[vision.choice("hidden_act", "gelu_pytorch_tanh", "gelu")],
        last_norm=True,
        merge=config.count("scale_factor", 2),
        projector="linear",
    )
    longest_edge = processor.section("size").count("longest_edge", 4 * side)
    tiling = Tiling(
        grid="longest_edge",
        resample=processor.count("resample", _LANCZOS, least=0),
        max_tiles=math.ceil(longest_edge / side) ** 2 if processor.flag("do_image_splitting", True) else 1,
        longest_edge=longest_edge,
        token="<image>",
        before_tile=_AROUND + "<row_{row}_col_{column}>",
        after_row="\n",
        after_grid="\n",
        before_overview=_AROUND + "<global-img>",
        closing=_AROUND,
    )
    return Vision(encoder=encoder, tiling=tiling)


_WEIGHTS = EncoderMap(
    model={
        "patches": "vision_model.embeddings.patch_embedding",
        "norm": "vision_model.post_layernorm",
        "projector": "connector.modality_projection.proj",
    },
    positions="vision_model.embeddings.position_embedding.weight",
    layer_prefix="vision_model.encoder.layers.{}.",
    layer={
        "attention_norm": "layer_norm1",
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "out": "self_attn.out_proj",
        "mlp_norm": "layer_norm2",
        "up": "mlp.fc1",
        "down": "mlp.fc2",
    },
    roots=("vision_model.", "connector."),
)

IDEFICS3 = VisionFamily(_read, _WEIGHTS, "text_config", "llama", ("model.text_model.", "text_model.", ""))
