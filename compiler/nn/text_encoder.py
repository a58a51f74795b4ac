"""Models that embed or rerank: an encoder such as BERT, or the decoder, and the pooling of their hidden states."""

from collections.abc import Mapping, Sequence

from tvm.relax.frontend import nn

from llmc.architecture import Architecture
from llmc.compiler.kernels.signatures import POOL_ROWS
from llmc.compiler.nn import ops
from llmc.compiler.nn.attention import MixerInputs
from llmc.compiler.nn.decoder import Decoder
from llmc.compiler.nn.ops import Trace
from llmc.metadata import CacheGroup
from llmc.pooling import PoolingMode


class TextEncoder(Decoder):
    """The decoder's blocks, joined as a `bidirectional` Architecture says. A text is whole within one step."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__(arch)
        for layer in self.layers:
            layer.mixer.causal = False

    def cache_groups(self, dtype: str, context: int) -> tuple[CacheGroup, ...]:
        """No later step reads the keys and values, so the layers use the same pages one after another."""
        (group,) = super().cache_groups(dtype, context)
        return (group.model_copy(update={"layers": (0,)}),)

    def step(self, trace: Trace, inputs: Mapping[str, nn.Tensor], groups: Sequence[CacheGroup]) -> nn.Tensor:
        """The last layer's result, for `rows` or else for all tokens."""
        rows, last_tokens = inputs["rows"], inputs["last_tokens"]
        x = self.embed.look_up(trace, inputs["tokens"], last_tokens)
        x = self.norm(trace, self.matrices["positions"].look_up(trace, inputs["positions"], last_tokens, residual=x))
        step = {**inputs, "slots": inputs["slots_0"], "sequences": inputs["sequences_0"]}
        for layer in self.layers:
            mixed = layer.mixer(trace, _activations(trace, x), None, MixerInputs(step, {}, inputs["cache_0"], 0))
            if layer is self.layers[-1] and rows is not None and trace.lora is None:
                x, mixed, rows = ops.gather_rows(trace, x, rows), ops.gather_rows(trace, mixed, rows), None
            x = layer.norms["attention_post_norm"](trace, layer.mixer.output(trace, mixed, residual=x))
            mlp = layer.feed_forward
            inner = mlp.matrices["up"](trace, _activations(trace, x), activation=mlp.spec.activation)
            x = layer.norms["mlp_post_norm"](trace, mlp.output(trace, inner, residual=x))
        return x if rows is None else ops.gather_rows(trace, x, rows)


def pooled_step(
    trace: Trace, model: Decoder, inputs: Mapping[str, nn.Tensor], groups: Sequence[CacheGroup], mode: PoolingMode
) -> nn.Tensor:
    """[sequences, hidden]. `rows` has, for each sequence, the one token that is wanted or the first that is pooled."""
    one_token = mode in ("first", "last")
    # With shared KV, `rows` would mean the rows that are sampled, so they are gathered afterwards.
    drops_rows = one_token and not model.arch.shares_kv
    x = model.step(trace, {**inputs, "rows": inputs["rows"] if drops_rows else None}, groups)
    x = x if isinstance(model, TextEncoder) else model.norm(trace, x)
    if one_token:
        return x if drops_rows else ops.gather_rows(trace, x, inputs["rows"])
    shape, ranges = [inputs["rows"].shape[0], x.shape[1]], {"first": inputs["rows"], "sequence": inputs["sequences_0"]}
    return trace.call(POOL_ROWS, shape, x=x, maximum=mode == "max", **ranges)


def _activations(trace: Trace, x: nn.Tensor) -> nn.Tensor:
    return x if trace.activation_dtype == "float32" else ops.to_activations(trace, x)
