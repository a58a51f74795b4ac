"""FP8, NVFP4 and auto-round checkpoints, made of matrices that their makers' own code packed and unpacked."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from llmc.compiler.checkpoint.checkpoint import Checkpoint
from llmc.compiler.checkpoint.mixed import Mixed
from llmc.compiler.convert.weights import convert_weight
from llmc.compiler.gen_config.config import read_config
from llmc.errors import LlmcError
from llmc.quantization.importer import Tensor
from llmc.weight_format import FLOAT, FP4, FP8, NVFP4, MatrixFormat
from tests import foreign, hybrids, parity, tiny

MAKERS = load_file(Path(__file__).with_name("makers_mixed.safetensors"))
SQUARE = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [16, 32], "activation_scheme": "dynamic"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
integers = MatrixFormat.of_bits


def compressed(*groups):
    """Each group is its targets, and the settings of its weights."""
    listed = {f"group_{n}": {"targets": targets, "weights": weights} for n, (targets, weights) in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": listed, "ignore": ["lm_head"]}


def auto_round(maker, bits, size, symmetric, **others):
    settings = {"bits": bits, "group_size": size, "sym": symmetric, "data_type": "int", **others}
    return {"quant_method": "auto-round", "packing_format": f"auto_round:{maker}", **settings}


FLOATS = {"type": "float", "num_bits": 8}
CASES = {
    "fp8_block": (FP8_BLOCKS, FP8),
    "fp8_tensor": (FP8_BLOCKS | {"weight_block_size": None}, FP8),
    "modelopt_nvfp4": (MODELOPT, NVFP4),
    "modelopt_fp8": (MODELOPT | {"quant_algo": "FP8"}, FP8),
    "compressed_fp8": (compressed((["Linear"], FLOATS)), FP8),
    "compressed_mxfp8": (compressed((["Linear"], FLOATS | {"group_size": 32})), FP8),
    "compressed_nvfp4": (compressed((["Linear"], FLOATS | {"num_bits": 4, "group_size": 16})), NVFP4),
    "compressed_mxfp4": (compressed((["Linear"], FLOATS | {"num_bits": 4, "group_size": 32})), FP4),
    "compressed_int4": (
        compressed((["Linear"], FLOATS), (["re:.*_proj$"], {"num_bits": 4, "group_size": 32})),
        integers(4),
    ),
    "auto_gptq_4_32": (auto_round("auto_gptq", 4, 32, True), integers(4)),
    "auto_gptq_3_64": (auto_round("auto_gptq", 3, 64, True), integers(3)),
    "auto_gptq_8_32": (auto_round("auto_gptq", 8, 32, True), integers(8)),
    "gptqmodel_2_16": (auto_round("gptqmodel", 2, 16, False), integers(2, zeros=True, group=16)),
    "gptqmodel_5_32": (auto_round("gptqmodel", 5, 32, False), integers(5, zeros=True)),
    "auto_awq_4_16": (auto_round("auto_awq", 4, 16, False), integers(4, zeros=True, group=16)),
}


def packed(packing, cases, model_type="llama", dtype="float16", **shape):
    """`cases` names the packed matrix for the modules whose names end so. The model gets what the maker unpacks."""
    model = tiny.tiny_model(model_type, **SQUARE | shape)
    tensors = foreign.one_by_one(foreign.state_of(model))
    for module in [name.removesuffix(".weight") for name in tensors]:
        if case := next((case for end, case in cases.items() if module.endswith(end)), None):
            parts = {name.partition(".")[2]: tensor for name, tensor in MAKERS.items() if name.startswith(f"{case}.")}
            tensors.pop(f"{module}.weight").copy_(parts.pop("expected"))
            tensors |= {f"{module}.{last}": part for last, part in (parts | {"input_scale": torch.ones(())}).items()}
    return model, model.config.to_dict() | {"dtype": dtype, "quantization_config": packing}, tensors


@pytest.mark.parametrize("case", CASES)
def test_values_are_those_that_the_maker_unpacks(tmp_path, case):
    packing, format = CASES[case]
    source = str(foreign.save(tmp_path / "in", *packed(packing, {"_proj": case})[1:]))
    modules, expected = Checkpoint(source).modules(), MAKERS[f"{case}.expected"]
    matrix = modules.matrix(modules.named["layers.1.down"])
    # compressed-tensors rounds NVFP4's scales to the type that it gives, and then the products.
    np.testing.assert_allclose(matrix.dequantized(), expected.float(), rtol=1.01 * torch.finfo(expected.dtype).eps)
    stored = convert_weight(source, tmp_path / "out", None).format
    assert (matrix.format, stored.named("layers.0.qkv"), stored.named("head")) == (format, format, FLOAT)
    assert read_config(source, None).quantization == stored


@pytest.mark.parametrize("down", [1, 2])
def test_modelopts_block_scales_have_four_axes(down):
    codes = np.ones((128 * down, 256), ml_dtypes.float8_e4m3fn)
    scales = np.arange(1, 1 + 2 * down, dtype=np.float32).reshape(down, 1, 2, 1)
    stored = {"m.weight": Tensor(codes.shape, lambda: codes, dtype="F8_E4M3")}
    stored["m.weight_scale"] = Tensor(scales.shape, lambda: scales, dtype="F32")
    matrix = Mixed("fp8", "float16", (), (128, 128)).gather(stored)["m.weight"].read().dequantized()
    np.testing.assert_array_equal(matrix, np.kron(scales.reshape(down, 2), np.ones((128, 128))))


SMALL_FLOATS = {"0.self_attn.v_proj": "fp8_block", "0.mlp.down_proj": "compressed_fp8", "o_proj": "fp8_tensor"}
SMALL_FLOATS |= {"gate_proj": "compressed_nvfp4", "_proj": "modelopt_nvfp4"}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "mlp_only_layers": [0]}
WIDTHS = {"down_proj": {"bits": 8}, r".*\.o_proj": {"bits": 3, "group_size": 64}}
MIXTURES = {
    "floats": (FP8_BLOCKS, SMALL_FLOATS, "qwen3_moe", "float16", EXPERTS),
    "floats in bfloat16": (FP8_BLOCKS, SMALL_FLOATS, "qwen3_moe", "bfloat16", EXPERTS),
    "auto-round": (
        auto_round("auto_gptq", 4, 32, True, extra_config=WIDTHS),
        {"down_proj": "auto_gptq_8_32", "o_proj": "auto_gptq_3_64", "_proj": "auto_gptq_4_32"},
        "qwen2",
        "float16",
        {},
    ),
}


@pytest.mark.parametrize(
    ("mixture", "shards", "device"),
    [
        pytest.param(mixture, shards, device, marks=marks)
        for mixture in MIXTURES
        for shards in (1, 2)
        for device, marks in (
            ("cpu", [pytest.mark.soak] * ((mixture, shards) != ("floats", 2))),
            ("cuda", [pytest.mark.gpu]),
        )
    ],
)
def test_logits_of_a_mixture(build, tmp_path, mixture, shards, device):
    *arguments, dtype, shape = MIXTURES[mixture]
    model, config, tensors = packed(*arguments, dtype, **shape)
    source = foreign.save(tmp_path / "in", config, tensors)
    convert_weight(str(source), tmp_path / "in-llmc", None)  # the config follows the weights
    with foreign.built_from(build, source, device=device, shards=shards).executor() as executor:
        parity.assert_as_close_as_rounding_allows(executor, model, dtype, device == "cpu")


@pytest.mark.parametrize("case", ["fp8_block", "modelopt_fp8", "modelopt_nvfp4"])
def test_experts_that_are_stored_together(tmp_path, case):
    _, config, tensors = packed(CASES[case][0], {"down_proj": case}, "qwen3_moe", **EXPERTS)
    convert_weight(str(foreign.save(tmp_path / "apart", config, tensors)), tmp_path / "a", None)
    experts = "model.layers.1.mlp.experts"
    for last in [name.rpartition(".")[2] for name in tensors if name.startswith(f"{experts}.0.down_proj.")]:
        name = {"weight": "", "weight_scale_inv": "_scale_inv"}.get(last, f"_{last}")
        tensors[f"{experts}.down_proj{name}"] = torch.stack(
            [tensors.pop(f"{experts}.{n}.down_proj.{last}") for n in range(4)]
        )
    convert_weight(str(foreign.save(tmp_path / "together", config, tensors)), tmp_path / "b", None)
    assert (tmp_path / "a/weights.safetensors").read_bytes() == (tmp_path / "b/weights.safetensors").read_bytes()


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.soak), parity.DEVICES[1]])
def test_a_hybrids_unquantized_gates_leave_the_rest_of_their_matrix_in_fp8(build, tmp_path, device):
    """The blocks do not divide the rows, either."""
    model = tiny.tiny_model("qwen3_5_text", **hybrids.QWEN3_5)
    tensors, generator = foreign.state_of(model), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("_proj.weight", "qkv.weight", "_z.weight"))]:
        rows, columns = (weight := tensors[name]).shape
        scales = (1 + torch.rand(-(-rows // 48), -(-columns // 96), generator=generator)).bfloat16() / 512
        wide = scales.float().repeat_interleave(48, 0).repeat_interleave(96, 1)[:rows, :columns]
        tensors[name], tensors[f"{name}_scale_inv"] = (weight / wide).clamp(-448, 448).to(torch.float8_e4m3fn), scales
        weight.copy_(tensors[name].float() * wide)
    packing = FP8_BLOCKS | {"weight_block_size": [48, 96], "modules_to_not_convert": ["in_proj_a", "in_proj_b"]}
    source = foreign.save(
        tmp_path / "in", model.config.to_dict() | {"dtype": "float16", "quantization_config": packing}, tensors
    )
    for weight in (weight for weight in model.parameters() if weight.ndim == 2):
        weight.data = weight.data.half().float()  # as a float16 checkpoint's are once they are dequantized
    with foreign.built_from(build, source, device=device, shards=2).executor() as executor:
        parity.assert_as_close_as_rounding_allows(executor, model, "float16")
    format = read_config(str(source), None).quantization
    assert [format.named(f"layers.0.recurrent.in{piece}") for piece in ("", ".from4")] == [FP8, FLOAT]


def test_a_config_alone_says_which_matrices_are_what(tmp_path):
    """As ModelOpt writes it into a file of its own, with the names of a release that also has a vision tower."""
    model = tiny.tiny_model("qwen3_5_moe_text", **hybrids.QWEN3_5 | hybrids.QWEN_EXPERTS)
    (tmp_path / "config.json").write_text(json.dumps(hybrids.as_qwen3_5(model)[0]))
    layers = {"0.mlp.experts": "W4A16_NVFP4", "1.mlp.experts": "NVFP4", "0.linear_attn.out_proj": "FP8"}
    listed = {f"model.language_model.layers.{name}": {"quant_algo": kind} for name, kind in layers.items()}
    settings = {"quant_algo": "MIXED_PRECISION", "exclude_modules": ["model.language_model.layers.1.mlp*"]}
    settings["quantized_layers"] = listed | {"lm_head": {"quant_algo": "NVFP4"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    format = read_config(str(tmp_path), None).quantization
    names = ("head", "layers.0.experts.up", "layers.0.recurrent.out", "layers.1.experts.up", "layers.1.qkv", "embed")
    assert [format.named(name) for name in names] == [NVFP4, NVFP4, FP8, FLOAT, FLOAT, FLOAT]


NAN = torch.full((64, 64), torch.nan).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("case", "changes", "words"),
    [
        ("fp8_block", {"weight_scale_inv": ...}, "down_proj.weight has no scales"),
        ("fp8_block", {"weight": ...}, "has scales and no weights"),
        ("fp8_block", {"weight_scale_inv": torch.ones(3, 2)}, r"has \[3, 2\] scales for \[64, 64\] weights"),
        ("fp8_block", {"weight": NAN}, "holds NaN"),
        ("fp8_block", {"weight": NAN.float().to(torch.float8_e5m2)}, "does not implement F8_E5M2"),
        ("modelopt_nvfp4", {"weight_scale_2": ...}, "neither weight_scale_2 nor"),
        ("modelopt_nvfp4", {"pre_quant_scale": torch.ones(64)}, "pre_quant_scale, for which its config has no place"),
        ("auto_gptq_3_64", {"scales": torch.ones(2, 64)}, "has a scales of"),
        ("auto_gptq_4_32", {"g_idx": torch.arange(64, dtype=torch.int32) % 2}, "has an activation order"),
    ],
)
def test_tensors_that_do_not_fit_are_named(tmp_path, case, changes, words):
    _, config, tensors = packed(CASES[case][0], {"_proj": case})
    tensors |= {f"model.layers.1.mlp.down_proj.{last}": tensor for last, tensor in changes.items()}
    source = foreign.save(tmp_path / "in", config, {name: t for name, t in tensors.items() if t is not ...})
    with pytest.raises(LlmcError, match=words):
        convert_weight(str(source), tmp_path / "out", None)
