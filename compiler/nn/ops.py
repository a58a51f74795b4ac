"""The library's kernels as Relax calls. kernels/common/exports.cc receives these arguments in this order."""

from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from tvm import relax, tirx
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.core import wrap_nested

from llmc.abi import SAMPLED_WORDS
from llmc.compiler.kernels.sizes import SampleSize

ACTIVATIONS = {None: 0, "silu": 1, "gelu_tanh": 2, "gelu": 3}


@dataclass
class Trace:
    """What the layers need to know of the build while they are traced, and what they leave behind."""

    backend: ModuleType
    dtype: str
    bounds: dict[str, int]  # the largest value of each symbolic size
    taps: dict[str, nn.Tensor] | None = None  # if wanted, each matrix's input
    scratch: nn.Tensor = field(init=False)  # of the function being traced
    scratch_bytes: int = 0

    @property
    def activation_dtype(self) -> str:
        return self.backend.activation_dtype(self.dtype)

    def most_rows(self, x: nn.Tensor) -> int:
        rows = x.shape[0]
        return rows if isinstance(rows, int) else self.bounds[rows.name]

    def take_scratch(self, nbytes: int) -> nn.Tensor:
        """Kernels run one after another, so they share one scratch buffer of the largest size asked for."""
        self.scratch_bytes = max(self.scratch_bytes, nbytes)
        return self.scratch


def call(kernel: str, arguments: list[Any], shape: list[Any], dtype: str = "float32") -> nn.Tensor:
    """Run `llmc_<kernel>(*arguments, out)`."""

    def convert(argument: Any) -> relax.Expr:
        if argument is None:
            return relax.op.null_value()
        if isinstance(argument, nn.Tensor):
            return argument._expr
        if isinstance(argument, float):
            return relax.prim_value(tirx.FloatImm("float64", argument))
        return relax.prim_value(tirx.IntImm("int64", int(argument)))

    inputs = relax.Tuple([convert(argument) for argument in arguments])
    return wrap_nested(relax.call_dps_packed(f"llmc_{kernel}", inputs, out_ty=relax.TensorType(shape, dtype)), kernel)


def gather_rows(x: nn.Tensor, rows: nn.Tensor) -> nn.Tensor:
    return call("gather_rows", [x, rows], [rows.shape[0], x.shape[1]], x.dtype)


def add(trace: Trace, x: nn.Tensor, y: nn.Tensor | None) -> nn.Tensor:
    """x + y, or x alone, as activations."""
    return call("add", [x, y], x.shape, trace.activation_dtype)


def all_reduce(x: nn.Tensor) -> nn.Tensor:
    return call("all_reduce", [x], x.shape)


def all_gather(trace: Trace, x: nn.Tensor, ranks: int) -> nn.Tensor:
    """[rows, width] on each rank becomes [rows, ranks * width]."""
    scratch = trace.take_scratch(trace.most_rows(x) * ranks * x.shape[1] * 4 + 256)
    return call("all_gather", [x, scratch], [x.shape[0], ranks * x.shape[1]], x.dtype)


def sample(trace: Trace, logits: nn.Tensor, vocab: int, usable: int, softcap: float, *state: nn.Tensor) -> nn.Tensor:
    """`state` is the rows' settings, their extras, the penalty counts and the last tokens."""
    scratch = trace.take_scratch(trace.backend.sample_scratch(SampleSize(trace.most_rows(logits), logits.shape[1])))
    return call("sample", [logits, vocab, usable, softcap, *state, scratch], [logits.shape[0], SAMPLED_WORDS], "int32")
