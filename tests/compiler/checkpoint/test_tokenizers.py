"""Each kind of tokenizer file, against the library that made it."""

import base64
import functools
import io
import json
import random

import pytest
import sentencepiece
import tiktoken
import transformers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Tokenizer, processors

from llmc import LLM
from llmc.compiler.checkpoint.byte_level import WORDS
from llmc.compiler.gen_config.config import gen_config
from llmc.conv_templates import render
from llmc.runtime.frontend.tokenizer import BYTE_OF, load_tokenizer
from tests import foreign, tiny
from tests.commands import refused

CHAT = [{"role": "user", "content": "The people"}]
CHATGLM = {"model_type": "chatglm", "padded_vocab_size": 640, "hidden_size": 128, "ffn_hidden_size": 256}
CHATGLM |= {"num_layers": 1, "num_attention_heads": 1, "eos_token_id": 2}


def texts():
    draw = random.Random(0)
    words = [*tiny.TEXT.split(), " ", "  ", "\n", "\t", "café", "你好", "🙂", "people", "12345", "I'm", "x"]
    return ["".join(draw.choice(words) + draw.choice(["", " "]) for _ in range(size % 12)) for size in range(120)]


@functools.cache
def sentencepiece_bytes(kind="bpe", prefix=True, extra=()):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny.TEXT.splitlines()), model_writer=model, model_type=kind, vocab_size=480,
        hard_vocab_limit=False, byte_fallback=True, normalization_rule_name="identity", add_dummy_prefix=prefix,
        remove_extra_whitespaces=False, user_defined_symbols=list(extra), num_threads=1, minloglevel=2,
    )  # fmt: skip
    return model.getvalue()


def configured(folder, files, config=None, **options):
    """The config and the tokenizer that llmc makes of a folder with these files."""
    folder.mkdir(exist_ok=True)
    for name, content in ({"config.json": config or tiny.SHAPE | {"model_type": "llama"}} | files).items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return gen_config(str(folder), folder / "out", "q0f32", **options), load_tokenizer(folder / "out")


def chat_ids(folder, config, tokenizer, chat=CHAT):
    prompt = render((folder / "out/chat_template.jinja").read_text(), chat, **config.template_tokens)
    return tokenizer.encode(prompt, add_special_tokens=False)


def byte_level_json(folder):
    tiny.save_tokenizer(folder)
    return json.loads((folder / "tokenizer.json").read_text())


def test_merges_as_strings_as_pairs_or_in_a_file_of_their_own_encode_alike(tmp_path):
    pairs = byte_level_json(tmp_path)
    assert isinstance(pairs["model"]["merges"][0], list)
    lines = [" ".join(pair) for pair in pairs["model"]["merges"]]
    forms = {
        "pairs": {"tokenizer.json": pairs},
        "strings": {"tokenizer.json": pairs | {"model": pairs["model"] | {"merges": lines}}},
        "apart": {"vocab.json": pairs["model"]["vocab"], "merges.txt": "\r\n".join(["#version: 0.2", *lines]).encode()},
    }
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)(texts()).input_ids
    for name, files in forms.items():
        _, tokenizer = configured(tmp_path / name, files)
        assert [tokenizer.encode(text, add_special_tokens=True) for text in texts()] == expected


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: tiny.edit_json(folder / "tokenizer.json", model={"type": "Morpheme"}), ["type 'Morpheme'"]),
        (lambda folder: (folder / "tokenizer.json").write_text('{"model": '), ["tokenizer.json", "not valid JSON"]),
        (lambda folder: (folder / "tokenizer.json").rename(folder / "tokenizer.model"), ["tokenizer.model is damaged"]),
        (lambda folder: tiny.edit_json(folder / "config.json", vocab_size=256), ["512 tokens", "vocab_size is 256"]),
    ],
)
def test_a_faulty_tokenizer_fails_at_gen_config(tmp_path, damage, words):
    damage(tiny.save_checkpoint(tmp_path / "in"))
    refused(f"gen_config {tmp_path}/in --quantization q0f32 -o {tmp_path}/out", *words)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize("prefix", [True, False])
def test_sentencepiece_ids_equal_its_own_librarys(tmp_path, kind, prefix):
    _, tokenizer = configured(tmp_path, {"tokenizer.model": sentencepiece_bytes(kind, prefix)})
    theirs = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_bytes(kind, prefix))
    for text in texts():
        assert tokenizer.encode(text, add_special_tokens=True) == [1, *theirs.encode(text)], text
        assert tokenizer.decode(theirs.encode(text)) == text


