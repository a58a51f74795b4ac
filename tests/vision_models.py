"""Tiny random models that see, pictures to show them, and what transformers makes of both."""

import base64
import copy
import io
import json
import re

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import GotOcr2ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests import parity, tiny
from tests.conftest import Built

IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
IMAGE_TOKEN = 512
SIDE, MAX_TILES, TILE_TOKENS = 168, 6, 36  # InternVL's 145 positions end inside a page, and take two attention segments
_TEXT = tiny.SHAPE | {"vocab_size": 576}
_VISION = {"intermediate_size": 200, "num_hidden_layers": 2, "image_size": SIDE, "patch_size": 14}
# Three heads do not divide among two ranks, and heads of 24 are not whole groups of columns.
_LIKE_300M = _VISION | {"hidden_size": 72, "num_attention_heads": 3, "attention_bias": True}
_LIKE_6B = _VISION | {"hidden_size": 96, "num_attention_heads": 3, "norm_type": "rms_norm", "use_qk_norm": True}
_FULL_TILES = _LIKE_6B | {"image_size": 448, "hidden_size": 256, "num_attention_heads": 2}
_GRID_TOKENS = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_PARTS_ONLY = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<image>' if part.type == 'image' }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_ORIGINAL_NAMES = {
    r"^vision_tower": "vision_model",
    r"cls_token": "class_embedding",
    r"position_embeddings": "position_embedding",
    r"patch_embeddings\.projection": "patch_embedding",
    r"encoder\.layer\.": "encoder.layers.",
    r"attention\.projection_layer": "attn.proj",
    r"attention\.": "attn.",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"lambda_": "ls",
    r"multi_modal_projector\.layer_norm": "mlp1.0",
    r"multi_modal_projector\.linear_1": "mlp1.1",
    r"multi_modal_projector\.linear_2": "mlp1.3",
}


def picture(seed, size=(300, 200)):
    """Coloured blots on noise, so that no two tiles are alike."""
    random = np.random.default_rng(seed)
    image = Image.fromarray(random.integers(0, 60, (size[1], size[0], 3), np.uint8) + np.uint8(random.integers(190)))
    for _ in range(12):
        (left, right), (top, bottom) = (sorted(random.integers(0, length, 2).tolist()) for length in size)
        ImageDraw.Draw(image).ellipse((left, top, right, bottom), tuple(random.integers(0, 256, 3).tolist()))
    return image


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def url(image):
    return "data:image/png;base64," + base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()


def user(*contents):
    """A message of texts, of images as OpenAI's parts, and of any dicts as they are."""

    def part(content):
        if isinstance(content, str | dict):
            return {"type": "text", "text": content} if isinstance(content, str) else content
        return {"type": "image_url", "image_url": {"url": url(content)}}

    return {"role": "user", "content": [part(content) for content in contents]}


def _randomized(model):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(generator=generator)
            if name.endswith("bias") or "position_embedding" in name or "cls_token" in name:
                parameter *= 0.3
            elif parameter.ndim == 1:
                parameter.mul_(0.2).add_(0.6 if "lambda" in name else 1.0)
            else:
                parameter *= (1.5 if "q_proj" in name or "k_proj" in name else 1) / parameter[0].numel() ** 0.5
    return model.float().eval()


def _save_tokenizer(folder, tokens):
    tiny.save_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(tokens)
    tokenizer.save(str(folder / "tokenizer.json"))


def _save_internvl(folder, vision):
    config = transformers.InternVLConfig(
        vision_config=dict(vision),
        text_config=_TEXT | {"model_type": "qwen2"},
        image_token_id=IMAGE_TOKEN,
        tie_word_embeddings=False,
    )
    _randomized(transformers.InternVLForConditionalGeneration(config)).save_pretrained(folder)
    size = {"height": vision["image_size"], "width": vision["image_size"]}
    GotOcr2ImageProcessorPil(size=size, max_patches=MAX_TILES, **IMAGENET).save_pretrained(folder)
    _save_tokenizer(folder, ["<IMG_CONTEXT>", "<img>", "</img>"])


def _save_idefics3(folder):
    vision = _VISION | {"hidden_size": 72, "num_attention_heads": 3, "image_size": SIDE + 6}  # as 384 is to 14
    config = transformers.Idefics3Config(
        vision_config=vision, text_config=_TEXT | {"model_type": "llama"}, image_token_id=IMAGE_TOKEN, pad_token_id=0
    )
    _randomized(transformers.Idefics3ForConditionalGeneration(config)).save_pretrained(folder)
    sizes = {"size": {"longest_edge": 2 * (SIDE + 6)}, "max_image_size": {"longest_edge": SIDE + 6}}
    Idefics3ImageProcessorPil(**sizes).save_pretrained(folder)
    _save_tokenizer(folder, ["<image>", "<fake_token_around_image>", "<global-img>", *_GRID_TOKENS])
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=_PARTS_ONLY)


