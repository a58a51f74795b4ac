"""What a model that embeds or reranks makes of its hidden states, in place of logits.

The library pools them into one vector for each text. The projections are small, so the API process applies them. The
weights file has them in float32, as `projections.N.weight` [outputs, inputs] and `projections.N.bias`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from llmc.files import Frozen

MODULES_FILE = "modules.json"  # sentence-transformers'
ENCODER_TYPES = ("bert", "roberta", "xlm-roberta", "camembert")
PoolingMode = Literal["first", "last", "mean", "max"]


class Projection(Frozen):
    outputs: PositiveInt
    bias: bool = False
    tanh: bool = False


class InputTemplate(Frozen):
    """Texts go through the chat template: as a `user` message, or as a `query` and a `document`."""

    in_parts: bool = False  # a message's content is a list of parts, not a string
    variables: dict[str, Any] = Field(default_factory=dict)


class Pooling(Frozen):
    task: Literal["embed", "rerank"]
    mode: PoolingMode
    projections: tuple[Projection, ...] = ()
    dimensions: PositiveInt | None = None  # of an embedding, unless a request says otherwise; None is all
    normalized: bool = False  # an embedding has length 1
    sigmoid: bool = False  # a score goes through it

    prompts: dict[str, str] = Field(default_factory=dict)  # what may be put before a text or a query, by name
    default_prompt: str | None = None  # a name
    pools_prompt: bool = True  # otherwise the prompt's tokens are read, but left out of the pooling
    template: InputTemplate | None = None
    types_tokens: bool = True  # a pair's second text has token type 1, if the model has that type
    padding_token: NonNegativeInt | None = None  # the mode `last` passes over it


def is_classifier(config: Mapping[str, Any]) -> bool:
    return "ForSequenceClassification" in str(config.get("architectures"))


def pools(config: Mapping[str, Any], folder: Path) -> bool:
    """Whether a checkpoint, with this config.json, embeds or reranks."""
    return config.get("model_type") in ENCODER_TYPES or is_classifier(config) or (folder / MODULES_FILE).exists()


def default_scheme(model_type: object) -> str:
    """Rounding moves an embedding far more than it moves a choice of token. Encoders are small, and feel it most."""
    return "q0f16" if model_type in ENCODER_TYPES else "q8f16_1"
