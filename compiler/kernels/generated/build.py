"""Has TVM generate the cold operations, into one object that exports them as exports.cc does the others.

The object needs none of TVM's CUDA runtime, so building it needs no driver.
"""

import tempfile
from pathlib import Path

import ml_dtypes
import tvm
from tvm import te, tirx
from tvm.backend.cuda import export_cuda_host
from tvm.s_tir import dlight

from llmc.compiler.kernels import build
from llmc.compiler.kernels.arguments import In, Op, Out
from llmc.compiler.kernels.generated import ops
from llmc.compiler.kernels.signatures import GENERATED
from llmc.compiler.kernels.tools import run_tool
from llmc.targets import Target

_NUMBERS = {int: "int64", float: "float32"}
_CUDA_LIMITS = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 48 << 10}
# TVM's launchers ask the calling thread for its stream. Ours belongs to the library, and a thread may drive two.
_THREADS_STREAM = "TVMFFIEnvGetStream("
_LIBRARY_STREAM = "namespace llmc { extern struct CUstream_st* stream; }\n#define llmc_stream(...) llmc::stream\n"


def build_generated(target: Target, dtype: str, store: build.ObjectStore) -> Path:
    activations = build.backend(target).activation_dtype(dtype)
    compiler = build.compile_command(target, dtype) if target.device == "cuda" else []
    folder = Path(__file__).parent
    code = [path.read_bytes() for path in (*sorted(folder.rglob("*.py")), folder.parent / "signatures.py")]

    def generate(output: Path) -> None:
        module = tvm.IRModule({f"llmc_{op.symbol}": _function(op, activations) for op in GENERATED})
        if target.device == "cpu":
            _for_cpu(module, output)
        else:
            _for_cuda(module, target.arch, compiler, output)

    return store.get("generated", (code, tvm.__version__, activations, compiler), generate)


def _function(op: Op, activations: str) -> tirx.PrimFunc:
    dtypes = {"f32": "float32", "i32": "int32", "u8": "uint8", "act": activations}
    arrays = [kind for kind in op.arguments.values() if isinstance(kind, In)]
    sizes = {axis: te.var(axis, "int64") for kind in arrays for axis in kind.axes if not axis.isdigit()}
    inputs = {}
    for name, kind in op.arguments.items():
        if isinstance(kind, Out):
            dtype = dtypes[str(kind.element)]
        elif isinstance(kind, In):
            shape = [tirx.const(int(axis), "int64") if axis.isdigit() else sizes[axis] for axis in kind.axes]
            inputs[name] = te.placeholder(shape, dtypes[str(kind.element)], name)
        else:
            inputs[name] = te.var(name, _NUMBERS[kind])
    out = exact = getattr(ops, op.symbol)(**inputs, **sizes)
    if dtype != "float32":
        largest = tirx.const(float(ml_dtypes.finfo(dtype).max), "float32")
        out = te.compute(exact.shape, lambda *at: te.max(-largest, te.min(exact[at], largest)).astype(dtype), "out")
    return te.create_prim_func([*inputs.values(), out]).with_attr("global_symbol", f"llmc_{op.symbol}")


def _for_cpu(module: tvm.IRModule, output: Path) -> None:
    """For the baseline instruction set, which has no fused multiply-add, so every host gets the same bits."""
    tirx.build(module, "llvm").write_to_file(str(output), "o")


def _for_cuda(module: tvm.IRModule, arch: str, compiler: list[str], output: Path) -> None:
    with tvm.target.Target({"kind": "cuda", "arch": arch, **_CUDA_LIMITS}, host="cuda_host") as target:
        module = dlight.ApplyDefaultSchedule(dlight.gpu.GeneralReduction(), dlight.gpu.Fallback())(module)
    text = export_cuda_host(tirx.build(module, target))
    assert _THREADS_STREAM in text, "TVM's launchers have changed"
    with tempfile.TemporaryDirectory(prefix="llmc-") as folder:
        source = Path(folder, "generated.cu")
        source.write_text(_LIBRARY_STREAM + text.replace(_THREADS_STREAM, "llmc_stream("), encoding="utf-8")
        run_tool([*compiler, *(f"-I{path}" for path in build.ffi_includes()), "-c", str(source), "-o", str(output)])
