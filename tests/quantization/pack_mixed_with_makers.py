"""Writes makers_mixed.safetensors: a small matrix in each FP8, FP4 and auto-round format, as the format's own library
packs it, and as that library unpacks it again.

    pip install --no-deps --target /tmp/makers compressed-tensors==0.21.0 nvidia-modelopt==0.49.0 auto-round==0.16.1 \
        accelerate loguru psutil scipy omegaconf antlr4-python3-runtime==4.9.3 nvidia-ml-py pulp rich
    PYTHONPATH=/tmp/makers:. python tests/quantization/pack_mixed_with_makers.py
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

from tests.quantization.pack_with_makers import skip_initializer

SIZE = 64


def matrix():
    """Its rows and groups differ in size, so that a scale in the wrong place shows."""
    return torch.randn(SIZE, SIZE) * (0.05 + 0.1 * torch.rand(SIZE, SIZE // 16)).repeat_interleave(16, 1)


def with_transformers():
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    for name, block in ("fp8_block", (16, 32)), ("fp8_tensor", None):
        quantizer = SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=block, scale_fmt="float"))
        state = Fp8Quantize(quantizer)._quantize_one("m.weight", matrix())
        weight, scales = state["m.weight"], state["m.weight_scale_inv"]
        expected = Fp8Dequantize(quantizer)._dequantize_one(weight, scales, torch.float32)
        yield name, {"weight": weight, "weight_scale_inv": scales.squeeze()}, expected


def with_modelopt():
    skip_initializer("modelopt.torch", "modelopt.torch.opt", "modelopt.torch.quantization")
    skip_initializer("modelopt.torch.quantization.backends")
    from modelopt.torch.quantization.qtensor.fp8_tensor import FP8QTensor
    from modelopt.torch.quantization.qtensor.nvfp4_tensor import NVFP4QTensor

    packed, scales, whole = NVFP4QTensor.quantize(matrix(), 16)
    state = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": whole}
    yield "modelopt_nvfp4", state, packed.dequantize(scale=scales, double_scale=whole, block_sizes={-1: 16})
    packed, scales = FP8QTensor.quantize(matrix())
    yield "modelopt_fp8", {"weight": packed._quantized_data, "weight_scale": scales}, packed.dequantize(scale=scales)


def with_compressed_tensors():
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    for name, preset, format, size in (
        ("compressed_fp8", "FP8_DYNAMIC", "float-quantized", SIZE),
        ("compressed_mxfp8", "MXFP8A16", "mxfp8-quantized", 32),
        ("compressed_nvfp4", "NVFP4A16", "nvfp4-pack-quantized", 16),
        ("compressed_mxfp4", "MXFP4A16", "mxfp4-pack-quantized", 32),
        ("compressed_int4", "W4A16", "pack-quantized", 32),
    ):
        scheme, state = preset_name_to_scheme(preset, ["Linear"]), {"weight": (weight := matrix())}
        if preset == "W4A16":
            scheme.weights.group_size = size
        if "nvfp4" in name:
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        low, high = weight.unflatten(1, (-1, size)).aminmax(dim=2)
        state["weight_scale"], _ = calculate_qparams(low, high, scheme.weights, state.get("weight_global_scale"))
        compressor = BaseCompressor.get_value_from_registry(format)
        state = compressor.compress(state, scheme)
        yield name, state, compressor.decompress(dict(state), scheme)["weight"]


def with_auto_round():
    skip_initializer("auto_round", "auto_round.utils", "auto_round.export", "auto_round.export.export_to_awq")
    sys.modules["auto_round.utils"].get_packing_device = torch.device
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    for maker, bits, size, symmetric in (
        ("auto_gptq", 4, 32, True),
        ("auto_gptq", 3, 64, True),
        ("auto_gptq", 8, 32, True),
        ("gptqmodel", 2, 16, False),
        ("gptqmodel", 5, 32, False),
        ("auto_awq", 4, 16, False),
    ):
        layer = torch.nn.Linear(SIZE, SIZE, bias=False)
        scales = ((0.2 + 0.2 * torch.rand(SIZE, SIZE // size)) / 2**bits).half().float()
        zeros = 2 ** (bits - 1) + torch.randint(-2, 2, scales.shape).float() * (not symmetric)
        codes = torch.randint(2**bits, (SIZE, SIZE))
        layer.weight.data = (codes - zeros.repeat_interleave(size, 1)) * scales.repeat_interleave(size, 1)
        if maker == "auto_awq":
            packed = WQLinear_GEMM.from_linear(layer, bits, size, scales=scales.T, zeros=zeros.T, device="cpu")
        else:
            packed = (qlinear_torch_zp if maker == "auto_gptq" else qlinear_torch).QuantLinear(
                bits, size, SIZE, SIZE, False
            )
            packed.device = "cpu"  # as its exporter sets it
            packed.pack(layer, scales, zeros, None, "cpu")
        yield f"{maker}_{bits}_{size}", packed.state_dict(), packed(torch.eye(SIZE, dtype=torch.float16)[None])[0].T


def main():
    torch.manual_seed(0)
    tensors = {}
    for maker in (with_transformers, with_compressed_tensors, with_auto_round, with_modelopt):
        for name, state, expected in maker():
            tensors |= {f"{name}.{key}": value.detach().contiguous() for key, value in state.items()}
            tensors[f"{name}.expected"] = expected.detach().contiguous()
    save_file(tensors, Path(__file__).with_name("makers_mixed.safetensors"))


if __name__ == "__main__":
    main()
