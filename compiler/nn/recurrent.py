"""The mixers that keep a state of fixed size: Gated DeltaNet, Mamba-2 and short convolutions."""

from collections.abc import Iterable
from typing import Any

from tvm.relax.frontend import nn

from llmc import recurrent
from llmc.abi import GROUP, state_floats
from llmc.compiler.kernels.signatures import GROUP_NORM, PART_SQUARES, RECURRENCE, SHORT_CONV
from llmc.compiler.kernels.sizes import RecurrenceSize
from llmc.compiler.nn import ops, splits
from llmc.compiler.nn.attention import MixerInputs
from llmc.compiler.nn.block import Block
from llmc.compiler.nn.layers import Norm
from llmc.compiler.nn.ops import Trace
from llmc.metadata import CacheGroup, Split, split_length
from llmc.weight_specs import WeightSpec


class Stateful(Block):
    heads: int  # on this rank
    key_dim: int
    value_dim: int

    def __init__(self, weights: Iterable[WeightSpec], norm_eps: float) -> None:
        super().__init__(weights, norm_eps)
        self.input, self.output = self.matrices["recurrent.in"], self.matrices["recurrent.out"]

    def cache(self, dtype: str, context: int) -> CacheGroup:
        dims = self.key_dim, self.value_dim
        shape = self.heads, state_floats(*dims)
        return CacheGroup(kind="state", layers=(), shape=shape, dtype="float32", state_dims=dims)

    def _states(self, inputs: MixerInputs) -> dict[str, Any]:
        sizes = {"layer": inputs.cache_layer, "key_dim": self.key_dim, "value_dim": self.value_dim}
        return {"data": inputs.cache, "journal": inputs.journal, **sizes}

    def _vector(self, kind: str) -> nn.Tensor | None:
        return self.norms[kind].weight if kind in self.norms else None


class Recurrent(Stateful):
    def __init__(self, spec: recurrent.Recurrent, weights: Iterable[WeightSpec], norm_eps: float) -> None:
        super().__init__(weights, norm_eps)
        self.spec, self.key_dim, self.value_dim = spec, spec.key_dim, spec.value_dim
        self.heads, self.key_heads, self.ranks = spec.heads, spec.key_heads, 1

    def split(self, ranks: int) -> dict[str, Split]:
        """As attention's heads are, with key heads in the place of KV heads."""

        def by_heads(dim: int) -> splits.HeadSplit:
            return splits.by_heads(self.spec.heads, self.spec.key_heads, dim, ranks)

        self.heads, self.key_heads, single = by_heads(1)
        self.ranks = ranks
        return {
            "keys": by_heads(self.key_dim).axes["keys"],
            "values": by_heads(self.value_dim).axes["queries"],
            "heads": splits.padded(single["queries"], 8),
        }

    def _recur(self, trace: Trace, x: nn.Tensor, inputs: MixerInputs, dtype: str, **own: Any) -> nn.Tensor:
        width = self.heads * self.value_dim
        size = RecurrenceSize(trace.bounds["tokens"], self.heads, 2 * self.key_heads * self.key_dim + width)
        return trace.call(
            RECURRENCE,
            [x.shape[0], width],
            dtype,
            projected=x,
            key_heads=self.key_heads,
            conv_weight=self._vector("conv"),
            **{kind: self._vector(kind) for kind in ("conv_bias", "a_log", "dt_bias", "skip")},
            batch=inputs.batch,
            states=self._states(inputs),
            scratch=trace.backend.recurrence_scratch(size),
            **own,
        )


class GatedDeltaNet(Recurrent):
    def __call__(self, trace: Trace, x: nn.Tensor, norm: Norm | None, inputs: MixerInputs) -> nn.Tensor:
        """The input of `output`."""
        x, head_norm = self.input(trace, x, norm=norm), self.norms["output_scale"].arguments
        return self._recur(trace, x, inputs, trace.activation_dtype, delta_rule=True, norm=head_norm)


class Mamba2(Recurrent):
    spec: recurrent.Mamba2

    def __call__(self, trace: Trace, x: nn.Tensor, norm: Norm | None, inputs: MixerInputs) -> nn.Tensor:
        """The input of `output`."""
        spec, x = self.spec, self.input(trace, x, norm=norm)
        gated = self._recur(trace, x, inputs, "float32", delta_rule=False, dt_min=spec.dt_min, dt_max=spec.dt_max)
        sharers, squares = splits.kv_head_copies(spec.heads, spec.key_heads, self.ranks), None
        if sharers > 1:
            squares = ops.all_gather(trace, trace.call(PART_SQUARES, [x.shape[0], 4], x=gated), self.ranks)
        return trace.call(
            GROUP_NORM,
            gated.shape,
            trace.activation_dtype,
            x=gated,
            groups=self.key_heads,
            group_width=spec.values.length // spec.key_heads,
            norm={"weight": self._vector("output_scale"), "eps": spec.norm_eps},
            squares=squares,
            ranks=self.ranks,
            sharers=sharers,
        )


class ShortConv(Stateful):
    def __init__(self, spec: recurrent.ShortConv, weights: Iterable[WeightSpec], norm_eps: float) -> None:
        super().__init__(weights, norm_eps)
        self.spec, self.heads, self.key_dim, self.value_dim = spec, 1, 0, spec.channels

    def split(self, ranks: int) -> dict[str, Split]:
        channels = splits.even(self.spec.channels, ranks, GROUP)
        self.value_dim = split_length(channels)
        return {"channels": channels}

    def __call__(self, trace: Trace, x: nn.Tensor, norm: Norm | None, inputs: MixerInputs) -> nn.Tensor:
        """The input of `output`."""
        return trace.call(
            SHORT_CONV,
            [x.shape[0], self.value_dim],
            trace.activation_dtype,
            projected=self.input(trace, x, norm=norm),
            weight=self._vector("conv"),
            taps=self.spec.taps,
            bias=self._vector("conv_bias"),
            batch=inputs.batch,
            states=self._states(inputs),
        )
