"""A vision model's encoder, and how an image becomes tiles in a prompt. Neither belongs to a family."""

from collections.abc import Iterator
from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from llmc.files import Frozen
from llmc.weight_specs import MAX_LAYERS, Extent, WeightSpec, vector

PREFIX = "vision."  # of the encoder's names in the weights file


class EncoderArchitecture(Frozen):
    """A vision transformer over one square tile, and the projection of its patches into the decoder's embeddings."""

    tile_size: int = Field(gt=0, le=4096)  # pixels
    patch_size: PositiveInt
    mean: tuple[float, float, float]  # of red, green and blue, on a scale of 0 to 1
    deviation: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    class_token: bool = False  # comes before the patches, and is dropped after the last layer

    hidden_size: int = Field(gt=0, multiple_of=8)
    intermediate_size: PositiveInt
    num_layers: int = Field(gt=0, le=MAX_LAYERS)
    num_heads: PositiveInt
    norm: Literal["rms", "layer"] = "layer"
    norm_eps: PositiveFloat = 1e-6
    qk_norm: bool = False  # an RMS norm of the queries, and one of the keys, each over all heads together
    qkv_bias: bool = True
    activation: Literal["gelu", "gelu_tanh"]
    last_norm: bool = False  # a layer norm

    merge: PositiveInt  # a square of so many patches across becomes one token
    projector: Literal["linear", "mlp"]  # one matrix with no bias; or a layer norm and two matrices around a GELU

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.hidden_size % (8 * self.num_heads) or self.head_dim > 256:
            raise ValueError(f"{self.num_heads} heads in a width of {self.hidden_size} are not multiples of 8, to 256")
        if not self.across or self.across % self.merge:
            raise ValueError(f"{self.across} patches across cannot be merged {self.merge} at a time")
        return self

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def across(self) -> int:
        """Patches along a tile's side."""
        return self.tile_size // self.patch_size

    @property
    def positions(self) -> int:
        return self.across**2 + self.class_token

    @property
    def merged_size(self) -> int:
        return self.hidden_size * self.merge**2

    @property
    def tile_tokens(self) -> int:
        """What a tile takes of the prompt."""
        return (self.across // self.merge) ** 2

    def outer_weights(self, decoder_width: int) -> list[WeightSpec]:
        """Those that belong to no layer."""
        hidden, merged, out = Extent(self.hidden_size), Extent(self.merged_size), Extent(decoder_width)
        weights = [
            WeightSpec("patches", (hidden,), Extent(3 * self.patch_size**2), quantizable=False),
            vector("places", self.positions * self.hidden_size),
            *[vector("norm", hidden, bias=True)] * self.last_norm,
        ]
        if self.projector == "linear":
            weights.append(WeightSpec("projector", (out,), merged))
        else:
            inner = Extent(decoder_width, "inner")
            weights.append(vector("projector_norm", merged, bias=True))
            weights.append(WeightSpec("projector_up", (inner,), merged, bias=True))
            weights.append(WeightSpec("projector", (out,), inner, bias=True))
        return [weight._replace(prefix=PREFIX) for weight in weights]

    def layer_weights(self, index: int) -> list[WeightSpec]:
        hidden, inner = Extent(self.hidden_size), Extent(self.intermediate_size, "inner")
        queries, keys = Extent(self.hidden_size, "queries"), Extent(self.hidden_size, "keys")
        weights = [
            *(vector(kind, hidden, self.norm == "layer") for kind in ("attention_norm", "mlp_norm")),
            *[vector("query_norm", queries), vector("key_norm", keys)] * self.qk_norm,
            WeightSpec("qkv", (queries, keys, keys), hidden, self.qkv_bias),
            WeightSpec("out", (hidden,), queries, bias=True),
            WeightSpec("up", (inner,), hidden, bias=True),
            WeightSpec("down", (hidden,), inner, bias=True),
        ]
        return [weight._replace(prefix=PREFIX, layer=index) for weight in weights]

    def weights(self, decoder_width: int) -> Iterator[WeightSpec]:
        yield from self.outer_weights(decoder_width)
        for index in range(self.num_layers):
            yield from self.layer_weights(index)


class Tiling(Frozen):
    """An image becomes a grid of tiles and then an overview, which is all of it in one tile; or the overview alone."""

    # closest_ratio: the grid whose shape is nearest the image's. longest_edge: the least that covers it, scaled.
    grid: Literal["closest_ratio", "longest_edge"]
    resample: int = Field(ge=0, le=5)  # Pillow's number for the filter
    min_tiles: PositiveInt = 1  # of a closest_ratio grid
    max_tiles: int = Field(default=12, ge=1, le=256)  # likewise; but for either kind, 1 means no grid
    longest_edge: int = Field(default=2048, gt=0, le=4096)  # pixels that the image is scaled to, for that grid
    overview: bool = True  # whether one follows a grid

    # In the prompt. The chat template writes `token` once for an image, and that gives way to all of this.
    token: str = Field(min_length=1)  # holds the place of each of a tile's embeddings
    opening: str = ""
    before_tile: str = ""  # {row} and {column} count from 1
    after_row: str = ""
    after_grid: str = ""
    before_overview: str = ""
    closing: str = Field(min_length=1)  # so a prompt never ends in a tile

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_tiles > self.max_tiles:
            raise ValueError(f"min_tiles is {self.min_tiles}, and max_tiles only {self.max_tiles}")
        return self


class Vision(Frozen):
    encoder: EncoderArchitecture
    tiling: Tiling
