"""One Medusa head. All the heads of a file have the same shape, so one function serves them with their own weights."""

from tvm.relax.frontend import nn

from llmc.compiler.kernels.signatures import ADD
from llmc.compiler.nn import ops
from llmc.compiler.nn.layers import Linear
from llmc.compiler.nn.ops import Trace
from llmc.heads import HeadsConfig


class Head(nn.Module):
    def __init__(self, config: HeadsConfig) -> None:
        width = config.hidden_size
        self.blocks = nn.ModuleList([Linear(width, width, bias=True) for _ in range(config.layers)])
        self.projection = Linear(config.vocab_size, width)

    def logits(self, trace: Trace, features: nn.Tensor) -> nn.Tensor:
        """[rows, padded vocabulary]"""
        x = ops.to_activations(trace, features)
        for block in self.blocks:
            x = trace.call(ADD, x.shape, x.dtype, x=x, y=block(trace, x, activation="silu"))
        return self.projection.scores(trace, x)
