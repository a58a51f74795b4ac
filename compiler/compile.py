"""Builds a model library: the Relax VM program, the kernels and the metadata, in one shared object."""

import json
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")  # or importing TVM builds a torch extension

import tvm
from tvm import relax, tirx

from llmc.compiler.graph import HEAD_SHAPES, trace_heads, trace_model
from llmc.compiler.kernels import build, header
from llmc.compiler.kernels.generated.build import build_generated
from llmc.compiler.kernels.signatures import OPTIONAL, RECURRENCE, SHORT_CONV, W8A8
from llmc.compiler.kernels.sizes import Formats, HeadShape
from llmc.compiler.passes import pipeline, workspace
from llmc.config import ModelConfig
from llmc.errors import LlmcError
from llmc.files import parse, replacing
from llmc.heads import HeadsConfig
from llmc.library_checksum import add_checksum
from llmc.metadata import ACTIVATION_DTYPE, KV_CACHE_DTYPE, SECTION, Metadata, fingerprint
from llmc.targets import Target
from llmc.weight_format import INT4


def plan_library(
    config: ModelConfig | HeadsConfig,
    target: Target,
    overrides: Mapping[str, Any] | None = None,
    capture: str = "",
    dump: Path | None = None,
) -> tuple[tvm.IRModule, Metadata]:
    """Go as far as memory planning, which needs no C++ compiler."""
    overrides = dict(overrides or {})
    fp8_cache = overrides.pop(KV_CACHE_DTYPE, None) == "fp8"
    int8_activations = overrides.pop(ACTIVATION_DTYPE, None) == "int8"
    fields = config.model_dump() | overrides
    lora_rank = fields.pop("max_lora_rank", 0) if isinstance(config, ModelConfig) else 0
    if isinstance(config, HeadsConfig):
        if fp8_cache:
            raise LlmcError(f"Medusa heads have no KV cache. Give {KV_CACHE_DTYPE} when you compile their model.")
        if int8_activations:
            raise LlmcError(f"Medusa heads take few tokens. Give {ACTIVATION_DTYPE} when you compile their model.")
        graph = trace_heads(parse(HeadsConfig, fields, "--overrides"), target)
    else:
        model = parse(ModelConfig, fields, "--overrides")
        graph = trace_model(model, target, capture, fp8_cache, lora_rank, int8_activations)
    if dump:
        pipeline.write_dump(graph.module, dump, "00-traced")
    module = pipeline.run(pipeline.PLANNING, graph.module, dump)
    ends = module.attrs[workspace.ATTRIBUTE]
    if encoder := graph.facts.get("encoder"):
        graph.facts["encoder"] = encoder.model_copy(
            update={"workspace_bytes": int(ends["encode"]) - int(ends["sample"])}
        )
    metadata = Metadata(
        tvm_version=tvm.__version__,
        kernel_signatures=header.digest(),
        target=target,
        fingerprint=fingerprint(config),
        overrides=overrides,
        workspace_bytes=int(ends["step"]),
        logits_bytes=int(ends["sample"]) - int(ends["step"]),
        **graph.facts,
    )
    return module, metadata


def compile_library(
    config: ModelConfig | HeadsConfig,
    target: Target,
    output: Path,
    overrides: Mapping[str, Any] | None = None,
    capture: str = "",
    dump: Path | None = None,
    shown: bool = False,
) -> Metadata:
    """`step` also returns the activations whose names match `capture`: matrices' inputs, and routers' logits.

    `shown` shows the progress.
    """
    if output.is_dir():
        raise LlmcError(f"{output} is a folder. Give -o the name of a file, such as {output / 'lib.so'}.")
    if output.exists() and not output.is_file():  # the library is renamed into place, which would destroy it
        raise LlmcError(f"{output} is a device, pipe or socket. Give -o the name of a file, such as lib.so.")
    if dump:
        try:
            dump.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise LlmcError(f"cannot make the folder {dump}: {error.strerror}.") from error
    with replacing(output) as partial, tempfile.TemporaryDirectory(prefix="llmc-") as temporary:
        partial.touch()  # an output that cannot be written is better found before the work than after
        folder = Path(temporary)
        module, metadata = plan_library(config, target, overrides, capture, dump)
        objects = [build.data_object(SECTION, metadata.model_dump_json().encode(), folder)]
        if isinstance(config, ModelConfig):  # heads run on their model's kernels
            dtype, store = config.quantization.dtype, build.ObjectStore(target, folder)
            unused = _unused_operations(module) + (W8A8,) * (not metadata.int8_copy_bytes)
            kernels = build.build_objects(target, dtype, _head_shapes(module), store, unused, _formats(metadata), shown)
            objects = [*kernels, build_generated(target, dtype, store), *objects]
        if dump:
            (dump / "metadata.json").write_text(metadata.model_dump_json(indent=1), encoding="utf-8")
        if shown:
            print("Building the program, and linking", file=sys.stderr)
        module = pipeline.run(pipeline.LOWERING, module, dump)
        # The VM looks for our kernels in the library of the program's TIR functions, so there has to be one.
        module["llmc_anchor"] = tirx.PrimFunc([], tirx.Evaluate(0)).with_attr("global_symbol", "llmc_anchor")
        relax.build(module, "llvm", relax_pipeline=None).export_library(
            str(partial),
            fcompile=lambda _, program: build.link(target, [*objects, *map(Path, program)], partial),
            workspace_dir=temporary,
        )
        add_checksum(partial)
    return metadata


def _unused_operations(module: tvm.IRModule) -> tuple[str, ...]:
    """The symbols of the optional operations that `step` never calls."""
    values = (binding.value for block in module["step"].body.blocks for binding in block.bindings)
    calls = (value.op for value in values if isinstance(value, relax.Call))
    called = {function.global_symbol for function in calls if isinstance(function, relax.ExternFunc)}
    if f"llmc_{SHORT_CONV.symbol}" in called:  # it needs replay_states(), which is in the source of recurrence()
        called.add(f"llmc_{RECURRENCE.symbol}")
    return tuple(op.symbol for op in OPTIONAL if f"llmc_{op.symbol}" not in called)


def _formats(metadata: Metadata) -> Formats:
    matrices = [parameter for parameter in metadata.parameters if parameter.kind == "matrix"]
    dense, experts = (tuple(m.format for m in matrices if bool(m.experts) == routed) for routed in (False, True))
    return Formats((*dense, INT4), experts)  # Medusa heads run on their model's kernels


def _head_shapes(module: tvm.IRModule) -> list[HeadShape]:
    return [HeadShape(*fields) for fields in json.loads(str(module.attrs[HEAD_SHAPES]))]
