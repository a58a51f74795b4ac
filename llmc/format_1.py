"""Format 1 of configs and weights, which opens for ever. Only this file knows its fields.

It described one kind of layer, with a window for each, and one format for all the layers' matrices. The tensors of a
weights file are the same in format 2.
"""

import functools
from collections.abc import Mapping
from typing import Any, Literal, Self, get_args

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from llmc.architecture import Architecture, Attention, LayerSpec, Mlp
from llmc.files import Frozen, parse
from llmc.rope import Rope
from llmc.weight_format import Bits, Dtype, WeightFormat
from llmc.weight_specs import MAX_LAYERS


class _Architecture(Frozen):
    vocab_size: PositiveInt
    hidden_size: int = Field(gt=0, multiple_of=8)
    intermediate_size: PositiveInt
    num_layers: int = Field(gt=0, le=MAX_LAYERS)
    num_heads: PositiveInt
    num_kv_heads: PositiveInt
    head_dim: PositiveInt
    tied_embeddings: bool = False
    embedding_scale: PositiveFloat = 1.0
    learned_positions: NonNegativeInt = 0
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: PositiveFloat = 1e-5
    post_norms: bool = False
    rope: Rope | None = None
    windows: tuple[NonNegativeInt, ...] = ()
    window_rope: Rope | None = None  # replaces `rope` in layers that have a window
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    attention_scale: PositiveFloat | None = None
    attention_softcap: NonNegativeFloat = 0.0
    activation: Literal["silu", "gelu_tanh"] = "silu"
    gated_mlp: bool = True
    mlp_bias: bool = False
    logit_softcap: NonNegativeFloat = 0.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.windows) not in (0, self.num_layers):
            raise ValueError(f"{len(self.windows)} windows for {self.num_layers} layers")
        self.upgraded()  # so that its faults are reported as this file's
        return self

    def upgraded(self) -> Architecture:
        mlp = Mlp(
            intermediate_size=self.intermediate_size,
            activation=self.activation,
            gated=self.gated_mlp,
            bias=self.mlp_bias,
        )
        layers = [
            LayerSpec(mixer=self._attention(window), feed_forward=mlp, post_norms=self.post_norms)
            for window in self.windows or (0,) * self.num_layers
        ]
        kept = {"vocab_size", "hidden_size", "tied_embeddings", "embedding_scale", "learned_positions"}
        return Architecture.of_layers(layers, **self.model_dump(include=kept | {"norm", "norm_eps", "logit_softcap"}))

    def _attention(self, window: int) -> Attention:
        return Attention(
            heads=self.num_heads,
            kv_heads=self.num_kv_heads,
            window=window,
            rope=self.window_rope if window and self.window_rope else self.rope,
            scale=self.attention_scale,
            softcap=self.attention_softcap,
            **self.model_dump(include={"head_dim", "qk_norm", "qkv_bias", "out_bias"}),
        )


class _WeightFormat(Frozen):
    name: str
    dtype: Dtype
    bits: Bits
    embedding_bits: Bits
    zeros: bool = False
    permuted: bool = False

    def upgraded(self) -> WeightFormat:
        return WeightFormat.uniform(**self.model_dump())


class _Changed(Frozen):
    """The keys that have changed since."""

    architecture: _Architecture | None = None
    quantization: _WeightFormat | None = None


def upgrade(fields: Mapping[str, Any], source: object) -> dict[str, Any]:
    """A config of a model or of heads, or `{"quantization": a weights header}`, with the keys of format 2."""
    changed = parse(_Changed, {key: fields.get(key) for key in _Changed.model_fields}, source)
    return {**fields, **{key: value.upgraded().model_dump(mode="json") for key, value in changed if value}}


def upgrade_fingerprint(fingerprint: Mapping[str, Any], source: object) -> dict[str, Any]:
    """The config fields that a library of interface 1 lists by dotted name, nested again and upgraded."""
    fields: dict[str, Any] = {}
    for name, value in fingerprint.items():
        *path, last = name.split(".")
        functools.reduce(lambda section, key: section.setdefault(key, {}), path, fields)[last] = value
    return upgrade(fields, source)


def header_for(format: WeightFormat) -> str | None:
    """Weights that use nothing new say that they are format 1, so that every release can open them. Otherwise None."""
    if not {format.bits, format.embedding_bits} <= set(get_args(Bits)):
        return None
    old = _WeightFormat(**format.outline)
    return old.model_dump_json() if old.upgraded() == format else None
