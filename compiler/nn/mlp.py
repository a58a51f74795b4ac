"""The dense feed-forward block."""

from collections.abc import Iterable

from llmc import architecture
from llmc.abi import GROUP
from llmc.compiler.nn import splits
from llmc.compiler.nn.block import Block
from llmc.compiler.nn.layers import Norm
from llmc.compiler.nn.ops import Trace
from llmc.compiler.nn.stream import Stream
from llmc.metadata import Split
from llmc.weight_specs import WeightSpec


class Mlp(Block):
    def __init__(self, spec: architecture.Mlp, weights: Iterable[WeightSpec], norm_eps: float) -> None:
        super().__init__(weights, norm_eps)
        self.spec, self.output = spec, self.matrices["down"]

    def split(self, ranks: int) -> dict[str, Split]:
        return {"inner": splits.even(self.spec.intermediate_size, ranks, GROUP)}

    def __call__(self, trace: Trace, stream: Stream, norm: Norm | None, post_norm: Norm | None) -> None:
        x, norm = stream.read(norm)
        stream.add(self.output, self.matrices["up"](trace, x, norm=norm, activation=self.spec.activation), post_norm)
