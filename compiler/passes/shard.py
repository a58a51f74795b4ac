"""Tensor parallelism: gives each rank its rows and columns of every weight. It follows quantization."""

from collections.abc import Mapping, Sequence

from llmc.abi import GROUP
from llmc.compiler.nn import splits
from llmc.compiler.nn.block import Block
from llmc.compiler.nn.layers import Linear
from llmc.metadata import PADDING, Run, Split
from llmc.weight_specs import Extent


def shard(model: Block, ranks: int) -> None:
    """One rank is no exception: it gets the same padding to whole strips and groups."""
    for block in model.blocks():
        axes = block.split(ranks)
        for layer in (*block.norms.values(), *block.matrices.values()):
            if any(extent.axis for extent in layer.spec.rows):
                layer.rows = _rows(layer.spec.rows, axes, ranks)
        for linear in block.matrices.values():
            if (columns := linear.spec.columns) and columns.axis:
                _shard_columns(linear, axes[columns.axis], ranks)


def _rows(extents: Sequence[Extent], axes: Mapping[str, Split], ranks: int) -> Split:
    """Each rank's part of each extent, one after another."""
    rows: list[list[Run]] = [[] for _ in range(ranks)]
    offset = 0
    for length, axis in extents:
        for own, runs in zip(rows, axes[axis] if axis else splits.whole(length) * ranks, strict=True):
            own += (run if run.start == PADDING else Run(run.start + offset, run.length) for run in runs)
        offset += length
    return tuple(map(tuple, rows))


def _shard_columns(linear: Linear, inputs: Split, ranks: int) -> None:
    """Each rank has its part of the inputs, and computes one term of the result."""
    cuts_groups = any(run.start % GROUP for runs in inputs for run in runs if run.start != PADDING)
    linear.columns, linear.summed = inputs, ranks > 1
    if ranks > 1 and (linear.format.permuted or cuts_groups):
        # A rank's inputs are not whole groups of columns. So each rank gathers all inputs, and takes columns that are.
        linear.gathers, linear.inputs = ranks, sum(inputs, ())
        linear.columns = splits.even(linear.spec.shape[1], ranks, GROUP)
