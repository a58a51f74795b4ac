"""The library's kernels as Relax calls. kernels/signatures.py declares their arguments."""

from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from tvm import relax, tirx
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.core import wrap_nested

from llmc.compiler.kernels import signatures
from llmc.compiler.kernels.arguments import InOut, Op, Scratch
from llmc.compiler.kernels.sizes import HeadShape
from llmc.metadata import ITEM_BYTES

AFTER = "llmc_after"  # gives its first argument once the others exist. passes/ordering.py removes it.


@dataclass
class Trace:
    """What the layers need to know of the build while they are traced, and what they leave behind."""

    backend: ModuleType
    dtype: str
    bounds: dict[str, int]  # the largest value of each symbolic size
    captured: dict[str, nn.Tensor] | None = None  # if wanted, activations by name, which `step` then returns too
    lora: dict[str, nn.Tensor] | None = None  # LORA's `weights` and `groups`, in a `step` that takes adapters
    scratch_bytes: int = 0  # kernels run one after another, so they share one buffer of the largest size asked for
    head_shapes: set[HeadShape] = field(default_factory=set)  # those that attention was called with
    _scratch: nn.Tensor = field(init=False)
    _last_writes: dict[int, nn.Tensor] = field(init=False)  # by the id of a buffer, the result of its last writer

    @property
    def activation_dtype(self) -> str:
        return self.backend.activation_dtype(self.dtype)

    def most_rows(self, x: nn.Tensor) -> int:
        rows = x.shape[0]
        return rows if isinstance(rows, int) else self.bounds[rows.name]

    def begin_function(self, scratch: nn.Tensor) -> None:
        self._scratch, self._last_writes = scratch, {}

    def end_function(self, result: nn.Tensor) -> nn.Tensor:
        """`result`, made to depend on every write, so that a call that only writes state is not dropped."""
        return _after(result, *self._last_writes.values())

    def call(self, op: Op, shape: list[Any], dtype: str = "float32", /, **values: Any) -> nn.Tensor:
        """Run a kernel whose result has this shape and dtype. A `scratch` argument is given as its size in bytes.

        Relax takes every call to be pure, and may drop or reorder it. So a buffer that a kernel writes in place is made
        to depend on the result of its last writer.
        """
        if op is signatures.ATTENTION:
            head = HeadShape(**{name: values[name] for name in HeadShape._fields if name in values})
            head.check()
            self.head_shapes.add(head)
        arguments, written = [], []
        for kind, value in op.bind(values):
            if isinstance(kind, Scratch):
                self.scratch_bytes, value = max(self.scratch_bytes, value), self._scratch
            if isinstance(kind, InOut):
                written.append(id(value))
            if (writer := self._last_writes.get(id(value))) is not None:
                value = _after(value, writer)
            arguments.append(_expression(value))
        call = relax.call_dps_packed(f"llmc_{op.symbol}", relax.Tuple(arguments), out_ty=relax.TensorType(shape, dtype))
        out = wrap_nested(call, op.symbol)
        self._last_writes |= dict.fromkeys(written, out)
        return out


def _expression(argument: Any) -> relax.Expr:
    if argument is None:
        return relax.op.null_value()
    if isinstance(argument, nn.Tensor):
        return argument._expr
    if isinstance(argument, float):
        return relax.prim_value(tirx.FloatImm("float64", argument))
    return relax.prim_value(tirx.IntImm("int64", int(argument)))


def _after(value: nn.Tensor, *earlier: nn.Tensor) -> nn.Tensor:
    if not earlier:
        return value
    arguments = [tensor._expr for tensor in (value, *earlier)]
    return wrap_nested(relax.call_pure_packed(AFTER, *arguments, ty_args=value._expr.ty), "after")


def _row_bytes(x: nn.Tensor) -> int:
    return x.shape[1] * ITEM_BYTES[str(x.dtype)]


def gather_rows(trace: Trace, x: nn.Tensor, rows: nn.Tensor, shape: list[Any] | None = None) -> nn.Tensor:
    """x[rows], in another `shape` if that is given."""
    shape = shape or [rows.shape[0], x.shape[1]]
    return trace.call(signatures.GATHER_ROWS, shape, x.dtype, x=x, words=_row_bytes(x) // 4, rows=rows)


def to_activations(trace: Trace, x: nn.Tensor) -> nn.Tensor:
    """From float32."""
    return trace.call(signatures.TO_ACTIVATIONS, x.shape, trace.activation_dtype, x=x)


def all_reduce(trace: Trace, x: nn.Tensor, residual: nn.Tensor | None = None) -> nn.Tensor:
    """`residual` is what rank 0 has added to its term."""
    scratch = 0 if residual is None else trace.most_rows(x) * x.shape[1] * 2 + 256
    return trace.call(signatures.ALL_REDUCE, x.shape, x=x, residual=residual, scratch=scratch)


def all_gather(trace: Trace, x: nn.Tensor, ranks: int) -> nn.Tensor:
    """[rows, width] on each rank becomes [rows, ranks * width]."""
    shape, scratch = [x.shape[0], ranks * x.shape[1]], trace.most_rows(x) * ranks * x.shape[1] * 4 + 256
    return trace.call(signatures.ALL_GATHER, shape, x.dtype, x=x, row_bytes=_row_bytes(x), scratch=scratch)
