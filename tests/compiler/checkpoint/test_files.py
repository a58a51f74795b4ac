"""Checkpoints as people have them on disk, whole or damaged."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model

from tests import tiny
from tests.commands import llmc, refused

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 269060552\n"
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    tiny.tiny_model().bfloat16().save_pretrained(folder)
    tiny.save_tokenizer(folder)
    return folder


@pytest.fixture
def source(original, tmp_path):
    return shutil.copytree(original, tmp_path / "my model")


def converted(source, output):
    for command in ("convert_weight", "gen_config"):
        llmc(f"{command} '{source}' --quantization q4f16_1 -o {output}")
    return {path.name: path.read_bytes() for path in output.iterdir()}


def conversion_fails(source, *words, scheme="q4f16_1"):
    output = source.with_name("out")
    refused(f"convert_weight '{source}' --quantization {scheme} -o {output}", *words)
    assert not list(output.glob("*"))


def edit_tensors(source, **changes):
    tensors = load_file(source / "model.safetensors") | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not ...}, source / "model.safetensors")


def resave(source, write, single, shards=1):
    tensors = load_file(source / "model.safetensors")
    (source / "model.safetensors").unlink()
    stem, suffix = single.split(".")
    files = [single] if shards == 1 else [f"{stem}-{n + 1:05}-of-{shards:05}.{suffix}" for n in range(shards)]
    weight_map = {name: files[number % shards] for number, name in enumerate(tensors)}
    for file in files:
        write({name: tensors[name] for name in tensors if weight_map[name] == file}, source / file)
    if shards > 1:
        (source / f"{single}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return [source / file for file in files]


def as_hub_cache(source):
    (blobs := source.with_name("blobs")).mkdir()
    for number, path in enumerate(list(source.iterdir())):
        path.rename(blobs / str(number))
        path.symlink_to(f"../blobs/{number}")


def as_windows_saves(source):
    for path in source.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=1, ensure_ascii=False)
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")


def old_torch_save(tensors, path):
    torch.save(tensors, path, _use_new_zipfile_serialization=False)


def with_stale_copies(source):
    shards = resave(source, save_file, "model.safetensors", 3)
    stale = {name: tensor * 2 for name, tensor in load_file(shards[1]).items()}
    for shard in shards[::2]:
        save_file(load_file(shard) | stale, shard)


EXTRAS = ["v_head.summary.weight", "score.weight", "model.position_ids", "model.layers.0.self_attn.k_scale"]
FORMS = {
    "stale copies that the index places in another shard": with_stale_copies,
    "harmless extras": lambda source: edit_tensors(source, **{name: torch.ones(1) for name in EXTRAS}),
    "sharded safetensors": lambda source: resave(source, save_file, "model.safetensors", 3),
    "bin": lambda source: resave(source, torch.save, "pytorch_model.bin"),
    "sharded bin": lambda source: resave(source, torch.save, "pytorch_model.bin", 2),
    "bin from before PyTorch 1.6": lambda source: resave(source, old_torch_save, "pytorch_model.bin"),
    "Hub cache": as_hub_cache,
    "byte-order marks and CRLF": as_windows_saves,
    "stored RoPE frequencies": lambda source: edit_tensors(source, **{"model.rotary_emb.inv_freq": torch.ones(16)}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_converts_to_the_same_bytes(original, source, tmp_path, form):
    FORMS[form](source)
    assert converted(source, tmp_path / "a") == converted(original, tmp_path / "b")


def test_extra_tensors_get_a_note_unless_they_may_be_part_of_the_model(source, tmp_path, caplog):
    FORMS["harmless extras"](source)
    converted(source, tmp_path / "fine")
    assert "leaving aside model.layers.0.self_attn.k_scale and 3 more" in caplog.text
    edit_tensors(source, **{"model.embed_norm.weight": torch.ones(128)})
    conversion_fails(source, "model.embed_norm.weight")


def test_two_copies_of_a_tensor_need_an_index(source):
    with_stale_copies(source)
    (source / "model.safetensors.index.json").unlink()
    conversion_fails(source, "00001-of-00003", "00002-of-00003", "no index says which")


def test_a_checkpoints_own_code_is_never_run(source, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (source / "modeling.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    tiny.edit_json(source / "config.json", auto_map={"AutoConfig": "modeling.Config"})
    converted(source, tmp_path / "fine")
    resave(source, lambda tensors, path: torch.save(tensors | {"extra": Payload()}, path), "pytorch_model.bin")
    conversion_fails(source, "pytorch_model.bin", "could run code")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("write", "name"), [(save_file, "model.safetensors"), (torch.save, "pytorch_model.bin")])
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.write_text(LFS_POINTER), ["git-LFS pointer", "git lfs pull"]),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), ["Download it again"]),
        (lambda path: path.write_bytes(b""), ["Download it again"]),
        (lambda path: path.unlink(), ["is missing", "Download it again"]),
    ],
    ids=["LFS pointer", "cut short", "empty", "missing"],
)
def test_a_bad_shard_is_named_with_the_remedy(source, write, name, damage, words):
    shard = resave(source, write, name, 3)[1]
    damage(shard)
    conversion_fails(source, shard.name, *words)


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer.model"])
def test_an_lfs_pointer_in_place_of_the_tokenizer(source, tmp_path, file):
    (source / "tokenizer.json").unlink()
    (source / file).write_text(LFS_POINTER)
    refused(f"gen_config '{source}' --quantization q0f32 -o {tmp_path}/out", file, "git lfs pull")
    assert not (tmp_path / "out").exists()


def test_an_untied_config_needs_its_head(source):
    edit_tensors(source, **{"lm_head.weight": ...})
    conversion_fails(source, "lm_head.weight", "tie_word_embeddings")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"intermediate_size": 288}, ["gate_proj.weight", "[256, 128]", "[288, 128]", "intermediate_size"]),
        ({"num_hidden_layers": 1}, ["model.layers.1.", "num_hidden_layers"]),
        ({"num_hidden_layers": 3}, ["no tensor model.layers.2."]),
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, ["mamba", "MambaForCausalLM", "llama"]),
        ({"hidden_act": "relu2"}, ['hidden_act = "relu2"']),
        ({"num_local_experts": 8}, ["num_local_experts = 8"]),
        ({"residual_multiplier": 0.22}, ["residual_multiplier = 0.22"]),
        ({"hidden_size": "128"}, ["hidden_size", "whole number"]),
        ({"vocab_size": ...}, ["no vocab_size"]),
        ({"num_key_value_heads": 3}, ["4 heads", "3 KV heads"]),
    ],
)
def test_a_config_that_cannot_be_honoured_fails_before_quantizing(source, monkeypatch, changes, words):
    monkeypatch.delattr("llmc.quantization.symmetric.quantize")
    tiny.edit_json(source / "config.json", **changes)
    conversion_fails(source, *words)


@pytest.mark.parametrize(("scheme", "value"), [("q0f16", 1e5), ("q4f16_1", 1e6), ("q8f16_1", 1e8)])
def test_bfloat16_that_overflows_float16_is_named(source, tmp_path, scheme, value):
    edit_tensors(source, **{UP: torch.full((256, 128), value, dtype=torch.bfloat16)})
    conversion_fails(source, "layers.1.mlp.up_proj", "too large for float16", "q4bf16_1", scheme=scheme)
    llmc(f"convert_weight '{source}' --quantization q4bf16_1 -o {tmp_path}/out")


@pytest.mark.parametrize("scheme", ["q0f32", "q4f16_1"])
def test_nan_is_named(source, scheme):
    edit_tensors(source, **{UP: torch.full((256, 128), torch.nan)})
    conversion_fails(source, "layers.1.mlp.up_proj", "NaN", scheme=scheme)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_tied_weights_may_be_stored_under_the_heads_name(tmp_path, model_type):
    usual = tiny.save_checkpoint(tmp_path / "usual", model_type, tie_word_embeddings=True)
    source = shutil.copytree(usual, tmp_path / "other")
    save_model(tiny.reference(usual), source / "model.safetensors")
    assert "lm_head.weight" in load_file(source / "model.safetensors")
    assert converted(source, tmp_path / "a") == converted(usual, tmp_path / "b")


@pytest.mark.parametrize(
    ("file", "word"), [("adapter_config.json", "adapter's weights"), ("params.json", "no config.json")]
)
def test_what_is_not_a_checkpoint_is_called_by_its_name(source, file, word):
    (source / "config.json").rename(source / file)
    conversion_fails(source, word)
