"""MLC-LLM's folders, written by TVM's own shard writer, and its command lines."""

import json
import platform

import numpy as np
import pytest
import torch
import transformers

from llmc import LLM
from llmc.compiler.convert.weights import convert_weight
from llmc.config import ModelConfig
from llmc.metadata import read_metadata
from tests import foreign, parity, tiny
from tests.commands import llmc, refused

CONVERSATION = {
    "name": "custom",
    "system_template": "<|im_start|>system\n{system_message}<|im_end|>\n",
    "system_message": "Be brief.",
    "system_prefix_token_ids": [0],
    "roles": {"user": "<|im_start|>user", "assistant": "<|im_start|>assistant"},
    "role_templates": {"user": "{user_message}", "assistant": "{assistant_message}", "tool": "{tool_message}"},
    "messages": [],
    "seps": ["<|im_end|>\n"],
    "role_content_sep": "\n",
    "role_empty_sep": "\n",
    "stop_str": ["<|im_end|>", "THE END"],
    "stop_token_ids": [9],
    "function_string": "",
    "use_function_calling": False,
}
SHAPES = {
    "llama": {"intermediate_size": 200},  # the last group of down_proj is padded with code 0, which is not weight 0
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "gemma2": {"head_dim": 32, "tie_word_embeddings": True},
}


def mlc_folder(folder, scheme, model_type="llama"):
    """Gives the transformers model that has the folder's weights."""
    from tvm.contrib import tvmjs

    model = tiny.tiny_model(model_type, rope_theta=5e4, **SHAPES[model_type])
    dtype = torch.float32 if "f32" in scheme else torch.bfloat16 if "bf16" in scheme else torch.float16
    kept = torch.float16 if dtype == torch.float16 else torch.bfloat16  # float32 is halved on disk
    tensors = {}
    for name, parameter in model.named_parameters():
        weight, table = parameter.data, "embed_tokens" in name or "lm_head" in name
        if weight.ndim == 1 or "q0" in scheme or (table and scheme == "q4f16_2"):
            offset = model_type == "gemma2" and "norm" in name
            tensors[name] = (weight + offset).to(kept).to(dtype)
            weight.copy_(tensors[name].float() - float(offset))
            continue
        columns = weight.shape[1]
        groups = torch.nn.functional.pad(weight, (0, -columns % 32)).unflatten(1, (-1, 32))
        scales = (groups.abs().amax(-1, keepdim=True) / 7).to(kept).float()
        codes = (groups / scales + 7).round().clamp(0, 14)
        weight.copy_(((codes - 7) * scales).flatten(1)[:, :columns])
        codes.flatten(1)[:, columns:] = 0
        tensors[name.replace(".weight", ".q_weight")] = foreign.words(codes.flatten(1))
        tensors[name.replace(".weight", ".q_scale")] = scales[..., 0].to(dtype)
    foreign.fuse(tensors, ("q_proj", "k_proj", "v_proj"), "c_attn" if "qwen" in model_type else "qkv_proj")
    foreign.fuse(tensors, ("gate_proj", "up_proj"), "gate_up_proj")
    arrays = {}
    for name, tensor in tensors.items():
        if scheme.endswith("_0") and tensor.ndim == 2 and "embed_tokens" not in name:
            tensor = tensor.T.contiguous()
        packed = tensor.dtype == torch.int32
        arrays[name] = tensor.numpy().view(np.uint32) if packed else tensor.float().numpy().astype(str(dtype)[6:])
    tvmjs.dump_tensor_cache(arrays, str(folder), show_progress=False)

    sizes = {"context_window_size": 4096, "prefill_chunk_size": 512, "tensor_parallel_shards": 1}
    inner = model.config.to_dict() | sizes | {"max_batch_size": 16}
    inner["position_embedding_base" if model_type != "qwen2" else "rope_theta"] = 5e4
    for key in ("rope_parameters", "max_position_embeddings", "model_type", "layer_types"):
        inner.pop(key, None)
    config = {"version": "0.1.0", "model_type": model_type, "quantization": scheme, "model_config": inner, **sizes}
    config |= {"sliding_window_size": -1, "temperature": 0.7, "conv_template": CONVERSATION, "eos_token_id": 2}
    (folder / "mlc-chat-config.json").write_text(json.dumps(config))
    tiny.save_tokenizer(folder)
    return model


@pytest.mark.parametrize(
    ("scheme", "model_type"),
    [(scheme, "llama") for scheme in ("q0f16", "q0bf16", "q0f32", "q4f16_0", "q4f16_1", "q4f16_2", "q4f32_1")]
    + [("q4bf16_0", "qwen2"), ("q4bf16_1", "qwen3"), ("q4f16_1", "gemma2")],
)
def test_weights_come_over_exactly(tmp_path, scheme, model_type):
    model = mlc_folder(tmp_path / "mlc", scheme, model_type)
    llmc(f"convert_weight {tmp_path}/mlc --quantization {scheme} -o {tmp_path}/out")
    model.save_pretrained(tmp_path / "plain")
    ours = tiny.reference(tmp_path / "plain", tmp_path / "out")
    assert all(torch.equal(*pair) for pair in zip(ours.parameters(), model.parameters(), strict=True))


@pytest.mark.parametrize(("scheme", "model_type"), [("q4f16_0", "qwen2"), ("q4f16_1", "gemma2")])
def test_logits_match_on_two_shards(build, tmp_path, scheme, model_type):
    model = mlc_folder(tmp_path / "mlc", scheme, model_type)
    with foreign.built_from(build, tmp_path / "mlc", shards=2).executor() as executor:
        parity.assert_as_close_as_rounding_allows(executor, model, "float16", True)


