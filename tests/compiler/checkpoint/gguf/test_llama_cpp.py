"""Against llama.cpp itself: its converter, its quantizer, its tokenizers and its logits.

These need llama-cpp-python, and LLAMA_CPP_SOURCE to name the folder vendor/llama.cpp of its source archive.
"""

import ctypes
import os
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from benchmarks.served import served
from llmc.compiler.checkpoint.gguf.file import read_file
from llmc.compiler.checkpoint.gguf.tokenizer import read_tokenizer
from llmc.compiler.checkpoint.source import Source
from llmc.compiler.families.settings import Settings
from tests import foreign, ggufs, parity, tiny
from tests.compiler.checkpoint.gguf.test_weights import assert_same_model

pytestmark = pytest.mark.real
# The converter knows tokenizers by a hash, which the tiny one lacks.
CONVERT = """
import json, sys
from pathlib import Path
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import gguf, conversion
for folder in map(Path, sys.argv[2:]):
    kind = conversion.get_model_class(json.loads((folder / "config.json").read_text())["architectures"][0])
    if folder.name == "hf":
        conversion.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
        tiny = {"set_vocab": kind._set_vocab_gpt2, "no_mtp": True, "model_arch": kind.model_arch}
        kind = type("Tiny", (kind,), tiny)
    kind(folder, gguf.LlamaFileType.ALL_F32, folder.with_name("model.gguf"), eager=True).write()
"""
PIECES = ["the", " The", "isn't", " I'LL", "CamelCase", "1234567", " ", "   ", "\n", "\n\n", "\r\n", "\t", "...", "/"]
PIECES += ["=>", " $", "café", "e\u0301", "你好", "こんにちは", "Привет", "مرحبا", "नमस्ते", "🙂", "👩‍🚀", "\u00a0", "²"]
TYPES = ["F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS", "Q2_K", "Q3_K_S", "Q3_K_M"]
TYPES += ["Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K"]
FORGETFUL = ("Q4_1", "Q2_K", "Q3_K_S")  # SmolLM2-135M no longer names France's capital, in llama.cpp too


@pytest.fixture(scope="module")
def llama():
    if "LLAMA_CPP_SOURCE" not in os.environ:
        pytest.skip("LLAMA_CPP_SOURCE is not set")
    return pytest.importorskip("llama_cpp")


def convert(*folders):
    subprocess.run([sys.executable, "-c", CONVERT, os.environ["LLAMA_CPP_SOURCE"], *folders], check=True)


@pytest.fixture(scope="module")
def tiny_files(llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    convert(
        *(tiny.save_checkpoint(root / case / "hf", kind, **shape) for case, (_, kind, shape) in ggufs.CASES.items())
    )
    return root


@pytest.mark.parametrize("case", ggufs.CASES)
def test_the_converters_file_is_its_checkpoint(tiny_files, tmp_path, case):
    assert_same_model(tiny_files / case / "model.gguf", tiny_files / case / "hf", tmp_path)


@pytest.mark.parametrize("case", ggufs.CASES)
def test_logits(llama, build, tiny_files, case):
    file, floats = tiny_files / case / "model.gguf", {"type_k": llama.GGML_TYPE_F32, "type_v": llama.GGML_TYPE_F32}
    peer = llama.Llama(str(file), n_ctx=256, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False, **floats)

    def run(tokens, use_cache):
        peer.reset()
        peer.eval(tokens[0].tolist())
        return SimpleNamespace(logits=torch.tensor(peer.scores[None, : tokens.shape[1]]))

    run.config = SimpleNamespace(vocab_size=peer.n_vocab())
    with foreign.built_from(build, file).executor() as executor:
        assert parity.relative_error(executor, run) < 5e-3  # it looks GELU up in a table of float16


def assert_same_tokens(llama, file, pieces=PIECES, pre=None):
    changes = {"tokenizer.ggml.pre": pre} if pre else {}
    peer = llama.Llama(str(file), vocab_only=True, verbose=False, kv_overrides=changes or None)
    tokenizer, rng = read_tokenizer(Settings(read_file(Source(str(file)))[0] | changes, file)), random.Random(0)
    special = [added.content for added in tokenizer.get_added_tokens_decoder().values() if added.special][:4]
    for text in [tiny.TEXT, *("".join(rng.choices(pieces + special, k=rng.randint(1, 12))) for _ in range(2000))]:
        assert tokenizer.encode(text).ids == peer.tokenize(text.encode(), add_bos=True, special=True), repr(text)


@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "llama-bpe", "qwen2", "qwen35", "gemma-4", "gpt-2", "refact"])
def test_tokenizers(llama, name):
    """Phi-3's special tokens take any spaces after them, as in transformers. In llama.cpp they take only ASCII's."""
    pieces = [piece for piece in PIECES if (name, piece) != ("phi-3", "\u00a0")]
    assert_same_tokens(llama, Path(os.environ["LLAMA_CPP_SOURCE"], "models", f"ggml-vocab-{name}.gguf"), pieces)


