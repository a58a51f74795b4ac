"""The shape and maths of a decoder, in terms that belong to no model family.

A layer is a mixer, which combines tokens, and a feed-forward block. Each kind of either has a spec, which lists its
weights, and a file in compiler/nn, which computes it. The specs are here, in recurrent.py and in latent_attention.py.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from llmc.abi import MAX_EXPERTS, MAX_TOP_K
from llmc.files import Frozen
from llmc.latent_attention import LatentAttention
from llmc.recurrent import GatedDeltaNet, Mamba2, ShortConv
from llmc.rope import Rope
from llmc.weight_specs import Extent, WeightSpec, vector


class QueryGrowth(Frozen):
    """Queries are multiplied by 1 + rate * ln(1 + position // period)."""

    rate: PositiveFloat
    period: PositiveInt


class Attention(Frozen):
    type: Literal["attention"] = "attention"
    heads: PositiveInt
    kv_heads: PositiveInt
    head_dim: int = Field(gt=0, le=512, multiple_of=8)
    window: NonNegativeInt = 0  # how many tokens a query sees, itself included; 0 is all
    rope: Rope | None = None
    qk_norm: bool = False  # an RMS norm over each query and key head, before RoPE
    wide_qk_norm: bool = False  # instead, one over all query heads together, and one over all key heads
    clip: NonNegativeFloat = 0.0  # after those two, queries, keys and values are clamped to this size; 0 is off
    value_norm: bool = False  # an RMS norm without a weight over each value head
    keys_are_values: bool = False  # one projection gives both, before their norms and RoPE
    shared_kv: bool = False  # it has no keys or values, and reads those of the last layer that is otherwise like it
    sinks: bool = False  # each head's softmax has one more score, which is learned and has no value
    gated: bool = False  # the result is multiplied by the sigmoid of one more projection of the input
    query_growth: QueryGrowth | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    scale: PositiveFloat | None = None  # 1 / sqrt(head_dim) if absent
    softcap: NonNegativeFloat = 0.0  # scores become cap * tanh(score / cap); 0 is off

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads cannot share {self.kv_heads} KV heads equally")
        if self.rope and self.rope.dims > self.head_dim:
            raise ValueError(f"RoPE over {self.rope.dims} dimensions does not fit heads of {self.head_dim}")
        if (self.clip and not self.wide_qk_norm) or (self.qk_norm and self.wide_qk_norm):
            raise ValueError("clip needs wide_qk_norm, which excludes qk_norm")
        if self.query_growth and self.qk_norm:
            raise ValueError("qk_norm would undo query_growth")
        if (self.value_norm and not self.qk_norm) or (self.wide_qk_norm and (self.keys_are_values or self.shared_kv)):
            raise ValueError("value_norm needs qk_norm, and wide_qk_norm needs keys and values of the layer's own")
        return self

    def weights(self, hidden: Extent) -> Iterator[WeightSpec]:
        queries, keys = Extent(self.heads * self.head_dim, "queries"), Extent(self.kv_heads * self.head_dim, "keys")
        cached = () if self.shared_kv else (keys,) if self.keys_are_values else (keys, keys)
        yield WeightSpec("qkv", (queries, *cached), hidden, self.qkv_bias)
        if self.qk_norm:
            yield vector("query_norm", self.head_dim)
        if self.qk_norm and cached:
            yield vector("key_norm", self.head_dim)
        if self.wide_qk_norm:
            yield from (vector("query_norm", queries), vector("key_norm", keys))
        if self.gated:
            yield WeightSpec("gate", (queries,), hidden, self.qkv_bias)
        if self.sinks:
            yield vector("sinks", Extent(self.heads, "heads"))
        yield WeightSpec("out", (hidden,), queries, self.out_bias)


class Mlp(Frozen):
    type: Literal["mlp"] = "mlp"
    intermediate_size: PositiveInt
    activation: Literal["silu", "gelu_tanh", "gelu", "relu2"] = "silu"
    gated: bool = True
    bias: bool = False

    def weights(self, hidden: Extent, axis: str = "inner") -> Iterator[WeightSpec]:
        inner = Extent(self.intermediate_size, axis)
        yield WeightSpec("up", (inner, inner) if self.gated else (inner,), hidden, self.bias, self.gated)
        yield WeightSpec("down", (hidden,), inner, self.bias)


class Experts(Frozen):
    """Many MLPs, of which a router picks a few for each token. ROUTER in compiler/kernels/signatures.py says how."""

    type: Literal["experts"] = "experts"
    count: int = Field(gt=0, le=MAX_EXPERTS)
    top_k: int = Field(gt=0, le=MAX_TOP_K)
    expert: Mlp
    limit: NonNegativeFloat = 0.0  # if not 0, the experts have gpt-oss's activation, which clamps at this
    router_bias: bool = False
    sigmoid: bool = False  # otherwise the scores are a softmax
    score_bias: bool = False  # a learned term that affects the choice, and not the weights
    groups: int = Field(default=1, gt=0, le=32)
    top_groups: PositiveInt = 1
    normalized: bool = False  # the weights add up to 1, before `scale`
    scale: PositiveFloat = 1.0
    expert_scales: bool = False  # each expert's weight is also multiplied by a learned number
    shared: Mlp | None = None  # every token goes through it as well
    shared_gated: bool = False  # its result is multiplied by the sigmoid of one more logit of the router
    # The layer's norm serves only the shared expert: the router and the others have their own. The router's input is
    # divided by sqrt(hidden_size). The shared expert's result and the others' sum are each normed, and then added.
    own_norms: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.count % self.groups or (self.groups > 1 and self.count < 2 * self.groups):
            raise ValueError(f"{self.count} experts do not make {self.groups} equal groups of two or more")
        if self.top_groups > self.groups or self.top_k > self.count // self.groups * self.top_groups:
            raise ValueError(f"a token cannot get {self.top_k} experts from {self.top_groups} of {self.groups} groups")
        if (self.shared_gated and not self.shared) or (self.limit and not self.expert.gated):
            raise ValueError("shared_gated needs a shared expert, and limit needs gated experts")
        if self.own_norms and (self.shared_gated or not self.shared):
            raise ValueError("own_norms needs a shared expert without a gate")
        return self

    def weights(self, hidden: Extent) -> Iterator[WeightSpec]:
        logits = (Extent(self.count), Extent(1)) if self.shared_gated else (Extent(self.count),)
        yield WeightSpec("router", logits, hidden, self.router_bias, quantizable=False)
        if self.score_bias:
            yield vector("score_bias", self.count)
        if self.expert_scales:
            yield vector("expert_scales", self.count)
        if self.own_norms:
            norms = ("router_norm", "experts.norm", "experts.post_norm", "shared.post_norm")
            yield from (vector(kind, hidden) for kind in norms)
        for weight in self.expert.weights(hidden):
            yield weight._replace(kind=f"experts.{weight.kind}", experts=self.count)
        for weight in self.shared.weights(hidden, "shared") if self.shared else ():
            yield weight._replace(kind=f"shared.{weight.kind}")


# A further kind joins one of these in a union, where its `type` tells it apart.
Mixer = Annotated[Attention | LatentAttention | GatedDeltaNet | Mamba2 | ShortConv, Field(discriminator="type")]
FeedForward = Annotated[Mlp | Experts, Field(discriminator="type")]


class LayerSpec(Frozen):
    mixer: Mixer | None = None
    feed_forward: FeedForward | None = None
    pre_norms: bool = True  # each block's input is normalized
    post_norms: bool = False  # each block's output is normalized before it joins the residual
    scaled: bool = False  # at its end, the residual is multiplied by a learned number

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.mixer or self.feed_forward):
            raise ValueError("a layer needs a mixer or a feed-forward block")
        if isinstance(self.feed_forward, Experts) and not self.pre_norms:
            raise ValueError("experts need pre_norms")
        own_norms = isinstance(self.feed_forward, Experts) and self.feed_forward.own_norms
        if (self.scaled or own_norms) and not self.post_norms:
            raise ValueError("scaled and own_norms need post_norms")
        return self

    @property
    def label(self) -> str:
        if isinstance(self.mixer, Attention):
            return "sliding_attention" if self.mixer.window else "full_attention"
        return self.mixer.type if self.mixer else "feed_forward"