def test_sentencepiece_with_added_tokens_equals_transformers(tmp_path):
    added = {"480": {"content": "<|im_start|>", "special": True}, "481": {"content": "<|im_end|>", "special": True}}
    added["482"] = {"content": "<think>", "special": False}
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "added_tokens_decoder": added}
    settings |= {"bos_token": "<s>", "eos_token": "</s>", "chat_template": tiny.CHAT_TEMPLATE}
    files = {"tokenizer.model": sentencepiece_bytes(), "tokenizer_config.json": settings}
    config, tokenizer = configured(tmp_path, files)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in ("Hello, world", "<|im_start|>user\nthe fox<|im_end|> The<think>keeper</s>", "<s>café 你好"):
        assert tokenizer.encode(text, add_special_tokens=False) == theirs.encode(text, add_special_tokens=False)
    expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert chat_ids(tmp_path, config, tokenizer) == expected
    assert (config.stop_token_ids, config.tokenizer_size) == ((2, 481), 483)


def llama_2_json(folder, normalized):
    """As Llama 2's and Vicuna's tokenizer.json is, with its spacing in a normalizer."""
    configured(folder, {"tokenizer.model": sentencepiece_bytes()})
    fields = json.loads((folder / "out/tokenizer.json").read_text())
    assert "Prepend" in str(fields["normalizer"])
    return fields | {"added_tokens": [added | {"normalized": normalized} for added in fields["added_tokens"]]}


@pytest.mark.parametrize("kind", ["llama 2", "byte level"])
def test_prompts_equal_transformers_whatever_the_settings_hold_or_leave_null(tmp_path, kind):
    template = (
        "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
        "{{ pad_token }}{{ bos_token }} So{{ unk_token }}"
    )
    if kind == "llama 2":
        files, names = [llama_2_json(tmp_path / str(one), one) for one in (True, False)], ["<s>", "</s>", "<unk>"]
        classes = ["LlamaTokenizer", "LlamaTokenizerFast", "PreTrainedTokenizerFast"]
    else:
        files, names = [byte_level_json(tmp_path / "made")], ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]
        classes = ["PreTrainedTokenizerFast", "TokenizersBackend"]
    draw, chat = random.Random(1), [*CHAT, {"role": "assistant", "content": " the sea"}, *CHAT]
    for number in range(24):
        file, settings = draw.choice(files), {"tokenizer_class": draw.choice(classes), "chat_template": template}
        flags = {"normalized": file["added_tokens"][0]["normalized"], "lstrip": False, "rstrip": False}
        for key, text in zip(("bos_token", "eos_token", "unk_token", "pad_token"), [*names, names[2]], strict=True):
            settings[key] = draw.choice([..., None, text, text, {"__type": "AddedToken", "content": text} | flags])
        for key in ("legacy", "add_prefix_space", "add_bos_token", "add_eos_token"):
            settings[key] = draw.choice([..., None, True, False])
        settings, folder = {key: value for key, value in settings.items() if value is not ...}, tmp_path / f"{number}"
        config, tokenizer = configured(folder, {"tokenizer.json": file, "tokenizer_config.json": settings})
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        expected = theirs.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        assert chat_ids(folder, config, tokenizer, chat) == expected, settings
        for text in ("The people", " the sea", f"a{names[1]}the {names[0]} sea"):
            assert tokenizer.encode(text, add_special_tokens=True) == theirs.encode(text), (text, settings)


def test_the_plain_template_opens_as_a_completion_does(tmp_path):
    config, tokenizer = configured(tmp_path, {"tokenizer.model": sentencepiece_bytes()}, conv_template="LM")
    theirs = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_bytes())
    assert chat_ids(tmp_path, config, tokenizer) == theirs.encode("The people", add_bos=True)


@pytest.mark.parametrize("order", [1, -1])
def test_the_opening_is_found_among_several_post_processors(tmp_path, order):
    tokenizer = Tokenizer.from_str(json.dumps(byte_level_json(tmp_path)))
    marks = processors.TemplateProcessing("<|im_start|> $A <|im_end|>", None, [("<|im_start|>", 1), ("<|im_end|>", 2)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), marks][::order])
    loaded = configured(tmp_path, {"tokenizer.json": tokenizer.to_str().encode()}, conv_template="LM")
    assert chat_ids(tmp_path, *loaded) == tokenizer.encode("The people").ids[:-1]


