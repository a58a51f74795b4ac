"""The specs of the mixers that keep a state of fixed size, where attention keeps every token.

RECURRENCE and SHORT_CONV in compiler/kernels/signatures.py give their maths. A convolution's weights are stored as one
vector, [taps, channels].
"""

from collections.abc import Iterator
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from llmc.abi import CONV_TAPS
from llmc.files import Frozen
from llmc.weight_specs import Extent, WeightSpec, vector


class Recurrent(Frozen):
    """Each head has a matrix [key_dim, value_dim], which decays and is added to with every token."""

    heads: PositiveInt
    key_heads: PositiveInt  # neighbouring heads share a query and a key
    key_dim: Literal[32, 64, 128]
    value_dim: int = Field(gt=0, le=128, multiple_of=16)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.heads % self.key_heads:
            raise ValueError(f"{self.heads} heads cannot share {self.key_heads} key heads equally")
        return self

    @property
    def keys(self) -> Extent:
        return Extent(self.key_heads * self.key_dim, "keys")

    @property
    def values(self) -> Extent:
        return Extent(self.heads * self.value_dim, "values")

    @property
    def channels(self) -> tuple[Extent, ...]:
        """What is convolved: the queries, the keys and the values."""
        return self.keys, self.keys, self.values

    def _weights(self, hidden: Extent, gates: int, bias: bool) -> Iterator[WeightSpec]:
        heads = Extent(self.heads, "heads")
        yield WeightSpec("recurrent.in", (*self.channels, self.values, *[heads] * gates), hidden, bias)
        yield WeightSpec("conv", self.channels * CONV_TAPS)
        yield from (vector("a_log", heads), vector("dt_bias", heads))
        yield WeightSpec("recurrent.out", (hidden,), self.values, bias)


class GatedDeltaNet(Recurrent):
    """Each head's result is normed, and then gated."""

    type: Literal["gated_delta_net"] = "gated_delta_net"

    def weights(self, hidden: Extent) -> Iterator[WeightSpec]:
        yield from self._weights(hidden, gates=2, bias=False)
        yield vector("output_scale", self.value_dim)


class Mamba2(Recurrent):
    """A key head is what Mamba calls a group. The results are gated, and then normed group by group."""

    type: Literal["mamba2"] = "mamba2"
    norm_eps: PositiveFloat  # of that norm; the model's own may be scaled with the residual stream
    bias: bool = False
    conv_bias: bool = True
    dt_min: NonNegativeFloat = 0.0
    dt_max: NonNegativeFloat = 0.0  # 0 is off

    def weights(self, hidden: Extent) -> Iterator[WeightSpec]:
        yield from self._weights(hidden, gates=1, bias=self.bias)
        if self.conv_bias:
            yield WeightSpec("conv_bias", self.channels)
        yield from (vector("skip", Extent(self.heads, "heads")), vector("output_scale", self.values))


class ShortConv(Frozen):
    type: Literal["short_conv"] = "short_conv"
    channels: PositiveInt
    taps: int = Field(gt=0, le=CONV_TAPS)
    bias: bool = False

    def weights(self, hidden: Extent) -> Iterator[WeightSpec]:
        channels = Extent(self.channels, "channels")
        yield WeightSpec("recurrent.in", (channels,) * 3, hidden, self.bias)
        yield WeightSpec("conv", (channels,) * self.taps)
        if self.bias:
            yield vector("conv_bias", channels)
        yield WeightSpec("recurrent.out", (hidden,), channels, self.bias)
