"""From a request's fields to what the engine is asked."""

import pytest

from llmc.config import ModelConfig, SamplingDefaults
from llmc.runtime.frontend.processor import InputProcessor
from llmc.runtime.frontend.requests import CompletionRequest
from llmc.runtime.frontend.validation import parse_request
from llmc.runtime.messages.step import SamplingParams
from tests.runtime import scripted

DEFAULTS = {"temperature": 0.9, "top_k": 5, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.2}


@pytest.mark.parametrize(
    ("fields", "changes"),
    [
        ({}, {}),
        ({"temperature": None}, {}),
        ({"top_k": -1}, {"top_k": 0}),
        ({"top_p": 0}, {"top_p": 1.0, "temperature": 0.0}),
        *(({name: 1}, {name: 1}) for name in DEFAULTS),
    ],
)
def test_sampling_defaults_come_from_the_config_and_a_request_overrides_them(text_model, fields, changes):
    config = ModelConfig.load(text_model).model_copy(update={"sampling": SamplingDefaults(**DEFAULTS)})
    prompt = parse_request(CompletionRequest, {"prompt": "a", "seed": 3} | fields).to_prompt()
    (request,) = InputProcessor(text_model, config).prepare(prompt, scripted.LIMITS).engine_requests
    assert request.sampling == SamplingParams(seed=3, **DEFAULTS | changes)
