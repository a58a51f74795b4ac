"""Granite 3.1 with 32 experts, 8 to a token, against transformers. It is 2.7 GB to download."""

import pytest
import transformers

from llmc.compiler.convert.weights import convert_weight
from llmc.compiler.gen_config.config import gen_config
from llmc.runtime.engine.engine import Engine
from llmc.runtime.frontend.tokenizer import load_tokenizer
from llmc.runtime.messages.request import EngineRequest
from tests import parity, tiny
from tests.conftest import Built
from tests.runtime.server.harness import Server

pytestmark = pytest.mark.real
MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTIONS = ["What is the capital of France?", "Write one line about the sea."]


def test_float32_logits_and_greedy_text_match(build, tmp_path):
    reference, tokenizer = tiny.reference(MODEL), transformers.AutoTokenizer.from_pretrained(MODEL)
    ids, requests, answers = tokenizer.encode(tiny.TEXT), [], []
    for number, question in enumerate(QUESTIONS):
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        answers.append(reference.generate(**inputs, do_sample=False, max_new_tokens=24)[0, len(prompt) :].tolist())
        requests.append(EngineRequest(number, prompt, len(answers[-1])))
    convert_weight(MODEL, tmp_path, "q0f32")
    gen_config(MODEL, tmp_path, "q0f32", context_window_size=4096)
    assert load_tokenizer(tmp_path).encode(tiny.TEXT, add_special_tokens=True) == ids
    with Built(None, tmp_path, build.library(tmp_path), "cpu").executor() as executor:
        assert parity.largest_error(executor, reference, texts=[ids[start:] for start in (0, 20, 40, 60)]) < 1e-3
        assert list(Engine(executor).generate(requests).values()) == answers
    (tmp_path / "weights.safetensors").unlink()


def test_serving_it_by_name_answers(tmp_path):
    with Server([MODEL], rigged=False, environment={"LLMC_HOME": str(tmp_path)}) as server:
        reply = server.chat(QUESTIONS[0]).choices[0]
    assert "Paris" in reply.message.content and reply.finish_reason == "stop"
