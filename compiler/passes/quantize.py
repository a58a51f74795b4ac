"""Quantization, as a change to a model that knows nothing of it."""

from llmc.compiler.nn.decoder import Decoder
from llmc.weights import WeightFormat


def quantize(model: Decoder, weights: WeightFormat) -> None:
    for table in filter(None, (model.embed, model.head)):
        table.bits = weights.embedding_bits
    for layer in model.layers:
        for linear in (layer.qkv, layer.out, layer.up, layer.down):
            linear.bits, linear.zeros = weights.bits, weights.zeros
            linear.permuted = weights.permuted and linear is not layer.down
