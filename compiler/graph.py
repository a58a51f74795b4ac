"""Traces a model into the Relax functions `step`, `features`, `logits`, `sample` and `encode`, or a Medusa head."""

import fnmatch
import functools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import tvm
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn import spec

from llmc.abi import LORA_LINE, MAX_DRAFTING_SEQUENCES, SAMPLE_ROW, SAMPLED_TOKEN, step_inputs
from llmc.compiler.kernels.build import backend
from llmc.compiler.kernels.signatures import SAMPLE
from llmc.compiler.kernels.sizes import SampleSize
from llmc.compiler.nn.block import Block
from llmc.compiler.nn.decoder import Decoder
from llmc.compiler.nn.encoder import Encoder
from llmc.compiler.nn.layers import Linear, Weighted
from llmc.compiler.nn.medusa import Head
from llmc.compiler.nn.ops import Trace
from llmc.compiler.nn.text_encoder import TextEncoder, pooled_step
from llmc.compiler.passes.int8_activations import use_int8_activations
from llmc.compiler.passes.lora import add_lora
from llmc.compiler.passes.quantize import quantize
from llmc.compiler.passes.shard import shard
from llmc.compiler.passes.shared_experts import fuse_shared_experts
from llmc.config import ModelConfig
from llmc.heads import HeadsConfig
from llmc.metadata import ALIGNMENT, FP8, CacheGroup, EncoderSizes, Parameter, page_tables, round_up
from llmc.targets import Target

HEAD_SHAPES = "llmc.head_shapes"  # a module's attribute: those that its functions attend with, as JSON
# Bounds the logits' memory; more rows go through in blocks. A GPU samples a row on each SM.
SAMPLE_ROWS = {"cpu": 64, "cuda": 128}


class Graph(NamedTuple):
    module: tvm.IRModule
    facts: dict[str, Any]  # the fields of Metadata that tracing settles


