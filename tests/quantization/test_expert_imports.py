"""Experts that are quantized already keep every value: AWQ, GPTQ, compressed-tensors and MXFP4."""

import numpy as np
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from llmc.compiler.convert.weights import convert_weight
from llmc.compiler.gen_config.config import gen_config
from llmc.weight_format import FLOAT, FP4, MatrixFormat
from llmc.weights import StoredWeights
from tests import foreign, parity, tiny
from tests.commands import llmc, refused
from tests.compiler.families.test_families import CASES, on_each_device
from tests.quantization.test_imports import PACKINGS
from tests.quantization.test_mixed_formats import INT4, stated_version

CAL = MatrixFormat.of_bits(4, zeros=True)
QWEN2 = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
QWEN2 |= {"shared_expert_intermediate_size": 256}


def packed(folder, case, plain=None, **config):
    """Matrices with `plain` in their names are left unquantized, as the routers are."""
    model = tiny.tiny_model("qwen2_moe", **QWEN2)
    for name, parameter in model.named_parameters():
        if name.endswith("gate.weight"):
            parameter.data.copy_(parameter.half())
    fields, tensors = foreign.packed(model, **PACKINGS[case], **config)
    if plain:
        tensors = {name: tensor for name, tensor in tensors.items() if plain not in name}
        tensors |= {name: t for name, t in foreign.one_by_one(foreign.state_of(model)).items() if plain in name}
    return model, foreign.save(folder / "in", fields, tensors)


def assert_same_function(model, folder, tolerance):
    model.save_pretrained(folder / "plain")
    ours, tokens = tiny.reference(folder / "plain", folder / "out"), list(range(40))
    np.testing.assert_allclose(*(tiny.reference_logits(each, tokens) for each in (ours, model)), atol=tolerance)


@pytest.mark.parametrize("case", PACKINGS)
def test_stored_experts_are_the_checkpoints_own(tmp_path, case, caplog):
    model, source = packed(tmp_path, case)
    format = convert_weight(str(source), tmp_path / "out", None).format
    assert gen_config(str(source), tmp_path / "early", None).quantization == format and "Note" not in caplog.text
    assert "layers.1.experts.down.codes" in StoredWeights(tmp_path / "out") and stated_version(tmp_path / "out") == "2"
    assert_same_function(model, tmp_path, 1e-4)


@pytest.mark.parametrize(
    ("plain", "unquantized"),
    [
        ("shared_expert.", {"0.shared.up", "0.shared.down", "1.shared.up", "1.shared.down"}),
        ("layers.0.mlp.", {"0.experts.up", "0.experts.down", "0.shared.up", "0.shared.down"}),
        ("layers.1.mlp.experts.2.down_proj", {"1.experts.down"}),
        ("layers.1.mlp.experts.2.up_proj", {"1.experts.up"}),
    ],
)
def test_what_the_maker_left_unquantized_stays_so_and_the_rest_keeps_its_bits(tmp_path, plain, unquantized):
    model, source = packed(tmp_path, "gptq shuffled", plain, dynamic={f"-:.*{plain}.*": {}})
    format = convert_weight(str(source), tmp_path / "out", None).format
    names = [f"{n}.{block}.{kind}" for n in (0, 1) for block in ("experts", "shared") for kind in ("up", "down")]
    assert {name for name in names if format.named(f"layers.{name}") == FLOAT} == unquantized
    assert_same_function(model, tmp_path, 0.01)  # those are rounded to float16


@pytest.mark.parametrize(
    ("case", "plain", "shards", "device"),
    [
        *on_each_device("gptq shuffled", "layers.1.mlp.experts.2.down_proj", 2, soak=False),
        *on_each_device("gptq 8 bits", None, 1, soak=True),
        *on_each_device("awq", "shared_expert.", 1, soak=True),
        *on_each_device("compressed-tensors", None, 2, soak=True),
    ],
)
def test_logits_match_the_dequantized_weights(build, tmp_path, case, plain, shards, device):
    model, source = packed(tmp_path, case, plain)
    convert_weight(str(source), tmp_path / "in-llmc", None)  # the config follows the weights, even to compile
    with foreign.built_from(build, source, device=device, shards=shards).executor() as executor:
        parity.assert_as_close_as_rounding_allows(executor, model, "float16", device == "cpu")