class LayerInputs(Frozen):
    """Each token has a short vector for each layer. compiler/nn/layer_inputs.py gives the maths."""

    size: int = Field(gt=0, multiple_of=16)
    activation: Literal["silu", "gelu_tanh"]

    def weights(self, hidden: Extent) -> Iterator[WeightSpec]:
        """In each layer."""
        yield WeightSpec("input.gate", (Extent(self.size),), hidden)
        yield WeightSpec("input.out", (hidden,), Extent(self.size))
        yield vector("input.post_norm", hidden)


class LayerWeights(NamedTuple):
    norms: list[WeightSpec]
    mixer: list[WeightSpec]
    feed_forward: list[WeightSpec]
    layer_input: list[WeightSpec]


class Architecture(Frozen):
    vocab_size: PositiveInt
    hidden_size: int = Field(gt=0, multiple_of=8)
    kinds: dict[str, LayerSpec]
    layers: tuple[str, ...] = Field(min_length=1)  # each layer's key in `kinds`
    tied_embeddings: bool = False
    embedding_scale: PositiveFloat = 1.0
    learned_positions: NonNegativeInt = 0  # rows of a position table that is added to the embeddings
    token_types: PositiveInt = 1  # that table has so many rows for each type in turn; a pair's second text has type 1
    # An encoder such as BERT: a token sees its whole text, `norm` follows the embeddings, and post-norms replace the
    # residual stream with the norm of each sum.
    bidirectional: bool = False
    layer_inputs: LayerInputs | None = None
    norm: Literal["rms", "layer"] = "rms"  # layer norms have a bias
    norm_eps: PositiveFloat = 1e-5
    logit_scale: PositiveFloat = 1.0  # before any soft cap
    logit_softcap: NonNegativeFloat = 0.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if unknown := set(self.layers) - self.kinds.keys():
            raise ValueError(f"layers names {min(unknown)!r}, which is not among the kinds")
        if not any(isinstance(self.kinds[name].mixer, Attention | LatentAttention) for name in self.layers):
            raise ValueError("at least one layer must have attention")
        for index in range(self.num_layers):
            self.kv_source(index)
        return self

    @classmethod
    def of_layers(cls, layers: Sequence[LayerSpec], **fields: Any) -> Self:
        """Names each distinct kind of layer after its mixer."""
        names: dict[LayerSpec, str] = {}
        for spec in dict.fromkeys(layers):
            alike = sum(other.label == spec.label for other in names)
            names[spec] = spec.label + (f"_{alike + 1}" if alike else "")
        kinds = {name: spec for spec, name in names.items()}
        return cls(kinds=kinds, layers=tuple(names[spec] for spec in layers), **fields)

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def attentions(self) -> list[Attention | LatentAttention]:
        """One for each kind of layer that attends."""
        return [spec.mixer for spec in self.kinds.values() if isinstance(spec.mixer, Attention | LatentAttention)]

    @property
    def has_state(self) -> bool:
        """Whether any layer is recurrent."""
        return any(spec.mixer and spec.mixer not in self.attentions for spec in self.kinds.values())

    @property
    def shares_kv(self) -> bool:
        return any(self.kv_source(index) != index for index in range(self.num_layers))

    def layer(self, index: int) -> LayerSpec:
        return self.kinds[self.layers[index]]

    def kv_source(self, index: int) -> int:
        """The layer whose cache this one reads, which is itself unless it has `shared_kv`."""
        mixer = self.layer(index).mixer
        if not (isinstance(mixer, Attention) and mixer.shared_kv):
            return index
        writer = mixer.model_copy(update={"shared_kv": False})
        if not (writers := [earlier for earlier in range(index) if self.layer(earlier).mixer == writer]):
            raise ValueError(f"layer {index} shares KV, and no layer before it is of its kind and has its own")
        return writers[-1]

    def outer_weights(self) -> Iterator[WeightSpec]:
        """Those that belong to no layer."""
        hidden, vocabulary = Extent(self.hidden_size), (Extent(self.vocab_size, "vocabulary"),)
        yield WeightSpec("embed", vocabulary, hidden)
        if self.learned_positions:
            yield WeightSpec(
                "positions", (Extent(self.token_types * self.learned_positions),), hidden, quantizable=False
            )
        yield vector("norm", hidden, self.norm == "layer")
        if not self.tied_embeddings:
            yield WeightSpec("head", vocabulary, hidden)

    def layer_input_weights(self) -> Iterator[WeightSpec]:
        """Those that make the inputs of all layers."""
        if self.layer_inputs:
            inputs = Extent(self.num_layers * self.layer_inputs.size)
            yield WeightSpec("embed.layers", (Extent(self.vocab_size, "vocabulary"),), inputs)
            yield WeightSpec("embed.projection", (inputs,), Extent(self.hidden_size))
            yield vector("layer_inputs.norm", self.layer_inputs.size)

    def layer_weights(self, index: int) -> LayerWeights:
        spec, hidden = self.layer(index), Extent(self.hidden_size)
        blocks = {"attention": spec.mixer, "mlp": spec.feed_forward}  # any mixer's norms are named after attention
        places = ["norm"] * spec.pre_norms + ["post_norm"] * spec.post_norms
        kinds = [f"{name}_{place}" for place in places for name, block in blocks.items() if block]

        def placed(weights: Iterable[WeightSpec]) -> list[WeightSpec]:
            return [weight._replace(layer=index) for weight in weights]

        norms = [vector(kind, hidden, self.norm == "layer") for kind in kinds] + [vector("scale", 1)] * spec.scaled
        parts = (block.weights(hidden) if block else () for block in (*blocks.values(), self.layer_inputs))
        return LayerWeights(placed(norms), *map(placed, parts))

    def weights(self) -> Iterator[WeightSpec]:
        """All of them, the layers in order."""
        yield from self.outer_weights()
        yield from self.layer_input_weights()
        for index in range(self.num_layers):
            for part in self.layer_weights(index):
                yield from part
