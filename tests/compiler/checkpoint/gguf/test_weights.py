"""A GGUF file's families and block types, against transformers and the gguf package."""

import dataclasses

import gguf
import numpy as np
import pytest
import torch

from llmc.compiler.convert.weights import convert_weight
from llmc.compiler.gen_config.config import gen_config
from llmc.quantization.ggml import BLOCK_TYPES, read_blocks
from llmc.weight_format import FLOAT, KERNEL_FORMATS, MatrixFormat
from llmc.weights import StoredWeights
from tests import foreign, ggufs, parity, tiny

WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 4}


def converted(source, folder, scheme=None):
    convert_weight(str(source), folder, scheme)
    return gen_config(str(source), folder, scheme), tiny.stored_weights(folder) if scheme else None


def numbers(architecture):
    """All that it says, with each RoPE as its frequencies."""
    fields = architecture.model_dump(exclude={"kinds", "layers"})
    for index in range(architecture.num_layers):
        layer = architecture.layer(index)
        fields[index] = layer.model_dump(exclude={"mixer": {"rope"}})
        if rope := getattr(layer.mixer, "rope", None):
            fields[index]["rope"] = [float(f"{value:.5g}") for value in (*rope.frequencies(), rope.magnitude)]
    return fields


def assert_same_model(file, checkpoint, folder):
    (config, weights), (wanted, right) = (converted(s, folder / s.name.upper(), "q0f32") for s in (file, checkpoint))
    assert numbers(config.architecture) == numbers(wanted.architecture)
    assert (config.context_window_size, weights.keys()) == (wanted.context_window_size, right.keys())
    for name, array in right.items():
        np.testing.assert_allclose(weights[name], array, rtol=0, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("case", ggufs.CASES)
def test_a_file_converts_to_what_its_checkpoint_does(tmp_path, case):
    family, model_type, shape = ggufs.CASES[case]
    model = tiny.tiny_model(model_type, **shape)
    checkpoint = foreign.save(tmp_path / "hf", model.config.to_dict(), foreign.state_of(model))
    assert_same_model(ggufs.save(tmp_path / "model.gguf", model, family), checkpoint, tmp_path)


def test_tensors_that_newer_files_join_and_mtp_layers(tmp_path, caplog):
    family, model_type, shape = ggufs.CASES["qwen3_5_moe"]
    model = tiny.tiny_model(model_type, **shape)
    checkpoint = foreign.save(tmp_path / "hf", model.config.to_dict(), foreign.state_of(model))
    tensors = ggufs.tensors_of(model, family) | {"blk.3.nextn.enorm.weight": np.ones(128, np.float32)}
    foreign.fuse(tensors, ("ffn_gate_exps", "ffn_up_exps"), "ffn_gate_up_exps", lambda parts: np.concatenate(parts, 1))
    foreign.fuse(tensors, ("attn_qkv", "attn_gate"), "attn_qkv_gate", np.concatenate)
    foreign.fuse(tensors, ("ssm_beta", "ssm_alpha"), "ssm_beta_alpha", np.concatenate)
    foreign.fuse(tensors, ("attn_q.", "attn_k.", "attn_v."), "attn_qkv.", np.concatenate)
    keys = ggufs.keys_of(model, family) | {f"{family}.block_count": 4, f"{family}.nextn_predict_layers": 1}
    assert_same_model(ggufs.write(tmp_path / "model.gguf", family, keys, tensors), checkpoint, tmp_path)
    assert "MTP layers" in caplog.text


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_blocks_keep_their_values(kind):
    (blocks, _), expected = ggufs.random_blocks(kind, (64, 512), np.random.default_rng(0))
    if kind in ("Q4_1", "Q5_1"):  # a scale of 0, and one that is as nothing beside the minimum
        blocks[0, :2], blocks[1, :4] = 0, np.array([1e-7, 3.0], "<f2").view(np.uint8)
        expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])
    matrix = read_blocks(kind, blocks)
    assert matrix.format == BLOCK_TYPES[kind].format
    assert matrix.zeros is None or np.isfinite(matrix.zeros.astype(np.float16)).all()
    np.testing.assert_allclose(matrix.dequantized(), expected, rtol=2e-6, atol=1e-7)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_a_wider_format_holds_the_same_values(kind):
    matrix = read_blocks(kind, ggufs.random_blocks(kind, (4, 256), np.random.default_rng(0))[0][0])
    for other in KERNEL_FORMATS:
        if (format := MatrixFormat.holding([matrix.format, other])) != FLOAT:
            wider = matrix.widened(format)
            assert wider.codes.max() < 2**format.bits and (format.zeros or wider.zeros is None)
            np.testing.assert_array_equal(wider.dequantized(), matrix.dequantized(), str(format))


