"""Recognizes an already quantized checkpoint from its config, and settles the format that its weights are stored in."""

from dataclasses import replace
from typing import get_args

from llmc.abi import GROUP
from llmc.architecture import Architecture
from llmc.compiler.checkpoint import mixed_configs
from llmc.compiler.checkpoint.mixed import Mixed
from llmc.compiler.checkpoint.source import Source
from llmc.compiler.families.settings import Settings
from llmc.errors import LlmcError
from llmc.quantization import allocation, schemes
from llmc.quantization.awq import Awq
from llmc.quantization.compressed_tensors import CompressedTensors
from llmc.quantization.gptq import Gptq
from llmc.quantization.importer import CONFIG_KEYS, SIDE_FILES, Importer
from llmc.quantization.mxfp4 import Mxfp4
from llmc.weight_format import Bits, Dtype, WeightFormat

_ANY_CASE = ("quant_method", "version", "format", "checkpoint_format", "backend")
_MIXED = {"fp8": mixed_configs.fp8, "modelopt": mixed_configs.modelopt, "auto-round": mixed_configs.auto_round}
METHODS = ("gptq", "awq", "compressed-tensors", "mxfp4", *_MIXED)


def find_importer(source: Source, config: Settings) -> Importer | Mixed | None:
    key = next((key for key in CONFIG_KEYS if key in config), None)
    if key:
        packing = config.section(key)
    else:
        source.fetch(*SIDE_FILES)
        name = next((name for name in SIDE_FILES if source.find(name)), None)
        if not name:
            return None
        packing = Settings(source.json(name), source.folder / name).with_defaults(quant_method=SIDE_FILES[name])
    if "quant_algo" in packing:  # older exports of ModelOpt name no method
        packing = packing.with_defaults(quant_method="modelopt")
    if "quant_method" not in packing and not any(key in packing for key in ("desc_act", "sym", "damp_percent")):
        config.refuse(key or "quant_method", "It names no quant_method. Use the model's 16-bit checkpoint.")  # MLX, bnb
    names = {key: value.lower() for key, value in packing.values.items() if key in _ANY_CASE and isinstance(value, str)}
    packing = replace(packing, values={**packing.values, **names})
    method = packing.choice("quant_method", *METHODS)
    stated = [
        part.values.get(key) for part in (config, config.section("text_config")) for key in ("dtype", "torch_dtype")
    ]
    dtype: Dtype = next((dtype for dtype in get_args(Dtype) if dtype in stated), "float16")  # that of its scales
    if method == "mxfp4":
        return Mxfp4()
    if method in _MIXED:
        return _MIXED[method](packing, dtype)
    if method == "compressed-tensors":
        if packing.values.get("transform_config"):
            packing.refuse("transform_config")
        packing.section("sparsity_config").choice("format", "dense")
        uniform = mixed_configs.is_uniform_integers(packing)
        return _compressed_tensors(packing, dtype) if uniform else mixed_configs.compressed_tensors(packing, dtype)
    return _awq(packing) if method == "awq" else _gptq(packing)


def choose_format(
    own: WeightFormat | None,
    quantization: str | None,
    arch: Architecture,
    embedding_bits: int | None,
    bits_per_weight: float | None = None,
) -> WeightFormat:
    """`own` is the checkpoint's, if any. A scheme of that width picks only the dtype, and a q0 scheme dequantizes."""
    if own and own.quantizes and quantization in schemes.MIXED:
        if quantization != schemes.AUTO or bits_per_weight:
            raise LlmcError(
                f"the checkpoint is already quantized ({own.name}), and a mix of widths would round it again. "
                "Leave --quantization and --bits-per-weight out, or convert the unquantized model."
            )
        quantization = None
    if quantization in schemes.MIXED:
        specs = list(arch.weights())
        settled = allocation.table_widths(specs, embedding_bits and schemes.checked_embedding_bits(embedding_bits))
        widths = allocation.allocate(specs, allocation.usual_costs(specs), bits_per_weight, settled)
        return allocation.mixed_format(quantization, specs, widths)
    if own == Mxfp4().format:
        return _beside_fp4(Mxfp4().format, quantization, arch, embedding_bits)
    if own is None or (quantization not in (None, own.name) and not own.bits):
        if quantization is None:
            raise LlmcError(f"choose a scheme with --quantization: one of {', '.join(schemes.NAMES)}.")
        if quantization == "q4f16_autoawq":
            raise LlmcError("q4f16_autoawq needs an AWQ checkpoint, and this is not one. Use q4f16_1 or q4f16_cal.")
        return schemes.weight_format(quantization, arch.tied_embeddings, embedding_bits)
    format = own
    if quantization and not schemes.describes(quantization, format):
        scheme = schemes.SCHEMES[schemes.scheme_name(quantization)]
        if not scheme.bits:
            return schemes.weight_format(quantization, arch.tied_embeddings, embedding_bits)
        if scheme.bits != format.bits or scheme.calibrated:
            raise LlmcError(
                f"the checkpoint is already quantized ({format.name}, {format.bits} bits), and {quantization} would "
                "round it again. Leave --quantization out, or start from the 16-bit checkpoint."
            )
        format = format.model_copy(update={"dtype": scheme.dtype})
    if embedding_bits is not None:
        format = format.with_embedding_bits(schemes.checked_embedding_bits(embedding_bits))
    return format