def mxfp4(folder, edit=lambda blocks, scales: None):
    """A gpt-oss with random MXFP4 experts, which transformers' own code dequantizes for the model."""
    model, generator = tiny.tiny_model("gpt_oss", **CASES["gpt_oss"][1]), torch.Generator().manual_seed(0)
    foreign.snap_to_four_bits(model)
    tensors = foreign.state_of(model)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors[name].shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
        blocks[:, 0, 0], scales[:, 0, 0] = 0x80, 0  # zeros, with the exponent that packers give them
        edit(blocks, scales)
        tensors.pop(name).copy_(convert_moe_packed_tensors(blocks, scales))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    return model, foreign.save(folder / "in", config, tensors)


@pytest.mark.parametrize(
    ("scheme", "dtype", "shards", "device"),
    [*on_each_device(None, "bfloat16", 1, soak=True), *on_each_device("q4f16_1", "float16", 2, soak=False)],
)
def test_mxfp4_logits_match_transformers(build, tmp_path, scheme, dtype, shards, device):
    model, source = mxfp4(tmp_path)
    with foreign.built_from(build, source, scheme, device=device, shards=shards).executor() as executor:
        parity.assert_as_close_as_rounding_allows(executor, model, dtype, device == "cpu")


@pytest.mark.parametrize(
    ("flags", "name", "experts", "attention", "head"),
    [
        ("", "mxfp4", FP4, FLOAT, FLOAT),
        ("--embedding-bits 4", "mxfp4", FP4, FLOAT, INT4),
        ("--quantization q4bf16_1", "q4bf16_1", FP4, INT4, INT4),
        pytest.param(
            "--quantization q4f16_cal --calibration-tokens 64", "q4f16_cal", FP4, CAL, INT4, marks=pytest.mark.soak
        ),
        ("--quantization q0f32", "q0f32", FLOAT, FLOAT, FLOAT),
    ],
)
def test_a_scheme_is_for_the_matrices_beside_mxfp4_experts(tmp_path, flags, name, experts, attention, head):
    model, source = mxfp4(tmp_path)
    for command in (f"convert_weight {flags}", "gen_config"):
        llmc(f"{command} {source} -o {tmp_path / 'out'}")
    weights, own = StoredWeights(tmp_path / "out"), model.model.layers[1].mlp.experts.down_proj.detach().mT.numpy()
    formats = [weights.format.named(matrix) for matrix in ("layers.1.experts.down", "layers.1.qkv", "head")]
    assert (weights.format.name, formats) == (name, [experts, attention, head])
    if experts == FLOAT:
        np.testing.assert_array_equal(weights["layers.1.experts.down.weight"], own)
    else:
        blocks = tiny.load_file(source / "model.safetensors")["model.layers.1.mlp.experts.down_proj_blocks"]
        np.testing.assert_array_equal(weights["layers.1.experts.down.codes"], blocks.flatten(2))


@pytest.mark.parametrize(
    ("exponent", "scheme", "words"),
    [(103, "q4f16_1", "float16 cannot hold"), (141, "q8f16_1", "float16 cannot hold"), (255, "q4bf16_1", "NaN")],
)
def test_mxfp4_scales_that_would_not_be_exact_are_refused(tmp_path, exponent, scheme, words):
    _, source = mxfp4(tmp_path, lambda _, scales: scales[5, 3].fill_(exponent))
    refused(f"convert_weight {source} --quantization {scheme} -o {tmp_path / 'out'}", "gate_up_proj[5]", words)
    assert not (tmp_path / "out/weights.safetensors").exists()


def test_experts_in_16_bits_under_a_config_that_says_mxfp4_stay_as_they_are(tmp_path):
    source = tiny.save_checkpoint(tmp_path / "in", "gpt_oss", **CASES["gpt_oss"][1])
    tiny.edit_json(source / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert convert_weight(str(source), tmp_path / "out", None).format.named("layers.0.experts.up") == FLOAT
