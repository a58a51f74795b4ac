"""SmolVLM-256M-Instruct on drawn pictures. They are wide, which makes 5 tiles of each and not 17."""

import json

import pytest
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

import llmc
from llmc.compiler.convert.weights import convert_weight
from llmc.compiler.gen_config.config import gen_config
from llmc.config import CONFIG_FILE

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
NEW_TOKENS = 12
TILE_EDGE, FULL_EDGE = 512, 2048  # pixels; the model scales a picture to the second, and each tile takes seconds


def drawn():
    """Each picture, a question, and a word that any sensible answer has."""
    circle, word = Image.new("RGB", (1000, 240), "white"), Image.new("RGB", (1000, 240), "yellow")
    ImageDraw.Draw(circle).circle((400, 120), 100, "red")
    ImageDraw.Draw(word).text((500, 120), "GARDEN", "black", ImageFont.load_default(140), "mm")
    return [(circle, "What colour is the shape?", "red"), (word, "What does the text say?", "garden")]


def chat(image, question):
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": question}]}]


@pytest.fixture
def answers(build, tmp_path):
    def answer(quantization, pictures, longest_edge=FULL_EDGE):
        convert_weight(MODEL, tmp_path, quantization)
        gen_config(MODEL, tmp_path, quantization)
        config = json.loads((tmp_path / CONFIG_FILE).read_text())
        assert config["vision"]["tiling"]["longest_edge"] == FULL_EDGE
        config["vision"]["tiling"]["longest_edge"] = longest_edge
        (tmp_path / CONFIG_FILE).write_text(json.dumps(config))
        with llmc.LLM(tmp_path, model_lib=build.library(tmp_path)) as llm:
            chats = [chat(image, question) for image, question, _ in pictures]
            return llm.chat(chats, temperature=0, max_tokens=NEW_TOKENS)

    return answer


@pytest.mark.parametrize(
    ("count", "longest_edge"),
    [pytest.param(1, TILE_EDGE, id="one tile"), pytest.param(2, FULL_EDGE, id="all tiles", marks=pytest.mark.soak)],
)
def test_float32_gives_transformers_greedy_text(answers, count, longest_edge):
    pictures, processor = drawn()[:count], transformers.AutoProcessor.from_pretrained(MODEL)
    processor.image_processor.size = {"longest_edge": longest_edge}
    outputs = answers("q0f32", pictures, longest_edge)
    reference = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    for (image, question, word), output in zip(pictures, outputs, strict=True):
        text = processor.apply_chat_template(chat(image, question), add_generation_prompt=True)
        inputs = processor(text=text, images=[image], return_tensors="pt")
        tokens = reference.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)[0].tolist()
        assert output.prompt_tokens == inputs["input_ids"].shape[1]
        assert output.token_ids == tokens[output.prompt_tokens :] and word in output.text.lower()


@pytest.mark.soak
def test_four_bits_answer_sensibly(answers):
    for (_, _, word), output in zip(drawn(), answers("q4f16_1", drawn()), strict=True):
        assert word in output.text.lower()
