"""How a model lists its weights. Converting, quantizing and sharding all read these lists."""

import math
from typing import NamedTuple

MAX_LAYERS = 1024  # far more than any model has, so that a damaged count cannot use up the memory


class Extent(NamedTuple):
    """Some neighbouring rows or columns."""

    length: int
    axis: str = ""  # what they run along, if the ranks share that out. The layer in compiler/nn says how.


class WeightSpec(NamedTuple):
    """A matrix, whose rows are its outputs, or a float32 vector such as a norm's."""

    kind: str  # its name within a layer
    rows: tuple[Extent, ...]  # several, if matrices with the same input are fused
    columns: Extent | None = None  # None for a vector
    bias: bool = False
    gated: bool = False  # the first extent's outputs, once activated, multiply the second's
    quantizable: bool = True
    layer: int | None = None
    prefix: str = ""
    experts: int = 0  # if not 0, there is such a matrix for each of so many experts, and `shape` is that of one
    expert: int | None = None  # which of those this is, in what `each` gives
    heads: int = 0  # if not 0, the rows are so many equal blocks, each with its own head's inputs as its columns

    @property
    def name(self) -> str:
        """In the weights file."""
        return self.prefix + (self.kind if self.layer is None else f"layers.{self.layer}.{self.kind}")

    @property
    def is_matrix(self) -> bool:
        return self.columns is not None

    @property
    def dense(self) -> bool:
        """Whether it is one of a layer's usual matrices: no router, and not one for each expert or head.

        Those are what a served LoRA adapter can change, and what takes 8-bit activations.
        """
        return self.is_matrix and self.quantizable and self.layer is not None and not (self.experts or self.heads)

    @property
    def shape(self) -> tuple[int, ...]:
        rows = sum(extent.length for extent in self.rows)
        return (rows, self.columns.length) if self.columns else (rows,)

    @property
    def size(self) -> int:
        """How many weights it has, over all its experts."""
        return math.prod(self.shape) * (self.experts or 1)

    def from_extent(self, first: int) -> "WeightSpec":
        """Its last rows, as a matrix of their own."""
        return self._replace(kind=f"{self.kind}.from{first}", rows=self.rows[first:])

    def each(self) -> list["WeightSpec"]:
        """Each expert's matrix; or itself, if it is only one."""
        return [self._replace(expert=expert) for expert in range(self.experts)] or [self]


def vector(kind: str, width: int | Extent, bias: bool = False) -> WeightSpec:
    return WeightSpec(kind, (width if isinstance(width, Extent) else Extent(width),), bias=bias)
