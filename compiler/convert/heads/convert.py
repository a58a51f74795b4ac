"""Converts published Medusa heads to the stored format."""

from pathlib import Path

import numpy as np

from llmc.compiler.convert.heads.published import PublishedHeads, read_heads
from llmc.compiler.convert.writer import writing_weights
from llmc.compiler.weight_layout import layout
from llmc.config import CONFIG_FILE
from llmc.errors import LlmcError
from llmc.heads import HeadsConfig
from llmc.quantization import symmetric
from llmc.quantization.schemes import CALIBRATED, MIXED, weight_format
from llmc.weight_specs import WeightSpec
from llmc.weights import DTYPES


def heads_config(published: PublishedHeads, quantization: str) -> HeadsConfig:
    # A head's errors cost only speed, and not enough to calibrate or to spend more bits for.
    format = weight_format("q4f16_1" if quantization in (*CALIBRATED, *MIXED) else quantization, tied_embeddings=False)
    return HeadsConfig(
        heads=published.heads,
        layers=published.layers,
        hidden_size=published.hidden_size,
        vocab_size=published.vocab_size,
        quantization=format,
    )


def convert_heads(model: str, output: Path, quantization: str | None) -> HeadsConfig:
    """Writes the weights and their config."""
    if not quantization:
        raise LlmcError("give the heads the model's --quantization, such as q4f16_1.")
    if (output / CONFIG_FILE).exists():
        raise LlmcError(f"{output} holds a converted model. Give the heads a folder of their own.")
    published = read_heads(model)
    config = heads_config(published, quantization)
    format, dtype = config.quantization, np.dtype(config.quantization.dtype)
    origins: dict[WeightSpec, str] = {}  # the published prefix of each
    for head in range(published.heads):
        *blocks, projection = config.weights(head)
        origins |= {block: f"{head}.{layer}.linear" for layer, block in enumerate(blocks)}
        origins[projection] = f"{head}.{published.layers}"

    def read(name: str, to: np.dtype) -> np.ndarray:
        with np.errstate(over="ignore"):
            array = published.tensors[name].read().astype(np.float32).astype(to)
        if not np.isfinite(array).all():
            raise LlmcError(f"{name} in {model} holds NaN, or values too large for {to}. Download or save it again.")
        return array

    with writing_weights(output, layout(origins, format), format) as write:
        for spec, origin in origins.items():
            name, weight = spec.name, read(f"{origin}.weight", dtype)
            if format.bits:
                quantized = symmetric.quantize(weight, format.bits, dtype)
                write(f"{name}.codes", quantized.packed_codes())
                write(f"{name}.scales", quantized.scales)
            else:
                write(f"{name}.weight", weight)
            if spec.bias:
                write(f"{name}.bias", read(f"{origin}.bias", DTYPES["F32"]))
    config.save(output)
    return config
