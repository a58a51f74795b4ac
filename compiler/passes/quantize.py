"""Quantization, as a change to a model that knows nothing of it."""

from llmc.compiler.nn.block import Block
from llmc.weight_format import WeightFormat


def quantize(model: Block, weights: WeightFormat) -> None:
    for block in model.blocks():
        for linear in block.matrices.values():
            linear.format = weights.of(linear.spec)
