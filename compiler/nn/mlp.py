"""The dense feed-forward block."""

import functools
from collections.abc import Iterable

from llmc import architecture
from llmc.abi import GROUP
from llmc.compiler.nn import splits
from llmc.compiler.nn.block import Block
from llmc.compiler.nn.layers import Norm
from llmc.compiler.nn.ops import Trace
from llmc.compiler.nn.stream import Stream
from llmc.metadata import Split, split_length
from llmc.weight_specs import WeightSpec


class Mlp(Block):
    def __init__(self, spec: architecture.Mlp, weights: Iterable[WeightSpec], norm_eps: float) -> None:
        super().__init__(weights, norm_eps)
        self.spec, self.output = spec, self.matrices["down"]

    def split(self, ranks: int) -> dict[str, Split]:
        return {"inner": splits.even(self.spec.intermediate_size, ranks, GROUP)}

    def __call__(self, trace: Trace, stream: Stream, norm: Norm | None, post_norm: Norm | None) -> None:
        x, norm = stream.read(norm)
        private = trace.captured is None and self._can_keep_inner_private
        inner = self.matrices["up"](trace, x, norm=norm, activation=self.spec.activation, private_out=private)
        stream.add(functools.partial(self.output.forward, private_x=private), inner, post_norm)

    @property
    def _can_keep_inner_private(self) -> bool:
        """Whether the tensor between the two matrices meets the conditions of LINEAR's `private_x`."""
        up, down = self.matrices["up"], self.output
        plain = all(one.format.bits and not (one.takes_int8 or one.lora or one.rest) for one in (up, down))
        in_order = not down.format.permuted and down.gathers == 1
        return plain and in_order and up.gated and split_length(up.rows) == 2 * down.packed_columns
