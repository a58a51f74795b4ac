"""Quantization, as a change to a model that knows nothing of it."""

from llmc.compiler.nn import splits
from llmc.compiler.nn.block import Block
from llmc.compiler.nn.layers import Linear
from llmc.weight_format import WeightFormat


def quantize(model: Block, weights: WeightFormat) -> None:
    for block in model.blocks():
        for whole in list(block.matrices.values()):
            first, *others = weights.pieces(whole.spec)
            for spec in others:
                whole.spec, whole.rows = first, splits.whole(first.shape[0])
                whole.rest = block.matrices[spec.kind] = Linear(spec)
        for linear in block.matrices.values():
            linear.format = weights.of(linear.spec)
