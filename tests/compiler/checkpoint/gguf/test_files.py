"""GGUF files as people have them on disk: split, beside other files, cut short or damaged."""

import struct
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from llmc.compiler.checkpoint.checkpoint import Checkpoint
from llmc.config import ModelConfig
from llmc.errors import LlmcError
from llmc.runtime.deploy.origins import model_origin
from tests import ggufs, tiny
from tests.commands import llmc, refused

DOWN = "blk.1.ffn_down.weight"


@pytest.fixture(scope="module")
def model():
    return tiny.tiny_model()


def converted(source, output, flags=""):
    for command in ("convert_weight", "gen_config"):
        llmc(f"{command} '{source}' {flags} -o {output}")
    return {path.name: path.read_bytes() for path in output.iterdir()}


def assert_refused_in_one_line(path, *words):
    tracemalloc.start()
    try:
        with pytest.raises(LlmcError) as caught:
            Checkpoint(str(path)).modules()
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    assert "\n" not in str(caught.value) and all(word in str(caught.value) for word in words), caught.value


def test_a_split_set_a_folder_and_a_file_without_a_suffix(model, tmp_path):
    whole = converted(file := ggufs.save(tmp_path / "model.gguf", model), tmp_path / "whole")
    (folder := tmp_path / "my parts").mkdir()
    ggufs.save(folder / "m.gguf", model, split_max_tensors=8)
    (folder / "mmproj-F16.gguf").touch()
    (folder / "generation_config.json").write_text('{"top_k": 3}')  # another model's
    for index, source in enumerate((folder, folder / "m-00002-of-00003.gguf", file.rename(tmp_path / "sha256-0a1b"))):
        assert converted(source, tmp_path / str(index)) == whole
        assert model_origin(str(source)).default_quantization is None
    (folder / "m-00003-of-00003.gguf").unlink()
    assert_refused_in_one_line(folder, "m-00003-of-00003.gguf is missing")
    assert_refused_in_one_line((folder / "m-00001-of-00003.gguf").rename(folder / "m.gguf"), "has 3 parts")
    assert_refused_in_one_line(folder, "several GGUF files", "m.gguf")


def test_a_size_that_is_listed_for_each_layer(model, tmp_path):
    listed = {"llama.attention.head_count_kv": [model.config.num_key_value_heads] * model.config.num_hidden_layers}
    files = [ggufs.save(tmp_path / f"{len(keys)}.gguf", model, keys=keys) for keys in ({}, listed)]
    assert converted(files[0], tmp_path / "once") == converted(files[1], tmp_path / "listed")


def test_the_file_gives_the_template_the_stops_and_the_sampling(model, tmp_path):
    keys = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "tokenizer.ggml.eot_token_id": 7}
    files = converted(ggufs.save(tmp_path / "model.gguf", model, keys=keys), tmp_path / "out")
    config = ModelConfig.load(tmp_path / "out")
    assert files["chat_template.jinja"].decode() == tiny.CHAT_TEMPLATE and config.stop_token_ids == (0, 2, 7)
    assert (config.sampling.temperature, config.sampling.top_k) == (0.6, 20)


@pytest.mark.parametrize(
    ("kind", "flags", "dtype", "bits"),
    [
        ("F16", "", "float16", 0),
        ("BF16", "", "bfloat16", 0),
        ("BF16", "--quantization q4f16_1", "float16", 4),
        ("Q8_0", "", "float16", 8),
        ("Q4_1", "--quantization q4bf16_1", "bfloat16", 4),
        ("Q5_0", "--quantization q0f32", "float32", 0),
        ("Q5_0", "--embedding-bits 4", "float16", 5),
        ("MXFP4", "", "bfloat16", 4),
        ("Q5_0", "--quantization q4f16_1", None, None),
    ],
)
def test_a_scheme_quantizes_only_what_is_not_quantized_yet(model, tmp_path, kind, flags, dtype, bits):
    def stored(array):
        if kind.endswith("F16"):
            return array.astype(np.float16 if kind == "F16" else ml_dtypes.bfloat16).view(np.uint8), kind
        return ggufs.random_blocks(kind, array.shape, np.random.default_rng(0))[0]

    tensors = {name: stored(array) for name, array in ggufs.tensors_of(model, "llama").items() if array.ndim > 1}
    file = ggufs.save(tmp_path / "model.gguf", model, tensors=tensors)
    if not dtype:
        return refused(f"convert_weight {file} {flags} -o {tmp_path / 'out'}", "already quantized", "5 bits")
    converted(file, tmp_path / "out", flags)
    format = ModelConfig.load(tmp_path / "out").quantization
    assert (format.dtype, format.bits, format.embedding_bits) == (dtype, bits, 4 if "embedding" in flags else bits)


