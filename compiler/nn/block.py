"""What the parts of a model have in common."""

from collections.abc import Iterable, Iterator

from llmc.compiler.nn.layers import Linear, Norm, Weighted
from llmc.metadata import Split
from llmc.weight_specs import WeightSpec


class Block:
    """Holds the weights that a spec lists, by kind. They start whole and unquantized, and passes/ changes that."""

    def __init__(self, specs: Iterable[WeightSpec], norm_eps: float = 0.0) -> None:
        specs = list(specs)
        self.matrices = {spec.kind: Linear(spec) for spec in specs if spec.is_matrix}
        self.norms = {spec.kind: Norm(spec, norm_eps) for spec in specs if not spec.is_matrix}
        self.constants: list[Weighted] = []  # tables that the compiler works out
        self.children: list[Block] = []

    def split(self, ranks: int) -> dict[str, Split]:
        """Become one of so many shards, and say how each axis that the weights name is shared out."""
        return {}

    def blocks(self) -> Iterator["Block"]:
        """This one and all those within it."""
        yield self
        for child in self.children:
            yield from child.blocks()

    def weighted(self) -> Iterator[Weighted]:
        for block in self.blocks():
            yield from (*block.constants, *block.norms.values(), *block.matrices.values())
