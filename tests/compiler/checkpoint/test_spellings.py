"""Text and JSON files as editors, other systems and accidents leave them."""

import json
import re

import pytest

from llmc.cli.train_medusa import _read_prompts
from llmc.compiler.gen_config.config import gen_config, read_config
from llmc.config import ModelConfig
from llmc.conv_templates.named import choose_template
from llmc.errors import LlmcError
from tests import tiny

CONFIG = tiny.SHAPE | {"model_type": "llama"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", " \n\t\n"])
def test_a_file_of_prompts(tmp_path, ending, encoding):
    (path := tmp_path / "prompts.txt").write_bytes(f"Un café{ending}Two{ending}".encode(encoding))
    assert _read_prompts(path) == ["Un café", "Two"]


def test_whole_numbers_may_have_a_point(tmp_path):
    def with_points(text):
        return json.dumps(json.loads(text, parse_int=float))

    tiny.save_tokenizer(source := tmp_path / "checkpoint")
    (source / "config.json").write_text(text := json.dumps(CONFIG | {"eos_token_id": [2, 7]}))
    wanted = gen_config(str(source), tmp_path, "q0f32")
    (source / "config.json").write_text(with_points(text))
    assert gen_config(str(source), tmp_path, "q0f32") == wanted
    (stored := tmp_path / "llmc-config.json").write_text(with_points(wanted.model_dump_json()))
    assert ModelConfig.load(stored) == wanted


def test_an_empty_template_is_refused(tmp_path):
    (path := tmp_path / "mine.jinja").write_text("\n")
    with pytest.raises(LlmcError, match="is empty"):
        choose_template(str(path))


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (r'"name": "\ud800"', r"has \ud800, which is only half"),
        ('"name": ' + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ('"vocab_size": ' + "9" * 5000, "thousands of digits"),
        ('"vocab_size": ' + "9" * 400, "should be a whole number"),
        ('"num_hidden_layers": 2000000000', "at most 1,024"),
        ('"head_dim": 2000000000', "at most 131,072"),
        ('"intermediate_size": 2000000000', "which no model has"),
        ('"rope_theta": 1, "rope_scaling": {"type": "yarn", "factor": 2}', "numbers that make no model"),
    ],
    ids=range(8),
)
def test_an_absurd_config_is_refused_by_its_cause(tmp_path, entry, words):
    (tmp_path / "config.json").write_text(f"{json.dumps(CONFIG)[:-1]}, {entry}}}")
    with pytest.raises(LlmcError, match=re.escape(words)):
        read_config(str(tmp_path), "q0f32")


@pytest.mark.parametrize("token", [2**31, 2**64])
def test_an_absurd_token_id_is_refused(tmp_path, token):
    tiny.save_tokenizer(source := tmp_path / "checkpoint")
    (source / "config.json").write_text(json.dumps(CONFIG))
    tiny.edit_json(source / "tokenizer_config.json", added_tokens_decoder={str(token): {"content": "<new>"}})
    with pytest.raises(LlmcError, match=f"the id {token}"):
        gen_config(str(source), tmp_path, "q0f32")
