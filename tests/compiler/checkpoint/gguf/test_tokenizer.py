"""A GGUF file's tokenizer, against the one that it was made from."""

import io
import random

import pytest
import sentencepiece
from tokenizers import Tokenizer

from llmc.compiler.checkpoint.gguf.tokenizer import read_tokenizer
from llmc.compiler.families.settings import Settings
from llmc.errors import LlmcError
from tests import ggufs, tiny


def texts():
    rng, pieces = random.Random(0), [*tiny.TEXT.split(), " ", "  ", "\n", "é", "你好", "🙂", "'s"]
    return [tiny.TEXT, *("".join(rng.choices(pieces, k=8)) for _ in range(200))]


def test_byte_level():
    ours, theirs = read_tokenizer(Settings(ggufs.tokenizer_keys(), "file")), Tokenizer.from_str(tiny._tokenizer_json())
    for text in (f"<|im_start|>{text}" for text in texts()):
        assert (ids := ours.encode(text).ids) == theirs.encode(text).ids
        assert ours.decode(ids) == text.removeprefix("<|im_start|>")


@pytest.mark.parametrize("spaced", [True, False])
def test_sentencepiece(spaced):
    options = {"model_type": "bpe", "vocab_size": 450, "byte_fallback": True, "add_dummy_prefix": spaced}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.TEXT.splitlines()), model_writer=(model := io.BytesIO()), **options
    )
    theirs, ids = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()), range(450)
    keys = {"model": "llama", "tokens": theirs.id_to_piece(list(ids)), "scores": theirs.get_score(list(ids))}
    keys |= {
        "token_type": [2, 3, 3, *(6 if theirs.is_byte(token) else 1 for token in ids[3:])],
        "add_space_prefix": spaced,
    }
    ours = read_tokenizer(Settings({f"tokenizer.ggml.{key}": value for key, value in keys.items()}, "file"))
    for text in texts():
        assert (tokens := ours.encode(text).ids) == theirs.encode(text, add_bos=True)
        assert ours.decode(tokens) == text


@pytest.mark.parametrize(("key", "value"), [("pre", "viking"), ("model", "rwkv"), ("merges", 3), ("token_type", [1])])
def test_a_tokenizer_that_llmc_would_get_wrong_is_refused(key, value):
    with pytest.raises(LlmcError, match=rf"tokenizer\.ggml\.{key} = "):
        read_tokenizer(Settings(ggufs.tokenizer_keys() | {f"tokenizer.ggml.{key}": value}, "file"))