def test_mlcs_ids_for_llama_2_are_not_taken_for_another_tokenizers(tmp_path):
    """Its chatml and LM templates stop at 2 for every model, and LM opens with 1."""
    vocabulary = {text: index for index, text in enumerate(sorted(BYTE_OF))}
    assert (vocabulary['"'], vocabulary["#"]) == (1, 2)
    conversation = {"roles": {"user": "", "assistant": ""}, "seps": [""]}
    conversation |= {"system_prefix_token_ids": [1], "stop_token_ids": [2, 9]}
    mlc = {"model_type": "qwen2", "quantization": "q0f32", "model_config": tiny.SHAPE, "conv_template": conversation}
    files = {"mlc-chat-config.json": mlc | {"eos_token_id": 2}, "vocab.json": vocabulary, "merges.txt": b""}
    config, tokenizer = configured(tmp_path, files)
    assert (config.stop_token_ids, tokenizer.decode(chat_ids(tmp_path, config, tokenizer))) == ((9,), "The people")


def test_a_completion_keeps_the_space_that_starts_its_first_word(build, tmp_path):
    source = tiny.save_checkpoint(tmp_path / "in")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (source / name).unlink()
    (source / "tokenizer.model").write_bytes(sentencepiece_bytes())
    built = foreign.built_from(build, source, "q0f32")
    word = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_bytes()).piece_to_id("▁the")
    options = {"max_tokens": 2, "logit_bias": {str(word): 100}}
    with LLM(built.folder, model_lib=built.library, device="cpu") as llm:
        assert llm.generate("Over", **options)[0].text == " the the"
        assert "".join(delta.text for delta in llm.stream("Over", **options)) == " the the"


def test_internlm2_has_a_null_piece_renamed_spare_tokens_and_no_template(tmp_path):
    whole = sentencepiece_bytes(prefix=False, extra=("[UNUSED_TOKEN_145]", "[UNUSED_TOKEN_146]", "[NULL]"))
    proto = sentencepiece_model_pb2.ModelProto.FromString(whole)
    proto.pieces[5].piece = "\0"
    added = {"3": {"content": "<|im_end|>", "special": True}, "4": {"content": "<|im_start|>", "special": True}}
    settings = {"tokenizer_class": "InternLM2Tokenizer", "bos_token": "<s>", "added_tokens_decoder": added}
    files = {"tokenizer.model": proto.SerializeToString(), "tokenizer_config.json": settings}
    config, tokenizer = configured(tmp_path, files, tiny.SHAPE | {"model_type": "internlm2"})
    encode = sentencepiece.SentencePieceProcessor(model_proto=whole).encode
    expected = [1, 4, *encode("user\nThe people"), 3, *encode("\n"), 4, *encode("assistant\n")]
    assert chat_ids(tmp_path, config, tokenizer) == expected
    assert config.stop_token_ids == (2, 3)


@pytest.mark.parametrize("own_template", [False, True])
def test_chatglm3_gets_the_tokens_that_its_code_appends(tmp_path, own_template):
    """They are [MASK], [gMASK], [sMASK], sop, eop, then the roles system, user, assistant and observation."""
    template = "[gMASK]sop{% for m in messages %}<|{{ m.role }}|>\n {{ m.content }}{% endfor %}<|assistant|>"
    files = {"tokenizer.model": sentencepiece_bytes()}
    listed = {"483": {"content": "sop", "special": False}, "487": {"content": "<|assistant|>", "special": False}}
    files["tokenizer_config.json"] = {"chat_template": template, "added_tokens_decoder": listed} if own_template else {}
    config, tokenizer = configured(tmp_path, files, CHATGLM)
    encode = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_bytes()).encode
    assert tokenizer.encode("people", add_special_tokens=True) == [481, 483, *encode("people")]
    # build_chat_input encodes the line break and the message apart, so each gets SentencePiece's space.
    assert chat_ids(tmp_path, config, tokenizer) == [481, 483, 486, *encode("\n"), *encode("The people"), 487]
    assert config.stop_token_ids == (2, 486, 488)
    assert set(range(480, 489)) <= set(tokenizer.controls.values())


def test_glm4s_tiktoken_file_equals_tiktoken(tmp_path):
    pieces = [text for text in byte_level_json(tmp_path)["model"]["vocab"] if text not in tiny.SPECIAL_TOKENS]
    ranks = {bytes(map(BYTE_OF.get, text)): rank for rank, text in enumerate(pieces)}
    lines = b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
    config, tokenizer = configured(tmp_path / "in", {"tokenizer.model": lines}, CHATGLM | {"eos_token_id": 509})
    encode = tiktoken.Encoding("tiny", pat_str=WORDS, mergeable_ranks=ranks, special_tokens={}).encode
    for text in texts():
        assert tokenizer.encode(text, add_special_tokens=True) == [511, 513, *encode(text)], text
    assert chat_ids(tmp_path / "in", config, tokenizer) == [511, 513, 516, *encode("\nThe people"), 517]
    assert config.stop_token_ids == (509, 516, 518)
