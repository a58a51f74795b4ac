"""Traces a model into the Relax functions `step`, `features`, `logits`, `sample` and `encode`, or a Medusa head."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import tvm
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn import spec

from llmc.abi import MAX_DRAFTING_SEQUENCES, PAGE_TOKENS, SAMPLE_ROW, SAMPLED_TOKEN, step_inputs
from llmc.compiler.kernels.build import backend
from llmc.compiler.kernels.signatures import SAMPLE
from llmc.compiler.kernels.sizes import SampleSize
from llmc.compiler.nn import ops
from llmc.compiler.nn.decoder import Decoder, cached_dim
from llmc.compiler.nn.encoder import Encoder
from llmc.compiler.nn.layers import Linear, Weighted
from llmc.compiler.nn.medusa import Head
from llmc.compiler.passes import quantize, shard
from llmc.config import ModelConfig
from llmc.heads import HeadsConfig
from llmc.metadata import ALIGNMENT, EncoderSizes, Parameter, round_up
from llmc.targets import Target

SAMPLE_ROWS = 64  # bounds the logits' memory; more rows go through in blocks


class Graph(NamedTuple):
    module: tvm.IRModule
    facts: dict[str, Any]  # the fields of Metadata that tracing settles


def trace_model(config: ModelConfig, target: Target, capture: bool = False) -> Graph:
    arch, dtype, ranks = config.architecture, config.quantization.dtype, config.tensor_parallel_shards
    model = Decoder(arch)
    quantize.quantize(model, config.quantization)
    shard.shard(model, ranks)
    if config.vision:
        model.vision = Encoder(config.vision.encoder, arch.hidden_size)
        shard.fit_encoder(model.vision, config.quantization, ranks)
    layers = list(_weighted(model, ""))
    described = _make_parameters(layers, dtype)

    chunk = config.prefill_chunk_size
    bounds = {"tokens": chunk, "wanted": chunk, "rows": min(SAMPLE_ROWS, chunk)}
    bounds |= {"sequences": min(config.max_batch_size, chunk), "context": config.context_window_size}
    trace = ops.Trace(backend(target), dtype, bounds, {} if capture else None)
    page = (model.layers[0].kv_heads, 2, PAGE_TOKENS * cached_dim(arch))
    stride = model.embed.packed_rows * ranks

    def step(**inputs: nn.Tensor) -> tuple[nn.Tensor, ...]:
        hidden = model.step(trace, inputs)
        captured, trace.captured = trace.captured or {}, None
        if capture:
            captured[(model.head or model.embed).name] = model.norm(trace, hidden)  # type: ignore[misc]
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

    def ints(*shape: int | str) -> spec.Tensor:
        return spec.Tensor(shape, "int32")

    def floats(*shape: int | str) -> spec.Tensor:
        return spec.Tensor(shape, "float32")

    captured_names: list[str] = []
    # `step` takes more rows than the other functions, so its count has another name.
    inputs = {name: ints("wanted") if name == "rows" else ints(*kind.shape) for name, kind in step_inputs(1).items()}
    del inputs["settings"]
    inputs |= {"replacements": floats("replaced", arch.hidden_size), "last_tokens": ints("seq_indices")}
    inputs["cache"] = spec.Tensor((arch.num_layers, "pages", *page), dtype)
    sampling = {"logits": floats("rows", stride), "row": ints("rows", SAMPLE_ROW.words)}
    sampling |= {"extras": ints("words"), "counts": ints("seq_indices", stride), "last_tokens": ints("seq_indices")}
    methods = {
        "step": _method(trace, step, inputs),
        "features": _method(
            trace, partial(model.features, trace), {"hidden": floats("wanted", arch.hidden_size), "rows": ints("rows")}
        ),
        "logits": _method(trace, partial(model.logits, trace), {"hidden": floats("rows", arch.hidden_size)}),
        "sample": _method(trace, sample, sampling),
    }
    encoder_sizes = None
    if config.vision:
        methods["encode"], encoder_sizes = _encode_method(model.vision, trace)
    module, parameters = _export(model, methods, bounds)

    matrices = [layer for layer in layers if isinstance(layer, Linear)]
    stored = sum(m.stored_shape[0] * m.stored_shape[1] * m.bytes_per_weight(dtype) for m in matrices)
    laid_out = ranks * sum(m.packed_rows * m.packed_columns * m.bytes_per_weight(dtype) for m in matrices)
    facts = {
        "parameters": tuple(described[id(parameter)] for parameter in parameters),
        "cache_dtype": dtype,
        "cache_layers": arch.num_layers,
        "cache_page": page,
        "hidden_size": arch.hidden_size,
        "logit_stride": stride,
        "sample_rows": bounds["rows"],
        "scratch_bytes": round_up(trace.scratch_bytes, ALIGNMENT),
        "padding_share": 1 - stored / laid_out,
        "captured": tuple(captured_names),
        "encoder": encoder_sizes,
    }
    return Graph(module, facts)


def _encode_method(encoder: Encoder, trace: ops.Trace) -> tuple[spec.MethodSpec, EncoderSizes]:
    arch = encoder.arch
    page = (encoder.layers[0].kv_heads, 2, PAGE_TOKENS * round_up(arch.head_dim, 32))
    cache = (1, -(-arch.positions // PAGE_TOKENS), *page)
    inputs = {
        "pixels": spec.Tensor((arch.tile_size, arch.tile_size, 3), "uint8"),
        "cache": spec.Tensor(cache, trace.dtype),
    }
    sizes = EncoderSizes(tile_size=arch.tile_size, tile_tokens=arch.tile_tokens, cache_shape=cache)
    return _method(trace, partial(encoder.encode, trace), inputs), sizes


def trace_heads(config: HeadsConfig, target: Target) -> Graph:
    """One function, `logits`, which takes the parameters of any one head."""
    head, dtype, ranks = Head(config), config.quantization.dtype, config.tensor_parallel_shards
    shard.fit_head(head, config.quantization, ranks)
    described = _make_parameters(list(_weighted(head, "")), dtype)
    trace = ops.Trace(backend(target), dtype, {"rows": MAX_DRAFTING_SEQUENCES})
    inputs = {"features": spec.Tensor(("rows", config.hidden_size), "float32")}
    module, parameters = _export(head, {"logits": _method(trace, partial(head.logits, trace), inputs)}, trace.bounds)
    each = [described[id(parameter)] for parameter in parameters]
    facts = {
        "parameters": tuple(
            p.model_copy(update={"name": f"heads.{h}.{p.name}"}) for h in range(config.heads) for p in each
        ),
        "cache_dtype": dtype,
        "cache_layers": 0,
        "cache_page": (),
        "hidden_size": config.hidden_size,
        "logit_stride": head.projection.packed_rows * ranks,
        "sample_rows": MAX_DRAFTING_SEQUENCES,
        "scratch_bytes": round_up(trace.scratch_bytes, ALIGNMENT),
        "padding_share": 0.0,
        "heads": config.heads,
    }
    return Graph(module, facts)


def _export(
    model: nn.Module, methods: dict[str, spec.MethodSpec], bounds: dict[str, int]
) -> tuple[tvm.IRModule, list[nn.Parameter]]:
    module, parameters = model.export_tvm(spec.ModuleSpec(model, list(methods), list(methods.values())))
    for name in methods:
        attributes = {"tir_var_upper_bound": bounds, "relax.memory_plan_dynamic_func_output": True}
        module[name] = module[name].with_attrs(attributes)
    return module, [parameter for _, parameter in parameters]


def _weighted(module: nn.Module, prefix: str) -> Iterator[Weighted]:
    """Every layer with weights, named by its path, which is also its name in the weights file."""
    children = enumerate(module) if isinstance(module, nn.ModuleList) else vars(module).items()
    for key, child in children:
        if isinstance(child, Weighted):
            child.name = f"{prefix}{key}"
            yield child
        elif isinstance(child, nn.Module):
            yield from _weighted(child, f"{prefix}{key}.")


def _make_parameters(layers: list[Weighted], dtype: str) -> dict[int, Parameter]:
    described = {}
    for layer in layers:
        for attribute, description in layer.describe(dtype):
            parameter = nn.Parameter(description.shape, description.dtype)
            setattr(layer, attribute, parameter)
            described[id(parameter)] = description
    return described


def _method(trace: ops.Trace, body: Callable[..., Any], inputs: dict[str, spec.Tensor]) -> spec.MethodSpec:
    """A function of (*inputs, scratch, parameters). `body` takes the inputs by keyword."""

    def traced(*arguments: nn.Tensor) -> Any:
        trace.begin_function(scratch=arguments[-1])
        result = body(**dict(zip(inputs, arguments[:-1], strict=True)))
        return (trace.end_function(result[0]), *result[1:]) if isinstance(result, tuple) else trace.end_function(result)

    specs = inputs | {"scratch": spec.Tensor(("scratch_bytes",), "uint8")}
    return spec.MethodSpec(traced, list(specs), list(specs.values()), param_mode="packed", effect_mode="none")