def trace_model(
    config: ModelConfig,
    target: Target,
    capture: str = "",
    fp8_cache: bool = False,
    lora_rank: int = 0,
    int8_activations: bool = False,
) -> Graph:
    arch, dtype, ranks = config.architecture, config.quantization.dtype, config.tensor_parallel_shards
    model, pooling = TextEncoder(arch) if arch.bidirectional else Decoder(arch), config.pooling
    encoder = Encoder(config.vision.encoder, arch.hidden_size) if config.vision else None
    # Captured activations and adapters go by the checkpoint's matrices, so those stay apart.
    layers = _fit([model, encoder] if encoder else [model], config, fuse=not (capture or lora_rank))
    lora = add_lora(model, lora_rank, dtype) if lora_rank else None
    if int8_activations:
        use_int8_activations(model, config.quantization, target)
    groups = model.cache_groups(FP8 if fp8_cache else dtype, config.context_window_size)
    stride = 0 if pooling else model.head.packed_rows * ranks

    chunk = config.prefill_chunk_size
    bounds = {"tokens": chunk, "wanted": chunk, "rows": min(SAMPLE_ROWS[target.device], chunk)}
    bounds |= {"sequences": min(config.max_batch_size, chunk), "context": config.context_window_size}
    trace, captured_names = Trace(backend(target), dtype, bounds, {} if capture else None), list[str]()

    def step(**inputs: nn.Tensor) -> tuple[nn.Tensor, ...]:
        trace.lora = {"weights": inputs["adapters"], "groups": inputs["tail"]} if lora else None
        if pooling:
            return (pooled_step(trace, model, inputs, groups, pooling.mode),)
        hidden = model.step(trace, inputs, groups)
        captured, trace.captured = trace.captured or {}, None
        if capture:
            captured[model.head.name] = model.norm(trace, hidden)
        captured = {name: captured[name] for name in fnmatch.filter(captured, capture)}
        captured_names.extend(captured)
        return hidden, *captured.values()

    def sample(logits: nn.Tensor, **state: nn.Tensor) -> nn.Tensor:
        return trace.call(
            SAMPLE,
            [logits.shape[0], SAMPLED_TOKEN.words],
            "int32",
            logits=logits,
            vocab=arch.vocab_size,
            usable=min(config.tokenizer_size, arch.vocab_size),
            softcap=arch.logit_softcap,
            scratch=trace.backend.sample_scratch(SampleSize(trace.most_rows(logits), stride)),
            **state,
        )

    features = {"hidden": _floats("wanted", arch.hidden_size), "rows": _ints("rows")}
    sampling = {"logits": _floats("rows", stride), "row": _ints("rows", SAMPLE_ROW.words), "extras": _ints("words")}
    sampling |= {"counts": _ints("seq_indices", stride), "last_tokens": _ints("seq_indices")}
    adapters = {"adapters": spec.Tensor(("slots", lora.slot_bytes // LORA_LINE, LORA_LINE), "uint8")} if lora else {}
    methods = {
        "step": _method(trace, step, _step_arguments(arch.hidden_size, groups, arch.shares_kv) | adapters),
        "features": _method(trace, functools.partial(model.features, trace), features),
        "logits": _method(trace, functools.partial(model.logits, trace), {"hidden": _floats("rows", arch.hidden_size)}),
        "sample": _method(trace, sample, sampling),
    }
    methods, encoder_sizes = {"step": methods["step"]} if pooling else methods, None
    if encoder:
        methods["encode"], encoder_sizes = _encode_method(encoder, trace)
    module, parameters = _export(layers, methods, trace)

    matrices = [layer for layer in layers if isinstance(layer, Linear)]
    stored = sum(m.spec.size * m.format.bytes_per_weight(dtype) for m in matrices)
    laid_out = ranks * sum(
        m.count * m.packed_rows * m.packed_columns * m.format.bytes_per_weight(dtype) for m in matrices
    )
    facts = {
        "parameters": tuple(parameters),
        "dtype": dtype,
        "cache_groups": groups,
        "shared_kv": arch.shares_kv,
        "hidden_size": arch.hidden_size,
        "logit_stride": stride,
        "sample_rows": bounds["rows"],
        "scratch_bytes": round_up(trace.scratch_bytes, ALIGNMENT),
        "padding_share": 1 - stored / laid_out,
        "captured": tuple(captured_names),
        "encoder": encoder_sizes,
        "pooled": pooling is not None,
        "whole_prompts": config.whole_prompts,
        "lora": lora,
    }
    return Graph(module, facts)


def trace_heads(config: HeadsConfig, target: Target) -> Graph:
    """One function, `logits`, which takes the parameters of any one head."""
    head, dtype = Head(config), config.quantization.dtype
    layers, trace = _fit([head], config), Trace(backend(target), dtype, {"rows": MAX_DRAFTING_SEQUENCES})
    logits = _method(trace, functools.partial(head.logits, trace), {"features": _floats("rows", config.hidden_size)})
    module, of_first = _export(layers, {"logits": logits}, trace)
    facts = {
        "parameters": tuple(
            parameter.model_copy(update={"name": parameter.name.replace("heads.0.", f"heads.{number}.")})
            for number in range(config.heads)
            for parameter in of_first
        ),
        "dtype": dtype,
        "hidden_size": config.hidden_size,
        "logit_stride": head.projection.packed_rows * config.tensor_parallel_shards,
        "sample_rows": MAX_DRAFTING_SEQUENCES,
        "scratch_bytes": round_up(trace.scratch_bytes, ALIGNMENT),
        "padding_share": 0.0,
        "heads": config.heads,
    }
    return Graph(module, facts)


def _fit(models: Sequence[Block], config: ModelConfig | HeadsConfig, fuse: bool = True) -> list[Weighted]:
    """Quantize and shard them, and give all their layers that have parameters."""
    for model in models:
        quantize(model, config.quantization)
        if fuse:
            fuse_shared_experts(model)
        shard(model, config.tensor_parallel_shards)
    return [layer for model in models for layer in model.weighted()]


def _ints(*shape: int | str) -> spec.Tensor:
    return spec.Tensor(shape, "int32")


def _floats(*shape: int | str) -> spec.Tensor:
    return spec.Tensor(shape, "float32")


def _step_arguments(hidden_size: int, groups: Sequence[CacheGroup], shared_kv: bool) -> dict[str, spec.Tensor]:
    """In the order in which runtime/worker/worker.py gives them."""
    inputs = step_inputs(tables=1 + max(page_tables(groups)), shared_kv=shared_kv)
    # The other functions take fewer rows at a time, so theirs have another bound.
    lengths = {name: "wanted" if kind.length == "rows" else kind.length for name, kind in inputs.items()}
    arguments = {name: _ints(lengths[name], *kind.shape[1:]) for name, kind in inputs.items() if name != "settings"}
    arguments |= {"replacements": _floats("replaced", hidden_size), "last_tokens": _ints("seq_indices")}
    for number, group in enumerate(groups):
        arguments[f"cache_{number}"] = spec.Tensor((len(group.layers), f"pages_{number}", *group.shape), group.dtype)
    for number, group in enumerate(groups):
        if group.kind == "state":
            layers, _, *entry = group.journal_shape(0)
            arguments[f"journal_{number}"] = _floats(layers, "journal_tokens", *entry)
    return arguments


def _encode_method(encoder: Encoder, trace: Trace) -> tuple[spec.MethodSpec, EncoderSizes]:
    arch = encoder.arch
    inputs = {
        "pixels": spec.Tensor((arch.tile_size, arch.tile_size, 3), "uint8"),
        "cache": spec.Tensor(encoder.cache_shape, trace.dtype),
    }
    sizes = EncoderSizes(tile_size=arch.tile_size, tile_tokens=arch.tile_tokens, cache_shape=encoder.cache_shape)
    return _method(trace, functools.partial(encoder.encode, trace), inputs), sizes


def _method(trace: Trace, body: Callable[..., Any], inputs: dict[str, spec.Tensor]) -> spec.MethodSpec:
    """A function of (*inputs, scratch, parameters). `body` takes the inputs by keyword."""

    def traced(*arguments: nn.Tensor) -> Any:
        trace.begin_function(scratch=arguments[-1])
        result = body(**dict(zip(inputs, arguments[:-1], strict=True)))
        return (trace.end_function(result[0]), *result[1:]) if isinstance(result, tuple) else trace.end_function(result)

    specs = inputs | {"scratch": spec.Tensor(("scratch_bytes",), "uint8")}
    return spec.MethodSpec(traced, list(specs), list(specs.values()), param_mode="packed", effect_mode="none")


def _export(
    layers: Iterable[Weighted], methods: dict[str, spec.MethodSpec], trace: Trace
) -> tuple[tvm.IRModule, list[Parameter]]:
    """Make the layers' parameters, and trace the methods. Gives the parameters in the order that those take them."""
    holder, described = nn.Module(), {}
    holder.layers = nn.ModuleList(list(layers))
    for layer in holder.layers:
        for attribute, description in layer.describe(trace.dtype):
            setattr(layer, attribute, parameter := nn.Parameter(description.shape, description.dtype))
            described[id(parameter)] = description
    module, parameters = holder.export_tvm(spec.ModuleSpec(holder, list(methods), list(methods.values())))
    for name in methods:
        attributes = {"tir_var_upper_bound": trace.bounds, "relax.memory_plan_dynamic_func_output": True}
        module[name] = module[name].with_attrs(attributes)
    module = module.with_attr(HEAD_SHAPES, json.dumps(sorted(trace.head_shapes)))
    return module, [described[id(parameter)] for _, parameter in parameters]