def _beside_fp4(
    own: WeightFormat, quantization: str | None, arch: Architecture, embedding_bits: int | None
) -> WeightFormat:
    """Only the experts are quantized already. They stay as they are, and a scheme is for the other matrices."""
    if quantization and quantization != own.name:
        format = choose_format(None, quantization, arch, embedding_bits)
        return format.with_matrices(own.matrices) if format.bits else format
    if embedding_bits is None:
        return own
    return own.changed(embedding_bits=schemes.checked_embedding_bits(embedding_bits)).with_matrices(own.matrices)


def _format(name: str, bits: Bits, zeros: bool, permuted: bool = False, dtype: Dtype = "float16") -> WeightFormat:
    return WeightFormat.uniform(name, dtype, bits, embedding_bits=0, zeros=zeros, permuted=permuted)


def _bits(packing: Settings, key: str) -> Bits:
    return 4 if packing.choice(key, 4, 8) == 4 else 8


def _group_size(packing: Settings, key: str) -> int | None:
    size = packing.count(key, 128, least=-1)
    if size != -1 and (size == 0 or size % GROUP):
        packing.refuse(key, f"It implements multiples of {GROUP}, and -1.")
    return None if size == -1 else size


def _awq(packing: Settings) -> Awq:
    packing.choice("bits" if "bits" in packing else "w_bit", 4)
    packing.choice("zero_point", True)
    for key in ("version", "format", "checkpoint_format"):
        packing.choice(key, "gemm")
    if packing.values.get("backend") == "llm-awq":  # a packing of its own, whatever the version says
        packing.refuse("backend", "It implements AutoAWQ's gemm packing.")
    return Awq(
        _format("awq", 4, True), _group_size(packing, "q_group_size" if "q_group_size" in packing else "group_size")
    )


def _gptq(packing: Settings) -> Gptq:
    packing.choice("is_marlin_format", False)
    packing.choice("pack_dtype", "int32")
    # A rule that starts with "-:" only leaves modules unquantized, which their tensors show.
    if not all(rule.startswith("-:") for rule in packing.section("dynamic").values):
        packing.refuse("dynamic", "The matrices that are quantized must all be so alike.")
    layout = packing.choice("checkpoint_format" if "checkpoint_format" in packing else "format", "gptq", "gptq_v2")
    size = _group_size(packing, "group_size")
    permuted = packing.flag("desc_act", False) and not packing.flag("static_groups", False) and size is not None
    format = _format("gptq", _bits(packing, "bits"), not packing.flag("sym", True), permuted)
    return Gptq(format, size, 1 if layout == "gptq" else 2, "gptqmodel" in str(packing.values.get("meta")).lower())


def _compressed_tensors(packing: Settings, dtype: Dtype) -> CompressedTensors:
    packing.choice("format", "pack-quantized")
    packing.choice("kv_cache_scheme", None)
    groups = packing.section("config_groups")
    if not groups.values:
        packing.malformed("config_groups", "one group or more")
    group = groups.section(next(iter(groups.values)))
    group.choice("input_activations", None)
    group.choice("output_activations", None)
    weights = group.section("weights").with_defaults(num_bits=8)
    weights.choice("type", "int")
    size = _group_size(weights, "group_size") if weights.choice("strategy", "group", "channel") == "group" else None
    symmetric, permuted = weights.flag("symmetric", True), weights.values.get("actorder") in (True, "group", "dynamic")
    format = _format("compressed-tensors", _bits(weights, "num_bits"), not symmetric, permuted, dtype)
    return CompressedTensors(format, size, symmetric)
