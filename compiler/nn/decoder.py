"""The one decoder. Every family is this model under some Architecture."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvm.relax.frontend import nn

from llmc.abi import STEP_INPUTS, STRIP_ROWS
from llmc.architecture import Architecture
from llmc.compiler.nn import ops, splits
from llmc.compiler.nn.attention import Attention, MixerInputs
from llmc.compiler.nn.block import Block
from llmc.compiler.nn.experts import Experts
from llmc.compiler.nn.layers import Norm, Rotary
from llmc.compiler.nn.mlp import Mlp
from llmc.compiler.nn.ops import Trace
from llmc.compiler.nn.recurrent import GatedDeltaNet, Mamba2, ShortConv
from llmc.metadata import CacheGroup, Split, page_tables

# By the `type` of their specs. Calling one gives the input of its `output`, which then joins the residual stream.
MIXERS: dict[str, Any] = {
    "attention": Attention,
    "gated_delta_net": GatedDeltaNet,
    "mamba2": Mamba2,
    "short_conv": ShortConv,
}
FEED_FORWARDS: dict[str, Any] = {"mlp": Mlp, "experts": Experts}


class Layer(Block):
    def __init__(self, arch: Architecture, index: int) -> None:
        spec, weights, eps = arch.layer(index), arch.layer_weights(index), arch.norm_eps
        super().__init__(weights.norms, eps)
        mixer, feed_forward = spec.mixer, spec.feed_forward
        self.mixer: Any = mixer and MIXERS[mixer.type](mixer, weights.mixer, eps)
        self.feed_forward: Any = feed_forward and FEED_FORWARDS[feed_forward.type](
            feed_forward, weights.feed_forward, eps
        )
        self.children = [block for block in (self.mixer, self.feed_forward) if block]

    def __call__(self, trace: Trace, x: nn.Tensor, inputs: MixerInputs | None, rows: nn.Tensor | None) -> nn.Tensor:
        """With `rows`, only those tokens go on once the mixer has written its cache."""
        if self.mixer:
            mixed = self.mixer(trace, *self._input(trace, x, "attention_norm"), inputs)
            if rows is not None:
                x, mixed = ops.gather_rows(trace, x, rows), ops.gather_rows(trace, mixed, rows)
            x = _join(trace, x, self.mixer.output, mixed, self.norms.get("attention_post_norm"))
        if self.feed_forward:
            inner = self.feed_forward(trace, *self._input(trace, x, "mlp_norm"))
            x = _join(trace, x, self.feed_forward.output, inner, self.norms.get("mlp_post_norm"))
        return x

    def _input(self, trace: Trace, x: nn.Tensor, norm: str) -> tuple[nn.Tensor, Norm | None]:
        """A matrix reads the float32 residual stream only through a norm."""
        return (x, self.norms[norm]) if norm in self.norms else (ops.to_activations(trace, x), None)


def _join(
    trace: Trace, residual: nn.Tensor, output: Callable[..., nn.Tensor], x: Any, post_norm: Norm | None
) -> nn.Tensor:
    if post_norm:
        return post_norm(trace, output(trace, x, to_float=True), residual)
    return output(trace, x, residual=residual)


class Decoder(Block):
    def __init__(self, arch: Architecture) -> None:
        super().__init__(arch.outer_weights(), arch.norm_eps)
        self.arch, self.norm = arch, self.norms["norm"]
        self.norm.factor = arch.logit_scale  # only the head reads its result
        self.embed = self.matrices["embed"]
        self.head = self.matrices.get("head", self.embed)
        ropes = dict.fromkeys(attention.rope for attention in arch.attentions if attention.rope)
        self.rotaries = {rope: Rotary(f"rope.{number}", rope) for number, rope in enumerate(ropes)}
        self.layers = [Layer(arch, index) for index in range(arch.num_layers)]
        self.constants, self.children = [*self.rotaries.values()], [*self.layers]

    def split(self, ranks: int) -> dict[str, Split]:
        return {"vocabulary": splits.even(self.arch.vocab_size, ranks, STRIP_ROWS)}

    def cache_groups(self, dtype: str, context: int) -> tuple[CacheGroup, ...]:
        members: dict[CacheGroup, list[int]] = defaultdict(list)
        for index, layer in enumerate(self.layers):
            if layer.mixer:
                members[layer.mixer.cache(dtype, context)].append(index)
        return tuple(group.model_copy(update={"layers": tuple(layers)}) for group, layers in members.items())

    def step(self, trace: Trace, inputs: Mapping[str, nn.Tensor], groups: Sequence[CacheGroup]) -> nn.Tensor:
        """Extend the cache by a step's tokens. Returns the hidden states [rows, hidden], before the last norm.

        `inputs` are the step's (llmc/abi.py), then `replacements` and `last_tokens` as the kernel `embed` takes them,
        and `cache_0`, `cache_1` and so on for `groups`, with a `journal_N` for each group of states.
        """
        positions, last_tokens = inputs["positions"], inputs["last_tokens"]
        x = self.embed.look_up(trace, inputs["tokens"], last_tokens, self.arch.embedding_scale, inputs["replacements"])
        if table := self.matrices.get("positions"):
            x = table.look_up(trace, positions, last_tokens, residual=x)
        ropes = {rope: rotary(trace, positions) for rope, rotary in self.rotaries.items()}
        of_layer = {}
        for number, (group, page_table) in enumerate(zip(groups, page_tables(groups), strict=True)):
            own = {name: inputs[f"{name}_{page_table}"] for name, kind in STEP_INPUTS.items() if kind.per_table}
            cache, journal = inputs[f"cache_{number}"], inputs.get(f"journal_{number}")
            for place, index in enumerate(group.layers):
                of_layer[index] = MixerInputs({**inputs, **own}, ropes, cache, place, journal)
        for index, layer in enumerate(self.layers):
            x = layer(trace, x, of_layer.get(index), inputs["rows"] if index == max(of_layer) else None)
        return x

    def logits(self, trace: Trace, hidden: nn.Tensor) -> nn.Tensor:
        """[rows, padded vocabulary], not yet soft-capped."""
        return self.head.scores(trace, hidden, self.norm)

    def features(self, trace: Trace, hidden: nn.Tensor, rows: nn.Tensor) -> nn.Tensor:
        """Some of the hidden states after the last norm, which is what Medusa heads are trained on."""
        return self.norm(trace, ops.gather_rows(trace, hidden, rows))