def _save_original(folder, source):
    """The same model as InternVLChatModel saves it."""
    tensors = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        for pattern, replacement in _ORIGINAL_NAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    for name in [name for name in tensors if ".attn.q_proj." in name]:
        parts = [tensors.pop(name.replace("q_proj", part)) for part in ("q_proj", "k_proj", "v_proj")]
        tensors[name.replace("q_proj", "qkv")] = torch.cat(parts)
    _save_tokenizer(folder, ["<IMG_CONTEXT>", "<img>", "</img>"])
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    theirs = config["vision_config"]
    vision = _VISION | {key: theirs[key] for key in ("hidden_size", "num_attention_heads")}
    vision |= {"qk_normalization": theirs["use_qk_norm"], "qkv_bias": theirs["attention_bias"], "hidden_act": "gelu"}
    vision |= {"norm_type": "layer_norm"} if theirs["norm_type"] == "layer_norm" else {}  # 1.5's configs have none
    fields = {
        "architectures": ["InternVLChatModel"],
        "model_type": "internvl_chat",
        "llm_config": config["text_config"],
        "vision_config": vision | {"model_type": "intern_vit_6b"},
        "downsample_ratio": 0.5,
        "dynamic_image_size": True,
        "force_image_size": SIDE,
        "max_dynamic_patch": MAX_TILES,
        "min_dynamic_patch": 1,
        "ps_version": "v2",
        "select_layer": -1,
        "template": "internvl2_5",
        "use_thumbnail": True,
    }
    (folder / "config.json").write_text(json.dumps(fields))


def checkpoint(build, kind):
    """`kind` is idefics3, internvl-448, internvl or internvl-6b, or one of the last two with -original after it."""
    folder = build.root / kind
    transformers.utils.logging.disable_progress_bar()
    if not folder.exists():
        if kind.endswith("-original"):
            _save_original(folder, checkpoint(build, kind.removesuffix("-original")))
        elif kind == "idefics3":
            _save_idefics3(folder)
        else:
            _save_internvl(folder, {"internvl": _LIKE_300M, "internvl-6b": _LIKE_6B, "internvl-448": _FULL_TILES}[kind])
    return folder


def built(build, kind="internvl-6b", quantization="q0f32", device="cpu", shards=1):
    from llmc.compiler.convert.weights import convert_weight
    from llmc.compiler.gen_config.config import gen_config

    source, folder = checkpoint(build, kind), build.root / f"{kind}-{quantization}"
    if not folder.exists():
        convert_weight(str(source), folder, quantization)
        gen_config(str(source), folder, quantization)
    library = build.library(folder, device, tensor_parallel_shards=shards)
    return Built(source, folder, library, "cpu" if device == "cpu" else "cuda:" + ",".join("0" * shards))


def reference(build, kind):
    folder = checkpoint(build, kind.removesuffix("-original"))
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()


def reference_logits(model, tokens, images):
    """[tokens, vocabulary], with the images through transformers' own processor."""
    if model.config.model_type == "idefics3":
        inputs = Idefics3ImageProcessorPil.from_pretrained(model.name_or_path)([images], return_tensors="pt")
    else:
        processor = GotOcr2ImageProcessorPil.from_pretrained(model.name_or_path)
        inputs = processor(images, crop_to_patches=True, return_tensors="pt")
    with torch.no_grad():
        return model(torch.tensor([tokens]), pixel_values=inputs["pixel_values"], use_cache=False).logits[0].numpy()


def shown(request):
    """An engine request's prompt as transformers has it."""
    return [IMAGE_TOKEN if token >= 1 << 30 else token for token in request.prompt]


def rounded_logits(model, tokens, images, int8_inputs):
    """The same with every matrix in 8 bits, a scale for each 32, and with the device's rounding of activations."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            width = module.weight.shape[1]
            groups = torch.nn.functional.pad(module.weight.data, (0, -width % 32)).unflatten(-1, (-1, 32))
            scale = groups.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
            module.weight.data = ((groups / scale).round() * scale).flatten(-2)[:, :width]
    with parity.rounding(model, torch.float16, int8_inputs):
        return reference_logits(model, tokens, images)