@pytest.mark.parametrize("size", [0, 3, 20, 300, 6000, -1000, -1])
def test_a_file_that_is_cut_short(model, tmp_path, size):
    file = ggufs.save(tmp_path / "model.gguf", model)
    file.write_bytes(file.read_bytes()[:size])
    assert_refused_in_one_line(file, "cut short")


@pytest.mark.parametrize(
    ("after", "skipped", "value", "words"),
    [
        (b"", 0, b"<htm", "not a GGUF file"),
        (b"GGUF", 0, b"\0\0\0\3", "big-endian"),
        (b"GGUF", 0, b"\1", "version 1"),
        (b"GGUF", 4, struct.pack("<Q", 2**40), "1,099,511,627,776 tensors"),
        (b"GGUF", 12, struct.pack("<Q", 2**63), "keys"),
        (b"GGUF", 20, struct.pack("<Q", 2**60), "header claims"),
        (b"ggml.tokens", 8, struct.pack("<Q", 2**33), "items in a list"),
        (b"ggml.tokens", 0, b"\x63", "has the type 99"),
        (b"llama.block_count", 4, struct.pack("<I", 2**30), "llama.block_count = 1073741824"),
        (b"attention.key_length", 4, struct.pack("<I", 2**16), "heads claim"),
        (DOWN.encode(), 0, b"\xff", "255 axes"),
        (DOWN.encode(), 4, struct.pack("<QQ", 2**62, 2**62), "its tensors claim"),
        (DOWN.encode(), 20, b"\x10", f"does not implement IQ2_XXS, which {DOWN}"),
        (DOWN.encode(), 20, b"\xc8", "does not implement type 200"),
        (DOWN.encode(), 24, struct.pack("<Q", 2**63), "its tensors claim"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_with_absurd_claims(model, tmp_path, after, skipped, value, words):
    data = bytearray((file := ggufs.save(tmp_path / "model.gguf", model)).read_bytes())
    at = data.index(after) + len(after) + skipped
    data[at : at + len(value)] = value
    file.write_bytes(data)
    assert_refused_in_one_line(file, words)


@pytest.mark.parametrize(
    ("keys", "tensors", "words"),
    [
        ({"general.type": "adapter"}, {}, "not a model"),
        ({"llama.attention.causal": False}, {}, "is_causal = false"),
        ({"llama.rope.scaling.type": "odd"}, {}, 'llama.rope.scaling.type = "odd"'),
        ({"llama.rope.global.freq_base": 1e6}, {}, "Ollama's own converter"),
        ({"llama.vision.block_count": 27}, {}, "Ollama's own converter"),
        ({"llama.embedding_length": ...}, {}, "no llama.embedding_length"),
        ({}, {DOWN: ...}, f"no tensor {DOWN}"),
        ({}, {"blk.0.ssm_a": np.ones(4, np.float32)}, "blk.0.ssm_a, for which its config has no place"),
    ],
)
def test_what_llmc_cannot_honour_is_named(model, tmp_path, keys, tensors, words):
    assert_refused_in_one_line(ggufs.save(tmp_path / "model.gguf", model, keys=keys, tensors=tensors), words)


@pytest.mark.parametrize("case", ["phi3", "qwen3_5_moe"])
def test_random_damage_to_the_header_is_an_error_or_harmless(tmp_path, case):
    family, model_type, shape = ggufs.CASES[case]
    vocabulary = {key: ... for key in ggufs.tokenizer_keys()}
    file = ggufs.save(tmp_path / "model.gguf", tiny.tiny_model(model_type, **shape), family, vocabulary)
    end, rng, errors = file.read_bytes().index(b"output_norm.weight") + 60, np.random.default_rng(0), 0
    data = np.memmap(file, mode="r+")
    for at, byte in zip(rng.integers(0, end, 400), rng.choice([0, 1, 2, 5, 8, 9, 127, 255], 400), strict=True):
        before, data[at] = data[at], byte
        try:
            Checkpoint(str(file)).format(None, None)
        except LlmcError:
            errors += 1
        data[at] = before
    assert errors > 200
