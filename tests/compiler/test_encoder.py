"""Models that see, from their checkpoints to their logits, against transformers."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from llmc.config import ModelConfig
from llmc.runtime.engine.engine import Engine
from llmc.runtime.engine.scheduler import Scheduler
from llmc.runtime.frontend.processor import InputProcessor
from llmc.runtime.frontend.requests import ChatRequest
from llmc.runtime.frontend.validation import parse_request
from llmc.runtime.messages.request import EngineRequest
from llmc.runtime.messages.step import EngineLimits, SamplingParams
from tests import parity, tiny, vision_models
from tests.commands import llmc, refused
from tests.vision_models import picture, user

IMAGES = [picture(0), picture(1, (90, 100)), picture(2, (150, 420))]
CHAT = [
    user(IMAGES[0], "What is this?"),
    {"role": "assistant", "content": "A fox."},
    user("And", IMAGES[1], IMAGES[2], "these?"),
]
ENDING = "<|im_end|>\n<|im_start|>assistant\n"
KINDS = ["internvl", "internvl-original", "internvl-6b", "internvl-6b-original", "idefics3"]


def chat_request(folder, messages):
    body = parse_request(ChatRequest, {"messages": messages, "max_tokens": 1})
    processor = InputProcessor(folder, ModelConfig.load(folder))
    (request,) = processor.prepare(body.to_prompt(), EngineLimits(256, 1, 100, 4096)).engine_requests
    return processor, dataclasses.replace(request, sampling=SamplingParams())


def prompt_logits(executor, request):
    """Of every token, in chunks that end inside tiles."""
    scheduler = Scheduler(executor.limits._replace(prefill_chunk_size=100))
    scheduler.add(dataclasses.replace(request, scored=0))
    steps = []
    while sum(map(len, steps)) < len(request.prompt):
        steps.append(executor.logits(scheduler.schedule(100, fresh_tiles=2).spans))
    return np.concatenate(steps)


def relative_errors(ours, theirs):
    return np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)


@pytest.mark.parametrize("device", parity.DEVICES)
@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_float32_logits_match(build, kind, shards, device):
    model = vision_models.built(build, kind, device=device, shards=shards)
    _, request = chat_request(model.folder, CHAT)
    expected = vision_models.reference_logits(
        vision_models.reference(build, kind), vision_models.shown(request), IMAGES
    )
    with model.executor() as executor:
        assert np.abs(prompt_logits(executor, request) - expected).max() < 1e-3


@pytest.mark.parametrize("device", parity.DEVICES)
def test_the_engine_gives_the_references_tokens_beside_a_stream(build, device):
    model = vision_models.built(build, device=device)
    _, request = chat_request(model.folder, CHAT)
    reference, tokens = vision_models.reference(build, "internvl-6b"), vision_models.shown(request)
    for _ in range(8):
        tokens.append(
            int(vision_models.reference_logits(reference, tokens, IMAGES)[-1, : vision_models.IMAGE_TOKEN + 3].argmax())
        )
    with model.executor() as executor:
        requests = [EngineRequest(-1, [5, 6], 40), dataclasses.replace(request, max_tokens=8, stop_tokens=frozenset())]
        assert Engine(executor).generate(requests)[request.id] == tokens[-8:]


@pytest.mark.parametrize(
    ("kind", "shards", "device"),
    [
        ("internvl-6b", 4, "cpu"),
        pytest.param("internvl-6b", 2, "cuda", marks=pytest.mark.gpu),
        pytest.param("idefics3", 1, "cuda", marks=pytest.mark.gpu),
        pytest.param("internvl-448", 1, "cuda", marks=pytest.mark.gpu),  # patches for the largest GEMMs
    ],
)
def test_a_quantized_encoder_is_as_close_as_rounding_allows(build, kind, shards, device):
    """On four ranks, one has no head at all."""
    model = vision_models.built(build, kind, "q8f16_1", device, shards)
    _, request = chat_request(model.folder, CHAT)
    reference = vision_models.reference(build, kind)
    exact = vision_models.reference_logits(reference, vision_models.shown(request), IMAGES)
    rounded = vision_models.rounded_logits(reference, vision_models.shown(request), IMAGES, int8_inputs=device == "cpu")
    with model.executor() as executor:
        errors, yardstick = relative_errors(prompt_logits(executor, request), exact), relative_errors(rounded, exact)
    assert errors.mean() < 2 * yardstick.mean() and errors.max() < 2 * yardstick.max()


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("internvl", "<|im_start|>user\n<img>###</img>\nHi"),
        ("internvl-original", "模型。<|im_end|>\n<|im_start|>user\n<img>###</img>\nHi"),
        ("idefics3", "user\n*<row_1_col_1>#*<row_1_col_2>#\n\n*<global-img>#*Hi"),
    ],
)
def test_each_kind_of_template_takes_images_and_text(build, kind, expected):
    folder = vision_models.built(build, kind).folder
    processor, request = chat_request(folder, [user(picture(0, (300, 150)), "Hi")])
    text = processor.detokenize(vision_models.shown(request)).replace("<fake_token_around_image>", "*")
    assert text.replace(processor.detokenize([vision_models.IMAGE_TOKEN]) * vision_models.TILE_TOKENS, "#").endswith(
        expected + ENDING
    )
    processor, request = chat_request(folder, [{"role": "user", "content": "Hi"}])
    assert processor.detokenize(request.prompt).endswith("user\nHi" + ENDING)


def test_layers_after_the_chosen_one_are_left_out(build, tmp_path):
    source = shutil.copytree(vision_models.checkpoint(build, "internvl"), tmp_path / "source")
    tiny.edit_json(source / "config.json", vision_feature_layer=-2)
    llmc(f"convert_weight {source} --quantization q0f32 -o {tmp_path}/out")
    layers = {name.split(".")[2] for name in load_file(tmp_path / "out/weights.safetensors") if "vision.layers" in name}
    assert layers == {"0"}


@pytest.mark.parametrize(
    ("outer", "inner", "words"),
    [
        ({"ps_version": ...}, {}, ["ps_version", "v2"]),
        ({"force_image_size": 336}, {}, ["force_image_size"]),
        ({"downsample_ratio": 0.2}, {}, ["12 patches", "5 at a time"]),
        ({}, {"intermediate_size": 64}, ["fc1.weight", "vision_config"]),
        ({}, {"num_hidden_layers": 1}, ["layers.1", "no place"]),
        ({}, {"qk_normalization": True}, ["no tensor", "q_norm"]),
        ({}, {"hidden_act": "relu"}, ["vision_config.hidden_act"]),
    ],
)
def test_a_config_that_does_not_fit_is_refused(build, tmp_path, outer, inner, words):
    source = shutil.copytree(vision_models.checkpoint(build, "internvl-original"), tmp_path / "source")
    vision = json.loads((source / "config.json").read_text())["vision_config"] | inner
    tiny.edit_json(source / "config.json", vision_config=vision, **outer)
    refused(f"convert_weight {source} --quantization q0f32 -o {tmp_path}/out", *words)


def test_a_damaged_encoder_is_refused(build, tmp_path):
    source = shutil.copytree(vision_models.checkpoint(build, "internvl-original"), tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    tensors["mlp1.1.weight"][3, 4] = float("nan")
    save_file(tensors, source / "model.safetensors")
    refused(f"convert_weight {source} --quantization q4f16_1 -o {tmp_path}/out", "mlp1.1", "NaN")


def test_the_plan_counts_the_encoder(build):
    model = vision_models.built(build)
    plan = json.loads(llmc(f"plan {model.folder} --device cpu --json").stdout)
    lines = {line["name"]: line["bytes"] for line in plan["lines"]}
    stored = sum(t.nbytes for name, t in load_file(model.folder / "weights.safetensors").items() if "vision." in name)
    assert stored <= lines["encoder weights"] < 1.3 * stored  # so small a model has much padding
    assert lines["encoder workspace"] > 4 * 145 * (96 + 3 * 96 + 2 * 96)  # the residual, qkv, and the cache
    assert lines["image embeddings"] == 32 * vision_models.TILE_TOKENS * 128 * 4


def test_a_text_model_stores_no_word_of_vision(build):
    assert "vision" not in (build().folder / "llmc-config.json").read_text()
