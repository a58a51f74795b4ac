"""One Medusa head. All the heads of a file have the same shape, so one function serves them with their own weights."""

from tvm.relax.frontend import nn

from llmc.abi import STRIP_ROWS
from llmc.compiler.kernels.signatures import ADD
from llmc.compiler.nn import ops, splits
from llmc.compiler.nn.block import Block
from llmc.compiler.nn.ops import Trace
from llmc.heads import HeadsConfig
from llmc.metadata import Split


class Head(Block):
    def __init__(self, config: HeadsConfig) -> None:
        super().__init__(config.weights(head=0))
        *self.residual_blocks, self.projection = self.matrices.values()

    def split(self, ranks: int) -> dict[str, Split]:
        """The vocabulary is shared out as the model's is. Every rank has the small blocks whole."""
        return {"vocabulary": splits.even(self.projection.spec.shape[0], ranks, STRIP_ROWS)}

    def logits(self, trace: Trace, features: nn.Tensor) -> nn.Tensor:
        """[rows, padded vocabulary]"""
        x = ops.to_activations(trace, features)
        for block in self.residual_blocks:
            x = trace.call(ADD, x.shape, x.dtype, x=x, y=block(trace, x, activation="silu"))
        return self.projection.scores(trace, x)
