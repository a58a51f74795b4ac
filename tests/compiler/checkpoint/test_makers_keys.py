"""Keys of configs and tokenizer files, read as their makers read them."""

import json

import pytest
import transformers
from tokenizers import pre_tokenizers

from llmc.compiler.checkpoint.importers import find_importer
from llmc.compiler.checkpoint.source import Source
from llmc.compiler.checkpoint.tokenizer import named_tokens, read_tokenizer, tokenizer_settings
from llmc.compiler.families.settings import Settings
from llmc.errors import LlmcError


def importer(folder, packing):
    return find_importer(Source(str(folder)), Settings({"quantization_config": packing}, "config.json"))


@pytest.mark.parametrize(
    ("packing", "words"),
    [
        ({"group_size": 64, "bits": 4}, "names no quant_method"),  # MLX
        ({"load_in_8bit": True}, "names no quant_method"),  # early bitsandbytes
        ({"quant_method": "awq", "backend": "llm-awq", "version": "gemm"}, 'backend = "llm-awq"'),
        ({"quant_method": "awq", "checkpoint_format": "gemv"}, 'checkpoint_format = "gemv"'),
    ],
)
def test_other_packings_are_not_taken_for_known_ones(tmp_path, packing, words):
    with pytest.raises(LlmcError, match=words):
        importer(tmp_path, packing)


def test_spellings_and_defaults_of_packings(tmp_path):
    assert importer(tmp_path, {"quant_method": "gptq", "checkpoint_format": "GPTQ_V2"}).version == 2
    assert importer(tmp_path, {"bits": 4, "desc_act": False}).version == 1
    assert importer(tmp_path, {"quant_method": "awq", "version": "Gemm"}).format.name == "awq"
    groups = {"group_0": {"weights": {"group_size": 32}}}
    assert importer(tmp_path, {"quant_method": "compressed-tensors", "config_groups": groups}).format.bits == 8


@pytest.mark.parametrize("add_bos", [False, True])
def test_vocabulary_and_merges_with_named_tokens(tmp_path, add_bos):
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "<|endoftext|>", "<pic>"]
    settings = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
    settings |= {"add_bos_token": add_bos, "extra_special_tokens": {"image_token": "<pic>"}}
    (tmp_path / "vocab.json").write_text(json.dumps({piece: index for index, piece in enumerate(pieces)}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\n")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    source, reference = Source(str(tmp_path)), transformers.GPT2Tokenizer.from_pretrained(tmp_path)
    settings = tokenizer_settings(source)
    assert read_tokenizer(source, settings, "gpt2").encode("ab<pic> a").ids == reference.encode("ab<pic> a")
    assert named_tokens(settings) == reference.special_tokens_map
