"""End-of-turn markers that are not single tokens: the config's `stop_strings`."""

import json

import pytest

from llmc.config import ModelConfig
from tests import tiny
from tests.runtime import scripted
from tests.runtime.server.scripted_server import ScriptedServer


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    """The tiny tokenizer has no <|end|>, so it spells that in several tokens."""
    folder = scripted.text_model(tmp_path_factory.mktemp("phi3"), "phi-3")
    assert ModelConfig.load(folder).stop_strings == ("<|end|>",)
    with ScriptedServer(folder) as server:
        yield server


def answer(server, *pieces, **fields):
    """The content and the finish reason, which must be the same streamed and whole."""
    fields["seed"] = server.reciting(*pieces)
    choice, chunks = server.chat(**fields).choices[0], [one.choices[0] for one in server.chat(stream=True, **fields)]
    streamed = "".join(chunk.delta.content or "" for chunk in chunks), chunks[-1].finish_reason
    assert streamed == (choice.message.content, choice.finish_reason)
    return streamed


def test_the_answer_ends_before_the_marker(phi3):
    assert answer(phi3, "Paris.<|end|>\n<|user|>\nAnd Rome?") == ("Paris.", "stop")
    assert answer(phi3, "a <|end of it") == ("a <|end of it", "stop")


def test_the_requests_own_stops_apply_too(phi3):
    assert answer(phi3, "a!b<|end|>c", stop="!") == ("a", "stop")
    assert answer(phi3, "a<|end|>b!c", stop="!") == ("a", "stop")


def test_ignore_eos_and_min_tokens_pass_over_it(phi3):
    count = len(phi3.tokenize("a<|end|>b"))
    assert answer(phi3, "a<|end|>b", ignore_eos=True, max_tokens=count) == ("a<|end|>b", "length")
    assert answer(phi3, "a<|end|>b", "<|end|>c", min_tokens=count) == ("a<|end|>b", "stop")


def test_it_does_not_cut_a_completion_or_a_structured_answer(phi3):
    assert phi3.whole(seed=phi3.reciting("a<|end|>b"), max_tokens=99)[0] == [("a<|end|>b", "stop")]
    wanted = {"type": "json_schema", "json_schema": {"schema": {"const": "a<|end|>b"}}}
    assert answer(phi3, response_format=wanted) == ('"a<|end|>b"', "stop")


def test_the_stops_of_an_mlc_folder(tmp_path):
    """They may be plain words, or hold a control token, which never reaches the text."""
    from llmc.compiler.gen_config.config import gen_config

    tiny.save_tokenizer(tmp_path / "mlc")
    roles, stops = {"user": "USER", "assistant": "ASSISTANT"}, ["THE END", "<|im_start|>USER"]
    config = {"model_type": "llama", "quantization": "q0f32", "model_config": tiny.SHAPE}
    config["conv_template"] = {"roles": roles, "seps": ["\n"], "stop_str": stops}
    (tmp_path / "mlc/mlc-chat-config.json").write_text(json.dumps(config))
    gen_config(str(tmp_path / "mlc"), tmp_path / "model", None)
    with ScriptedServer(tmp_path / "model") as server:
        assert answer(server, "Once. THE END Twice.") == ("Once. ", "stop")
        assert answer(server, "Once.", 1, "USER Twice.") == ("Once.", "stop")
