"""Cuts a model into stages of a layer or a few, each of which is a small model that can be compiled and run alone.

A stage's embedding table holds the residual stream that enters it, with a row for each token of the text. So token i
of the text has the id i, and every family's layers run on their usual kernels.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from llmc.architecture import Architecture
from llmc.compiler.checkpoint.modules import Modules
from llmc.compiler.convert.weights import narrow, stored_tensors
from llmc.compiler.convert.writer import writing_weights
from llmc.compiler.weight_layout import layout
from llmc.config import ModelConfig
from llmc.quantization.schemes import weight_format


def is_divisible(arch: Architecture) -> bool:
    """Whether a layer gets nothing from the rest of the model but the residual stream."""
    return not (arch.layer_inputs or arch.shares_kv)


def stages(arch: Architecture) -> Iterator[range]:
    """The layers of each. A library needs a layer with attention, so a hybrid's stages have several."""
    ends = [index + 1 for index in range(arch.num_layers) if arch.layer(index).mixer in arch.attentions]
    ends = [*ends[:-1], arch.num_layers] if is_divisible(arch) else [arch.num_layers]
    return map(range, [0, *ends], ends)


def embedded(modules: Modules, windows: np.ndarray) -> np.ndarray:
    """The stream that enters the first layer: float32 [tokens, hidden], for ids of [windows, tokens in each]."""

    def rows(table: str, ids: np.ndarray) -> np.ndarray:
        return np.asarray(modules.matrix(modules.named[table]))[ids].astype(np.float32)

    stream = rows("embed", windows) * np.float32(modules.architecture.embedding_scale)
    if modules.architecture.learned_positions:
        stream += rows("positions", np.arange(windows.shape[1]))
    return stream.reshape(windows.size, -1)


def stage_config(whole: ModelConfig, layers: range, windows: int, size: int) -> ModelConfig:
    """For so many windows of `size` tokens. It is in float32, as the stream may overflow float16."""
    arch, tokens = whole.architecture, windows * size
    names = arch.layers[layers.start : layers.stop]
    fields = {"layers": names, "kinds": {name: arch.kinds[name] for name in names}, "vocab_size": tokens}
    fields |= {"tied_embeddings": True, "embedding_scale": 1.0, "learned_positions": 0}
    return ModelConfig(
        model_type=whole.model_type,
        architecture=arch.model_copy(update=fields),
        quantization=weight_format("q0f32", tied_embeddings=True),
        context_window_size=min(size + 16, whole.context_window_size),
        prefill_chunk_size=size,
        max_batch_size=1,
        tokenizer_size=tokens,
    )


def write_stage(modules: Modules, config: ModelConfig, layers: range, stream: np.ndarray | None, folder: Path) -> None:
    """Without a `stream`, the stage is the whole model, and has its own embedding."""
    specs, format = list(config.architecture.weights()), config.quantization
    with writing_weights(folder, tensors := layout(specs, format), format) as write:
        for spec in (one for whole in specs for one in whole.each()):
            if spec.kind == "embed" and stream is not None:
                write("embed.weight", stream)
                continue
            source = spec if spec.layer is None else spec._replace(layer=layers[spec.layer])
            for last, array in stored_tensors(modules, source, source, format).items():
                name = f"{spec.name}.{last}"
                write(name, narrow(array, tensors[name][0], modules.origin(source)))
    config.save(folder)
