"""SmolLM2-135M-Instruct, which has 9 heads and 3 KV heads, against transformers."""

import pytest
import transformers

from llmc.runtime.engine.engine import Engine
from llmc.runtime.frontend.tokenizer import load_tokenizer
from llmc.runtime.messages.request import EngineRequest
from tests import parity, tiny
from tests.conftest import Built

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Write one line about the sea."]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from llmc.compiler.convert.weights import convert_weight
    from llmc.compiler.gen_config.config import gen_config

    folder = tmp_path_factory.mktemp("smol")
    convert_weight(MODEL, folder, "q0f32")
    gen_config(MODEL, folder, "q0f32")
    return folder


@pytest.fixture(scope="module")
def expected():
    """The reference, texts for the logits, and prompts with their greedy answers."""
    reference, tokenizer = tiny.reference(MODEL), transformers.AutoTokenizer.from_pretrained(MODEL)
    ids, answers = tokenizer.encode(tiny.TEXT), []
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        answer = reference.generate(**inputs, do_sample=False, max_new_tokens=12)[0, len(prompt) :].tolist()
        answers.append((prompt, answer))
    return reference, [ids[start:] for start in (0, 20, 40, 60)], answers


def test_text_gets_the_token_ids_that_transformers_gives(folder):
    expected = transformers.AutoTokenizer.from_pretrained(MODEL).encode(tiny.TEXT)
    assert load_tokenizer(folder).encode(tiny.TEXT, add_special_tokens=True) == expected


@pytest.mark.parametrize("shards", [1, *(pytest.param(shards, marks=pytest.mark.soak) for shards in (2, 3)), 4])
def test_float32_logits_and_greedy_text_match(build, folder, expected, shards):
    reference, texts, answers = expected
    with Built(None, folder, build.library(folder, tensor_parallel_shards=shards), "cpu").executor() as executor:
        assert parity.largest_error(executor, reference, texts=texts) < 1e-3
        requests = [EngineRequest(number, prompt, len(answer)) for number, (prompt, answer) in enumerate(answers)]
        assert list(Engine(executor).generate(requests).values()) == [answer for _, answer in answers]