def in_float16(kind, blocks, values):
    """gguf's values, as they are dequantized with a scale, a zero and an offset in float16 (see cuda/matrix.cuh)."""

    def rounded(array):
        return array.astype(np.float16).astype(np.float32)

    exact = read_blocks(kind, blocks.reshape(-1, blocks.shape[-1]))
    weights = dataclasses.replace(exact, scales=rounded(exact.scales), zeros=None).dequantized()
    if exact.zeros is not None:
        weights += rounded((exact.middle - rounded(exact.zeros)) * rounded(exact.scales)).repeat(exact.group, 1)
    weights = rounded(weights).reshape(values.shape)
    assert np.linalg.norm(weights - values) < 2**-10 * np.linalg.norm(values)
    return weights


def quantized_qwen(path, kinds, model_type="qwen3", **shape):
    """`kinds` has a type for the tensors whose names end so. The model gets their values."""
    model, rng, changed = tiny.tiny_model(model_type, **WIDE, head_dim=32, **shape), np.random.default_rng(0), {}
    family = model_type.replace("_", "")
    for name, array in ggufs.tensors_of(model, family).items():
        if kind := next((kind for end, kind in kinds.items() if name.endswith(f"{end}.weight")), None):
            changed[name], values = ggufs.random_blocks(kind, array.shape, rng, array.std())
            values = in_float16(kind, changed[name][0], values)
            if "_exps" in name:  # this array is a copy
                experts = model.model.layers[int(name.split(".")[1])].mlp.experts
                array = (experts.down_proj if "down" in name else experts.gate_up_proj.chunk(2, 1)["up" in name]).data
            torch.as_tensor(array).copy_(torch.from_numpy(values))
    return model, ggufs.save(path, model, family, tensors=changed)


Q4_K_M = {"blk.1.attn_v": "Q6_K", "blk.1.ffn_down": "Q6_K", "attn_output": "Q4_K", "output": "Q6_K"}
Q4_K_M |= dict.fromkeys(("token_embd", "attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up", "ffn_down"), "Q4_K")
OTHERS = {"token_embd": "Q3_K", "attn_q": "Q2_K", "attn_k": "Q3_K", "attn_v": "Q5_K", "attn_output": "IQ4_XS"}
OTHERS |= {"0.ffn_gate_exps": "IQ4_NL", "0.ffn_up_exps": "IQ4_NL", "ffn_gate_exps": "Q5_1", "ffn_up_exps": "Q4_0"}
OTHERS |= {"ffn_down_exps": "Q6_K", "output": "Q5_0"}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True}


@pytest.mark.parametrize("device", parity.DEVICES)
@pytest.mark.parametrize("shards", [1, 2])
def test_a_mixture_of_types_matches_its_own_weights_at_about_its_own_size(build, tmp_path, shards, device):
    model, file = quantized_qwen(tmp_path / "model.gguf", Q4_K_M)
    built = foreign.built_from(build, file, device=device, shards=shards)
    with built.executor() as executor:
        parity.assert_as_close_as_rounding_allows(executor, model, "float16", device == "cpu")
    weights = StoredWeights(built.folder)
    assert "layers.1.qkv.from2.codes" in weights and "layers.0.qkv.from2.codes" not in weights
    assert weights.path.stat().st_size < 1.11 * file.stat().st_size


@pytest.mark.parametrize(
    ("shards", "device"),
    [pytest.param(2, "cpu", marks=pytest.mark.soak), pytest.param(1, "cuda", marks=pytest.mark.gpu)],
)
def test_the_other_types_and_experts(build, tmp_path, shards, device):
    model, file = quantized_qwen(tmp_path / "model.gguf", OTHERS, "qwen3_moe", **EXPERTS)
    with foreign.built_from(build, file, device=device, shards=shards).executor() as executor:
        parity.assert_as_close_as_rounding_allows(executor, model, "float16", device == "cpu")


def test_quantized_value_heads_are_put_in_order(tmp_path):
    family, model_type, shape = ggufs.CASES["qwen3_5"]
    model, rng = tiny.tiny_model(model_type, **shape), np.random.default_rng(0)
    names = {
        name: array.shape
        for name, array in ggufs.tensors_of(model, family).items()
        if array.shape[1:] in ((128,), (192,))
    }
    pairs = {
        name: ggufs.random_blocks("Q5_1" if "alpha" in name else "Q4_1", shape, rng) for name, shape in names.items()
    }
    files = [
        ggufs.save(
            tmp_path / f"{kind}.gguf", model, family, tensors={name: pair[index] for name, pair in pairs.items()}
        )
        for index, kind in enumerate(("blocks", "floats"))
    ]
    assert_same_model(*files, tmp_path)
    assert converted(files[0], tmp_path / "own")[0].quantization.named("layers.0.recurrent.out").bits == 4


def test_rope_scaling_that_is_only_a_tensor_holds_past_the_original_context(build, tmp_path):
    model = tiny.tiny_model(**ggufs.CASES["llama3"][2])
    with foreign.built_from(build, ggufs.save(tmp_path / "model.gguf", model)).executor() as executor:
        assert parity.largest_error(executor, model) < 1e-3
