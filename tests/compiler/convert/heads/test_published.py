"""Medusa's files in every published form, and what is said when they are wrong."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from llmc.heads import HeadsConfig
from llmc.metadata import read_metadata
from llmc.runtime.deploy import build_cache
from llmc.runtime.messages.request import EngineRequest
from llmc.runtime.messages.step import SamplingParams
from tests import predictable, tiny
from tests.commands import llmc, refused
from tests.predictable import Run, following, head_tensors


def convert(source, output, flags="--quantization q0f32"):
    llmc(f"convert_weight {source} {flags} -o {output}")
    return HeadsConfig.find(output)


def assert_holds(folder, tensors, layers):
    stored = load_file(folder / "weights.safetensors")
    assert len(stored) == len(tensors)
    for name, tensor in tensors.items():
        head, layer, *_, part = name.split(".")
        module = "projection" if int(layer) == layers else f"blocks.{layer}"
        assert torch.equal(stored[f"heads.{head}.{module}.{part}"], tensor)


@pytest.mark.parametrize("prefix", ["", "medusa_head."])
@pytest.mark.parametrize("file", ["medusa_lm_head.pt", "medusa_lm_head.safetensors"])
@pytest.mark.parametrize("claimed", [None, 3, 2, 5])
def test_sizes_come_from_the_tensors(tmp_path, file, prefix, claimed):
    (torch.save if file.endswith(".pt") else save_file)(head_tensors("random", 3, 2, prefix), tmp_path / file)
    if claimed:
        (tmp_path / "config.json").write_text(json.dumps({"medusa_num_heads": claimed, "medusa_num_layers": 1}))
    config = convert(tmp_path, tmp_path / "out")
    assert (config.heads, config.layers, config.hidden_size, config.vocab_size) == (3, 2, 128, 512)
    assert_holds(tmp_path / "out", head_tensors("random", 3, 2), 2)


@pytest.mark.parametrize("inside", ["its folder", "its tensors"])
def test_heads_may_lie_inside_the_checkpoint(build, tmp_path, inside):
    folder = shutil.copytree(predictable.model(build).checkpoint, tmp_path / "both")
    if inside == "its folder":
        torch.save(head_tensors("right", 2), folder / "medusa_lm_head.pt")
    else:
        tensors = load_file(folder / "model.safetensors") | head_tensors("right", 2, prefix="medusa_head.")
        save_file(tensors, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", medusa_num_heads=2, medusa_num_layers=1)
    assert convert(folder, tmp_path / "model") is None
    assert "layers.0.qkv.weight" in load_file(tmp_path / "model/weights.safetensors")
    convert(folder, tmp_path / "heads", "--quantization q0f32 --model-type medusa")
    assert_holds(tmp_path / "heads", head_tensors("right", 2), 1)


@pytest.mark.parametrize("holder", ["checkpoint", "folder"])
def test_a_model_that_holds_its_heads_needs_no_path_to_them(build, tmp_path, monkeypatch, holder):
    built, library = predictable.model(build), Path(predictable.heads(build, "right").split(",")[1])
    monkeypatch.setenv("LLMC_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(build_cache, "library", lambda *_: library)  # spares compiling them again
    folder = shutil.copytree(getattr(built, holder), tmp_path / "both")
    if holder == "folder":
        refused(f"plan {folder} --device cpu --speculative-mode medusa", "no Medusa heads")
    torch.save(head_tensors("right"), folder / "medusa_lm_head.pt")
    options = {"speculative_mode": "medusa", "quantization": "q0f32", "overrides": "spec_draft_length=5"}
    with built._replace(folder=folder).executor(**options) as executor:
        run = Run(executor, [EngineRequest(0, [70], 13)])
    assert run.tokens[0] == following(70, 13) and run.stats.accepted_tokens == 10


@pytest.mark.parametrize(
    ("scheme", "shards", "tolerance"), [("q0f32", 1, 1e-4), ("q0f32", 2, 1e-4), ("q4f16_1", 1, 0.1)]
)
def test_a_head_computes_what_medusa_defines(build, tmp_path, scheme, shards, tolerance):
    """In float64, from transformers' last hidden state and the heads' weights as they were stored."""
    built, prompt, heads = predictable.model(build, scheme, shards=shards), following(70, 9), tmp_path / "heads"
    convert(predictable.save_heads(tmp_path, "random", heads=2, layers=2), heads, f"--quantization {scheme}")
    llmc(f"compile {heads} --device cpu --overrides tensor_parallel_shards={shards} -o {heads}/lib.so")
    with built.executor(speculative_mode="medusa", additional_models=f"{heads},{heads}/lib.so") as executor:
        Run(executor, [EngineRequest(0, prompt, 1)])
        samples = [executor.run_head(head, {0: (SamplingParams(), 0)}, 8)[0] for head in range(2)]
    weights = {name: torch.from_numpy(array).double() for name, array in tiny.stored_weights(heads).items()}
    with torch.no_grad():
        state = tiny.reference(built.checkpoint, built.folder).model(torch.tensor([prompt]))[0][0, -1].double()
    for head, sampled in enumerate(samples):
        x = state
        for block in (f"heads.{head}.blocks.{layer}" for layer in range(2)):
            x = x + torch.nn.functional.silu(weights[f"{block}.weight"] @ x + weights[f"{block}.bias"])
        expected = (weights[f"heads.{head}.projection.weight"] @ x).log_softmax(0)
        tokens, logprobs = zip(*sampled.top, strict=True)
        assert logprobs == pytest.approx(expected[list(tokens)].tolist(), abs=tolerance)
        assert logprobs == pytest.approx(expected.topk(8).values.tolist(), abs=tolerance)


def test_a_tree_deeper_than_the_heads_is_fitted_to_them(build, tmp_path):
    convert(predictable.save_heads(tmp_path, "right", heads=2), heads := tmp_path / "heads")
    options = {"speculative_mode": "medusa", "additional_models": f"{heads},{build.library(heads)}"}
    with predictable.model(build).executor(overrides="spec_draft_length=63", **options) as executor:
        run = Run(executor, [EngineRequest(0, [70], 100)])
    assert run.tokens[0] == following(70, 100)
    assert {len(path) for path in run.paths} == {3}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"1.0.linear.bias": None}, ["lack 1.0.linear.bias"]),
        ({"1.1.weight": torch.zeros(500, 128)}, ["1.1.weight", "[500, 128]", "[512, 128]"]),
        ({"0.0.linear.weight": torch.full((128, 128), torch.nan)}, ["0.0.linear.weight", "NaN"]),
        ({"0.1.weight": None, "1.1.weight": None}, ["no Medusa heads"]),
    ],
)
def test_a_damaged_file_is_named_and_leaves_no_output(tmp_path, change, words):
    tensors = {name: tensor for name, tensor in (head_tensors("right", 2) | change).items() if tensor is not None}
    torch.save(tensors, tmp_path / "medusa_lm_head.pt")
    refused(f"convert_weight {tmp_path} --quantization q0f32 -o {tmp_path}/out", *words)
    assert not list(tmp_path.glob("out/*"))


def test_what_cannot_work_is_an_error_at_start_up(build, tmp_path):
    built, heads = predictable.model(build), predictable.heads(build, "right")
    torch.save({"0.0.weight": torch.zeros(512, 64)}, tmp_path / "medusa_lm_head.pt")
    convert(tmp_path, narrow := tmp_path / "narrow")
    other = shutil.copytree(built.folder, tmp_path / "other")
    tiny.edit_json(other / "llmc-config.json", tokenizer_size=500)
    folder, library = heads.split(",")
    signatures = read_metadata(Path(library)).kernel_signatures.encode()
    (stale := tmp_path / "stale.so").write_bytes(Path(library).read_bytes().replace(signatures, b"0" * len(signatures)))
    faults = {
        f"medusa --additional-models {folder},{stale}": ["different builds of llmc"],
        f"medusa --additional-models {tmp_path}/typo": ["typo", "does not exist"],
        f"small_draft --additional-models {tmp_path}/typo": ["typo", "does not exist"],
        f"medusa --additional-models {narrow}": ["hidden size of 64", "128"],
        f"medusa --additional-models {folder},{tmp_path}/typo.so": ["typo.so"],
        f"medusa --additional-models {predictable.heads(build, 'right', shards=2)}": ["not built for", "1 shard"],
        f"medusa --additional-models {predictable.heads(build, 'right', 'q4f16_1')}": ["float16", "q0f32"],
        "medusa": ["not Medusa heads", "--additional-models"],
        "small_draft": ["--additional-models"],
        f"small_draft --additional-models {heads}": ["Medusa heads", "--speculative-mode medusa"],
        f"small_draft --additional-models {other}": ["500 tokens", "512", "same vocabulary"],
        f"disable --additional-models {heads}": ["the mode is disable"],
        "disable --overrides spec_draft_length=4": ["needs a --speculative-mode"],
        "ngram --overrides spec_draft_length=64": ["spec_draft_length", "64"],
    }
    for flags, words in faults.items():
        refused(f"bench {built.folder} --model-lib {built.library} --device cpu --speculative-mode {flags}", *words)
    refused(f"bench {folder}", "Medusa heads, not a model")
