"""Writes what serving needs besides the weights: the config, the tokenizer and the chat template."""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llmc.compiler.checkpoint.checkpoint import Checkpoint
from llmc.compiler.gen_config.pooling import read_pooled_text_files
from llmc.compiler.gen_config.text import read_text_files
from llmc.config import ModelConfig, SamplingDefaults
from llmc.errors import LlmcError
from llmc.files import parse
from llmc.quantization.schemes import describes
from llmc.weight_format import WeightFormat
from llmc.weights import WEIGHTS_FILE, StoredWeights

log = logging.getLogger(__name__)


def read_config(
    model: str, quantization: str | None, embedding_bits: int | None = None, model_type: str | None = None
) -> ModelConfig:
    """The config as far as config.json tells it: enough to plan memory."""
    checkpoint = Checkpoint(model, model_type=model_type)
    return parse(ModelConfig, _fields(checkpoint, checkpoint.format(quantization, embedding_bits)), model)


def gen_config(
    model: str,
    output: Path,
    quantization: str | None,
    *,
    embedding_bits: int | None = None,
    tensor_parallel_shards: int | None = None,
    context_window_size: int | None = None,
    prefill_chunk_size: int | None = None,
    max_batch_size: int | None = None,
    conv_template: str | None = None,
    model_type: str | None = None,
    sliding_window_size: int | None = None,
) -> ModelConfig:
    """Nothing is written until the tokenizer and the template have handled a sample conversation."""
    checkpoint = Checkpoint(model, context_window_size, model_type)
    checkpoint.check_output(output)
    described, source = checkpoint.described, checkpoint.source
    window = max((attention.window for attention in described.architecture.attentions), default=0)
    if sliding_window_size not in (None, -1, window):
        own = f"own, of {window}" if window else "own, and this one has none"
        raise LlmcError(f"llmc cannot honour --sliding-window-size: the window is the model's {own}. Leave it out.")
    fields = _fields(checkpoint, _format(checkpoint, output, quantization, embedding_bits))
    with contextlib.suppress(LlmcError):
        if StoredWeights(output).has_head:  # which a checkpoint may have although its config ties it
            fields["architecture"] = described.architecture.model_copy(update={"tied_embeddings": False})
    chosen = {
        "tensor_parallel_shards": tensor_parallel_shards,
        "prefill_chunk_size": prefill_chunk_size,
        "max_batch_size": max_batch_size,
    }
    fields |= {key: value for key, value in chosen.items() if value is not None}
    generation_file = source.config_file.name if checkpoint.is_mlc else "generation_config.json"
    generation = checkpoint.gguf.generation if checkpoint.gguf else source.json(generation_file)
    fields["sampling"] = _sampling(generation, source.folder / generation_file)
    if checkpoint.pooled:
        text = read_pooled_text_files(checkpoint, checkpoint.pooled, conv_template)
    else:
        text = read_text_files(checkpoint, conv_template, generation)
    config = parse(ModelConfig, fields | text.fields, model)
    if config.context_window_size > described.trained_context:
        log.warning(f"Note: the model was made for {described.trained_context} tokens, and may do badly past that.")
    text.save(output)
    config.save(output)  # last, as it is what makes the folder look complete
    return config


def _fields(checkpoint: Checkpoint, format: WeightFormat) -> dict[str, Any]:
    described, vision_source = checkpoint.described, checkpoint.described.vision_source
    return checkpoint.sizes | {
        "model_type": (vision_source or described).model_type,
        "vision": vision_source and vision_source.vision,
        "vision_left_out": not vision_source and "vision_config" in checkpoint.config,
        "pooling": checkpoint.pooled and checkpoint.pooled.pooling,
        "architecture": described.architecture,
        "quantization": format,
        "context_window_size": described.context_window_size,
        "tokenizer_size": described.architecture.vocab_size,
    }


def _sampling(generation: Mapping[str, Any], source: Path) -> SamplingDefaults:
    stated = {key: generation[key] for key in SamplingDefaults.model_fields if generation.get(key) not in (None, -1)}
    return parse(SamplingDefaults, stated, source)


def _format(checkpoint: Checkpoint, output: Path, quantization: str | None, embedding_bits: int | None) -> WeightFormat:
    """That of the weights in `output`, unless the flags ask for another."""
    try:
        stored = StoredWeights(output).format
    except LlmcError:
        return checkpoint.format(quantization, embedding_bits)
    same_embedding = embedding_bits in (None, stored.embedding_bits)
    if same_embedding and (quantization is None or describes(quantization, stored)):
        return stored
    asked = checkpoint.format(quantization or stored.name, embedding_bits)
    if same_embedding and (stored.name, stored.dtype) == (asked.name, asked.dtype):
        return stored
    log.warning(
        f"Note: {output / WEIGHTS_FILE} is {stored.name}, not as this config says. "
        "Run `llmc convert_weight` with the same flags before serving."
    )
    return asked
