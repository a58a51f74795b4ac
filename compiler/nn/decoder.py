"""The one decoder. Every family is this model under some Architecture."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from tvm.relax.frontend import nn

from llmc.abi import STRIP_ROWS
from llmc.architecture import Architecture
from llmc.compiler.nn import ops, splits
from llmc.compiler.nn.attention import Attention, MixerInputs
from llmc.compiler.nn.block import Block
from llmc.compiler.nn.experts import Experts
from llmc.compiler.nn.latent_attention import LatentAttention
from llmc.compiler.nn.layer_inputs import LayerInput, LayerInputs
from llmc.compiler.nn.layers import Rotary
from llmc.compiler.nn.mlp import Mlp
from llmc.compiler.nn.ops import Trace
from llmc.compiler.nn.recurrent import GatedDeltaNet, Mamba2, ShortConv
from llmc.compiler.nn.stream import Stream
from llmc.metadata import CacheGroup, Split, page_tables

# By the `type` of their specs. Calling a mixer gives the input of its `output`, and calling a feed-forward block adds
# its result to the residual stream.
MIXERS: dict[str, Any] = {
    "attention": Attention,
    "latent_attention": LatentAttention,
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
        self.layer_input = arch.layer_inputs and LayerInput(arch.layer_inputs, weights.layer_input, eps, index)
        self.children = [block for block in (self.mixer, self.feed_forward, self.layer_input) if block]

    def __call__(self, trace: Trace, stream: Stream, inputs: MixerInputs | None, rows: nn.Tensor | None) -> None:
        """With `rows`, only those tokens go on once the mixer has written its cache."""
        if self.mixer:
            mixed = self.mixer(trace, *stream.read(self.norms.get("attention_norm")), inputs)
            if rows is not None:
                mixed = ops.gather_rows(trace, mixed, rows)
                stream.keep(rows)
            stream.add(self.mixer.output, mixed, self.norms.get("attention_post_norm"))
        if self.feed_forward:
            self.feed_forward(trace, stream, self.norms.get("mlp_norm"), self.norms.get("mlp_post_norm"))

    def finish(self, trace: Trace, stream: Stream, layer_inputs: nn.Tensor | None) -> None:
        if self.layer_input:
            self.layer_input(trace, stream, layer_inputs)
        if scale := self.norms.get("scale"):
            stream.scale(scale.weight)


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
        self.layer_inputs = arch.layer_inputs and LayerInputs(arch.layer_inputs, arch)
        self.constants = [*self.rotaries.values()]
        self.children = [*self.layers, self.layer_inputs] if self.layer_inputs else [*self.layers]

    def split(self, ranks: int) -> dict[str, Split]:
        return {"vocabulary": splits.even(self.arch.vocab_size, ranks, STRIP_ROWS)}

    def cache_groups(self, dtype: str, context: int) -> tuple[CacheGroup, ...]:
        members: dict[CacheGroup, list[int]] = defaultdict(list)
        for index, layer in enumerate(self.layers):
            if layer.mixer and self.arch.kv_source(index) == index:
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
        all_tokens = trace.lora is not None  # adapters go by the step's tokens, so none leaves early
        of_layer = self._mixer_inputs(trace, inputs, groups)
        last_cached = max(of_layer)
        stream, layer_inputs = Stream(trace, x), self.layer_inputs(trace, x, inputs) if self.layer_inputs else None
        for index, layer in enumerate(self.layers):
            # Once the last cache is written, only the tokens whose logits are wanted go on.
            rows = inputs["rows"] if index == last_cached and not all_tokens else None
            layer(trace, stream, of_layer.get(self.arch.kv_source(index)), rows)
            if rows is not None and self.arch.shares_kv:
                of_layer = self._mixer_inputs(trace, inputs, groups, "wanted_")
            if rows is not None and layer_inputs is not None:
                layer_inputs = ops.gather_rows(trace, layer_inputs, rows)
            layer.finish(trace, stream, layer_inputs)
        if all_tokens and inputs["rows"] is not None:
            stream.keep(inputs["rows"])
        return stream.settled()

    def _mixer_inputs(
        self, trace: Trace, inputs: Mapping[str, nn.Tensor], groups: Sequence[CacheGroup], prefix: str = ""
    ) -> dict[int, MixerInputs]:
        """For each layer with a cache of its own. Inputs whose names have `prefix` replace those without it."""
        inputs = {**inputs, **{name.removeprefix(prefix): inputs[name] for name in inputs if name.startswith(prefix)}}
        ropes, of_layer = {rope: rotary(trace, inputs["positions"]) for rope, rotary in self.rotaries.items()}, {}
        for number, (group, page_table) in enumerate(zip(groups, page_tables(groups), strict=True)):
            own = {name: inputs[f"{name}_{page_table}"] for name in ("slots", "sequences")}
            cache, journal = inputs[f"cache_{number}"], inputs.get(f"journal_{number}")
            for place, index in enumerate(group.layers):
                of_layer[index] = MixerInputs({**inputs, **own}, ropes, cache, place, journal)
        return of_layer

    def logits(self, trace: Trace, hidden: nn.Tensor) -> nn.Tensor:
        """[rows, padded vocabulary], not yet soft-capped."""
        return self.head.scores(trace, hidden, self.norm)

    def features(self, trace: Trace, hidden: nn.Tensor, rows: nn.Tensor) -> nn.Tensor:
        """Some of the hidden states after the last norm, which is what Medusa heads are trained on."""
        return self.norm(trace, ops.gather_rows(trace, hidden, rows))
