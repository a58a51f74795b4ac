"""The spec of multi-head latent attention (MLA), as in DeepSeek-V3."""

from collections.abc import Iterator
from typing import ClassVar, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from llmc.files import Frozen
from llmc.rope import Rope
from llmc.weight_specs import Extent, WeightSpec, vector


class LatentAttention(Frozen):
    """A token's keys and values are linear in one short vector, its latent. Only that and one rotated key are cached.

    Keys and values are never made. Each head's key matrix is transposed and applied to its query, the heads attend
    over the latents, and each head's value matrix is applied to its result.
    """

    type: Literal["latent_attention"] = "latent_attention"
    heads: PositiveInt
    query_rank: int = Field(default=0, ge=0, multiple_of=8)  # queries come from a normed vector of this size; 0 is off
    latent_rank: int = Field(gt=0, le=512, multiple_of=32)
    key_dim: int = Field(gt=0, multiple_of=32)  # of a query or a key, without the dims that rotate, which come last
    value_dim: int = Field(gt=0, multiple_of=32)
    rope: Rope
    scale: PositiveFloat
    norm_eps: PositiveFloat = 1e-6  # of the norms of those two vectors
    bias: bool = False

    window: ClassVar[int] = 0

    @property
    def head_dim(self) -> int:
        """Of what is cached."""
        return self.latent_rank + self.rope.dims

    def axis_sizes(self) -> dict[str, int]:
        """How much of each sharded axis a head has."""
        return {"queries": self.key_dim + self.rope.dims, "latents": self.latent_rank, "values": self.value_dim}

    def weights(self, hidden: Extent) -> Iterator[WeightSpec]:
        queries, latents, values = (Extent(self.heads * size, axis) for axis, size in self.axis_sizes().items())
        if self.query_rank:
            yield WeightSpec("latent.query_in", (Extent(self.query_rank),), hidden, self.bias)
            yield vector("latent.query_norm", self.query_rank)
        yield WeightSpec("latent.queries", (queries,), Extent(self.query_rank) if self.query_rank else hidden)
        yield WeightSpec("latent.in", (Extent(self.head_dim),), hidden, self.bias)
        yield vector("latent.norm", self.latent_rank)
        yield WeightSpec("latent.keys", (latents,), Extent(self.key_dim), heads=self.heads)
        yield WeightSpec("latent.values", (values,), Extent(self.latent_rank), heads=self.heads)
        yield WeightSpec("out", (hidden,), values, self.bias)