@pytest.mark.parametrize("pre", ["tekken", "gpt-4o", "dbrx", "default"])
def test_other_ways_to_cut_words(llama, pre):
    """With Llama 3's vocabulary, since llama.cpp has none of their own at hand."""
    assert_same_tokens(llama, Path(os.environ["LLAMA_CPP_SOURCE"], "models/ggml-vocab-llama-bpe.gguf"), pre=pre)


@pytest.fixture(scope="module")
def smollm(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm") / "checkpoint"
    files = ["*.json", "*.txt", "model.safetensors"]
    folder.symlink_to(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))
    convert(folder)
    return folder.with_name("model.gguf"), tiny.reference(folder)


def test_smollm_has_the_same_tokens(llama, smollm):
    assert_same_tokens(llama, smollm[0])


@pytest.mark.parametrize("kind", TYPES)
def test_smollm_is_served_with_the_logprobs_of_its_dequantized_weights(llama, smollm, tmp_path, monkeypatch, kind):
    (whole, model), file, options = smollm, tmp_path / "model.gguf", llama.llama_model_quantize_default_params()
    options.ftype, options.nthread = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}"), 1
    assert not llama.llama_model_quantize(bytes(whole), bytes(file), ctypes.byref(options))
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=(".weight",))]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values.unflatten(0, (-1, model.config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        parameter.data.copy_(values)

    monkeypatch.setenv("LLMC_HOME", os.environ.get("LLMC_HOME", str(tmp_path / "cache")))
    with served(file, "--device", "cpu") as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        answer = server.post("/v1/chat/completions", messages=question, temperature=0, max_tokens=16, logprobs=True)
        scored = server.post("/v1/completions", prompt=tiny.TEXT, echo=True, logprobs=0, max_tokens=0)
    assert "Paris" in answer["choices"][0]["message"]["content"] or kind in FORGETFUL
    tokenizer = transformers.AutoTokenizer.from_pretrained(whole.with_name("checkpoint"))
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    expected = torch.tensor(tiny.reference_logits(model, prompt)[-1]).log_softmax(0)
    (first,) = tokenizer.encode(answer["choices"][0]["logprobs"]["content"][0]["token"])
    assert answer["usage"]["prompt_tokens"] == len(prompt) and expected[first] > expected.max() - 0.2
    tokens = llama.Llama(str(file), vocab_only=True, verbose=False).tokenize(tiny.TEXT.encode())

    def logprobs():
        return (
            torch.tensor(tiny.reference_logits(model, tokens))
            .log_softmax(1)[range(len(tokens) - 1), tokens[1:]]
            .numpy()
        )

    exact, ours = logprobs(), np.array(scored["choices"][0]["logprobs"]["token_logprobs"][1:])
    with parity.rounding(model, torch.bfloat16 if kind == "BF16" else torch.float16, not kind.endswith("F16")):
        rounded = logprobs()
    error, unavoidable = (np.abs(values - exact).mean() for values in (ours, rounded))
    print(f"{kind}: mean error {error:.4f}, and with rounding alone {unavoidable:.4f}")
    assert error < 2 * unavoidable
