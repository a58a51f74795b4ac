"""The float32 residual stream, which each block reads and adds to."""

from collections.abc import Callable
from typing import Any

from tvm.relax.frontend import nn

from llmc.compiler.kernels.signatures import JOIN
from llmc.compiler.nn import ops
from llmc.compiler.nn.layers import Norm
from llmc.compiler.nn.ops import Trace


class Stream:
    """A result that must be normed before it is added waits for the next reader, so one kernel does both norms."""

    def __init__(self, trace: Trace, x: nn.Tensor) -> None:
        self._trace, self._x = trace, x
        self._waiting: dict[str, Any] = {}  # arguments of JOIN

    def add(self, output: Callable[..., nn.Tensor], inner: Any, post_norm: Norm | None) -> None:
        """Add what a block's `output` makes of `inner`."""
        if post_norm:
            self.add_normed(post_norm, x=output(self._trace, inner, to_float=True))
        else:
            self._x = output(self._trace, inner, residual=self.settled())

    def add_normed(self, norm: Norm, **result: Any) -> None:
        """`result` is JOIN's `x`, and perhaps its `other` and their norms."""
        self.settled()
        self._waiting = {"norm": norm.arguments, **result}

    def scale(self, factor: nn.Tensor) -> None:
        """Only right after a result that is normed."""
        assert self._waiting
        self._waiting["scale"] = factor

    def keep(self, rows: nn.Tensor) -> None:
        self._x = ops.gather_rows(self._trace, self.settled(), rows)

    def read(self, norm: Norm | None) -> tuple[nn.Tensor, Norm | None]:
        """A matrix's input, and the norm that the matrix has yet to apply to it."""
        if self._waiting:
            return self._join(norm), None
        return (self._x, norm) if norm else (ops.to_activations(self._trace, self._x), None)

    def settled(self) -> nn.Tensor:
        """The stream itself. The next normed result changes it in place."""
        if self._waiting:
            self._join(None)
        return self._x

    def _join(self, norm: Norm | None) -> nn.Tensor:
        trace, waiting, self._waiting = self._trace, self._waiting, {}
        next_norm = norm and norm.arguments
        return trace.call(JOIN, self._x.shape, trace.activation_dtype, stream=self._x, next_norm=next_norm, **waiting)