def test_compile_and_serve_take_the_folder_as_it_is(tmp_path, own_cache):
    folder, library = tmp_path / "mlc", tmp_path / "lib.so"
    model = mlc_folder(folder, "q0f32")
    (folder / "tensor-cache.json").rename(folder / "ndarray-cache.json")
    before = sorted(folder.iterdir())
    llmc(f"compile {folder}/mlc-chat-config.json --device cpu -o {library}")
    text = "<|endoftext|><|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n"
    prompt = transformers.AutoTokenizer.from_pretrained(folder).encode(text + "<|im_start|>assistant\n")
    with LLM(folder, model_lib=library, device="cpu") as llm:
        (answer,) = llm.chat([{"role": "user", "content": "Hello"}], temperature=0, max_tokens=8, ignore_eos=True)
        assert (answer.prompt_tokens, answer.token_ids) == (len(prompt), parity.greedy(model, prompt, 8))
    (config,) = map(ModelConfig.load, own_cache.glob("models/*/llmc-config.json"))
    assert (config.stop_token_ids, config.stop_strings, config.sampling.temperature) == ((2, 9), ("THE END",), 0.7)
    assert sorted(folder.iterdir()) == before


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """Empty, but for the compiled kernels."""
    from llmc.files import cache_home

    (objects := cache_home() / "objects").mkdir(parents=True, exist_ok=True)
    (cache := tmp_path / "cache").mkdir()
    (cache / "objects").symlink_to(objects)
    monkeypatch.setenv("LLMC_HOME", str(cache))
    return cache


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: tiny.edit_json(folder / "mlc-chat-config.json", quantization="q3f16_1"), ["q3f16_1"]),
        (lambda folder: (folder / "params_shard_0.bin").write_bytes(b"x"), ["params_shard_0.bin is cut short"]),
        (lambda folder: (folder / "params_shard_0.bin").unlink(), ["params_shard_0.bin is missing"]),
        (lambda folder: (folder / "tensor-cache.json").unlink(), ["no tensor-cache.json"]),
    ],
)
def test_a_faulty_folder_is_refused(tmp_path, damage, words):
    mlc_folder(tmp_path / "mlc", "q4f16_1")
    damage(tmp_path / "mlc")
    refused(f"convert_weight {tmp_path}/mlc -o {tmp_path}/out", *words)


def test_its_command_lines_work_with_the_name_changed(tmp_path):
    source, out = tiny.save_checkpoint(tmp_path / "in"), tmp_path / "out"
    flags = "--model-type auto --device cuda:1 --source auto --source-format huggingface-safetensor"
    notes = llmc(f"convert_weight {source}/ --quantization q4f16_0 {flags} -o {out}").stderr
    flags = "--conv-template chatml_nosystem --tensor-parallel-shard 2 --pipeline-parallel-stages 1 --prefill-chunk 64"
    llmc(f"gen_config {source}/config.json --quantization q4f16_0 {flags} --output {out}/")
    flags = f"--quantization q4f16_0 --opt O3 --host {platform.machine()}-linux-gnu --overrides 'max_batch_size=4'"
    notes += llmc(f"compile {out}/mlc-chat-config.json --device cpu {flags} -o {out}/lib.so").stderr
    assert all(f"Ignoring {flag}:" in notes for flag in ("--device", "--source-format", "--opt"))
    metadata = read_metadata(out / "lib.so")
    assert [metadata.size(key) for key in ("tensor_parallel_shards", "prefill_chunk_size", "max_batch_size")] == [
        2,
        64,
        4,
    ]
    refused(f"compile {out} --quantization q0f16 -o {out}/lib.so", "q4f16_1, not q0f16")


def test_its_way_to_name_awq_weights_works(tmp_path):
    base, out = tiny.save_checkpoint(tmp_path / "base"), tmp_path / "out"
    awq = foreign.save(tmp_path / "awq", *foreign.packed(tiny.tiny_model(), "awq", 128))
    flags = f"--source-format awq --source {awq}/model.safetensors"
    llmc(f"convert_weight {base} --quantization q4f16_autoawq {flags} -o {out}")
    llmc(f"gen_config {base} --quantization q4f16_autoawq --conv-template llama-2 -o {out}")
    assert ModelConfig.load(out).quantization == convert_weight(str(awq), tmp_path / "direct", None).format


def test_a_tilde_after_an_equals_sign_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    llmc(f"gen_config {tiny.save_checkpoint(tmp_path / 'in')} --quantization=q0f16 --out=~/dist")
    assert (tmp_path / "home/dist/llmc-config.json").exists()


def test_its_hub_names_work(tmp_path):
    llmc(f"gen_config HF://HuggingFaceTB/SmolLM2-135M-Instruct --quantization q4f16_1 -o {tmp_path}")
    assert ModelConfig.load(tmp_path).architecture.num_layers == 30


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("gen_config model --quantization q0f16 --pipeline-parallel-stages 2 -o out", "--pipeline-parallel-stages"),
        ("gen_config model --quantization q0f16 --attention-sink-size 4 -o out", "--attention-sink-size"),
        ("compile model --host arm64-apple-ios -o lib.so", "--host"),
        ("compile model -o lib.wasm", ".wasm"),
        ("serve model --embedding-model other", "--embedding-model"),
        ("chat model --overr pipeline_parallel_stages=2", "pipeline_parallel_stages"),
        ("package --mlc-llm-source-dir .", "package"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(line, named):
    refused(line, named)
