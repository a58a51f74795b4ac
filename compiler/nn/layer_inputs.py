"""Per-layer inputs, as in Gemma 4's small sizes: each token has a short vector for each layer."""

from collections.abc import Iterable, Mapping

from tvm.relax.frontend import nn

from llmc import architecture
from llmc.abi import STRIP_ROWS
from llmc.compiler.kernels.signatures import ADD, GROUP_NORM, MULTIPLY_SLICE
from llmc.compiler.nn import ops, splits
from llmc.compiler.nn.block import Block
from llmc.compiler.nn.ops import Trace
from llmc.compiler.nn.stream import Stream
from llmc.metadata import Split
from llmc.weight_specs import WeightSpec


class LayerInputs(Block):
    """Makes those of all layers: (table[token] * sqrt(size) + norm(projection(embedding) / sqrt(hidden))) / sqrt(2)."""

    def __init__(self, spec: architecture.LayerInputs, arch: architecture.Architecture) -> None:
        # A norm of x / sqrt(hidden) is a norm of x with eps * hidden.
        super().__init__(arch.layer_input_weights(), arch.norm_eps * arch.hidden_size)
        self.size, self.layers, self.vocab_size = spec.size, arch.num_layers, arch.vocab_size
        self.norm = self.norms["layer_inputs.norm"]
        self.norm.rows, self.norm.factor = (self.norm.rows[0] * self.layers,), 0.5**0.5  # loaded once for each layer

    def split(self, ranks: int) -> dict[str, Split]:
        return {"vocabulary": splits.even(self.vocab_size, ranks, STRIP_ROWS)}

    def __call__(self, trace: Trace, embeddings: nn.Tensor, step: Mapping[str, nn.Tensor]) -> nn.Tensor:
        """[tokens, layers * size]"""
        x = self.matrices["embed.projection"](trace, ops.to_activations(trace, embeddings), to_float=True)
        groups = {"groups": self.layers, "group_width": self.size}
        x = trace.call(GROUP_NORM, x.shape, trace.activation_dtype, x=x, norm=self.norm.arguments, **groups)
        own = self.matrices["embed.layers"].look_up(trace, step["tokens"], step["last_tokens"], (self.size / 2) ** 0.5)
        return trace.call(ADD, x.shape, x.dtype, x=x, y=ops.to_activations(trace, own))


class LayerInput(Block):
    """Adds one layer's to the stream, through a gate. Its matrices are so small that every rank has them whole."""

    def __init__(
        self, spec: architecture.LayerInputs, weights: Iterable[WeightSpec], norm_eps: float, layer: int
    ) -> None:
        super().__init__(weights, norm_eps)
        self.activation, self.first = spec.activation, layer * spec.size

    def __call__(self, trace: Trace, stream: Stream, inputs: nn.Tensor) -> None:
        x, _ = stream.read(None)
        gate = self.matrices["input.gate"](trace, x, activation=self.activation)
        gated = trace.call(MULTIPLY_SLICE, gate.shape, gate.dtype, x=gate, y=inputs, first=self.first)
        stream.add(self.matrices["input.out"], gated, self.norms["input.post_norm"])
