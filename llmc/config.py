"""`llmc-config.json`: everything about a model but its weights, tokenizer and chat template."""

from pathlib import Path
from typing import Any, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from llmc import format_1
from llmc.architecture import Architecture
from llmc.errors import LlmcError
from llmc.files import Frozen, parse, read_json, replacing
from llmc.pooling import Pooling
from llmc.vision import Vision
from llmc.weight_format import WeightFormat

CONFIG_FILE = "llmc-config.json"
MLC_CONFIG = "mlc-chat-config.json"  # what MLC-LLM's folders have in its place
TOKENIZER_FILE = "tokenizer.json"
TEMPLATE_FILE = "chat_template.jinja"  # absent when the model has no chat template
CONFIG_VERSION = 2


class SamplingDefaults(Frozen):
    """What a request gets for the fields it leaves out."""

    temperature: float = Field(default=1.0, ge=0)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: NonNegativeInt = 0
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, gt=0)


class ModelConfig(Frozen):
    format_version: int = CONFIG_VERSION
    model_type: str
    architecture: Architecture
    quantization: WeightFormat
    context_window_size: PositiveInt
    prefill_chunk_size: PositiveInt = 2048  # the most tokens in one step
    max_batch_size: PositiveInt = 128  # the most sequences in one step
    tensor_parallel_shards: int = Field(default=1, ge=1, le=8)

    tokenizer_size: PositiveInt  # ids from here to vocab_size are padding, and never sampled
    stop_token_ids: tuple[NonNegativeInt, ...] = ()
    stop_strings: tuple[str, ...] = ()  # the chat template's stops that are not single tokens
    conv_template: str | None = None  # only a record of the named template that was written to TEMPLATE_FILE
    template_tokens: dict[str, str] = Field(default_factory=dict)  # bos_token and the like, for the chat template
    sampling: SamplingDefaults = SamplingDefaults()
    vision_left_out: bool = False  # the checkpoint has a vision tower, and only its text model was converted
    vision: Vision | None = None  # not written for a text model
    pooling: Pooling | None = None  # likewise for a model that generates

    @model_serializer(mode="wrap")
    def _fields(self, usual: SerializerFunctionWrapHandler) -> dict[str, Any]:
        optional = ("vision_left_out", "vision", "pooling")
        return {key: value for key, value in usual(self).items() if key not in optional or value}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.architecture.bidirectional and not self.pooling:
            raise ValueError("an encoder needs pooling")
        if 0 < (positions := self.architecture.learned_positions) < self.context_window_size:
            raise ValueError(f"context_window_size is {self.context_window_size}; the model has {positions} positions")
        if (stop := max(self.stop_token_ids, default=0)) >= (size := self.architecture.vocab_size):
            raise ValueError(f"stop_token_ids has {stop}, and the vocabulary's ids are 0 to {size - 1}")
        if self.tokenizer_size > size:
            raise ValueError(f"tokenizer_size is {self.tokenizer_size}, more than the vocabulary's {size}")
        for rope in (attention.rope for attention in self.architecture.attentions):
            if rope and 0 < rope.longest_context < self.context_window_size:
                raise ValueError(
                    f"context_window_size is {self.context_window_size}, and these RoPE frequencies are the model's "
                    f"only up to {rope.longest_context} tokens; `llmc gen_config --context-window-size` chooses them"
                )
        return self

    @property
    def whole_prompts(self) -> bool:
        """Whether a text must go through the model in one step, since its result needs more than the last token."""
        return self.pooling is not None and (self.pooling.mode != "last" or self.architecture.bidirectional)

    @classmethod
    def load(cls, path: Path) -> Self:
        """`path` is the file or its folder."""
        file = path / CONFIG_FILE if path.is_dir() else path
        if not file.exists():
            raise LlmcError(f"{file} is missing. Run `llmc gen_config MODEL --quantization SCHEME -o FOLDER` first.")
        fields = read_json(file)
        version = fields.get("format_version")
        if not isinstance(version, int | float):
            fault = (
                "it has no format_version" if version is None else f"its format_version, {version!r:.20}, is no number"
            )
            raise LlmcError(f"{file} is not an llmc config: {fault}. Run `llmc gen_config` first.")
        if version > CONFIG_VERSION:
            raise LlmcError(f"{file} has format {version}; this llmc reads {CONFIG_VERSION}. Upgrade llmc.")
        if version <= 1:
            fields = format_1.upgrade(fields, file) | {"format_version": CONFIG_VERSION}
        return parse(cls, fields, file)

    def save(self, folder: Path) -> None:
        with replacing(folder / CONFIG_FILE) as partial:
            partial.write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")
