"""Converted Medusa heads: `llmc-heads.json`, beside a weights file in the format of llmc/weights.py.

Head H has the matrices `heads.H.blocks.N`, with biases, and `heads.H.projection`. Each block adds
silu(block(x)) to x, which starts as the model's last hidden state after its norm.
"""

from pathlib import Path
from typing import Self

from pydantic import Field, NonNegativeInt, PositiveInt

from llmc import format_1
from llmc.errors import LlmcError
from llmc.files import Frozen, parse, read_json, replacing
from llmc.weight_format import WeightFormat
from llmc.weight_specs import Extent, WeightSpec

HEADS_FILE = "llmc-heads.json"
HEADS_VERSION = 2
MODEL_TYPE = "medusa"
PUBLISHED_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt")


class HeadsConfig(Frozen):
    format_version: int = HEADS_VERSION
    heads: PositiveInt
    layers: NonNegativeInt
    hidden_size: int = Field(gt=0, multiple_of=8)
    vocab_size: PositiveInt
    quantization: WeightFormat
    tensor_parallel_shards: int = Field(default=1, ge=1, le=8)

    @classmethod
    def find(cls, path: Path) -> Self | None:
        """`path` is the file or its folder. None if it is something else."""
        file = path if path.name == HEADS_FILE else path / HEADS_FILE
        if not file.is_file():
            return None
        fields = read_json(file)
        if isinstance(version := fields.get("format_version", 1), int) and version > HEADS_VERSION:
            raise LlmcError(f"{file} has format {version}; this llmc reads {HEADS_VERSION}. Upgrade llmc.")
        if version in (0, 1):
            fields = format_1.upgrade(fields, file) | {"format_version": HEADS_VERSION}
        return parse(cls, fields, file)

    def weights(self, head: int) -> list[WeightSpec]:
        hidden, prefix = Extent(self.hidden_size), f"heads.{head}."
        blocks = [WeightSpec(f"blocks.{layer}", (hidden,), hidden, True, prefix=prefix) for layer in range(self.layers)]
        return [*blocks, WeightSpec("projection", (Extent(self.vocab_size, "vocabulary"),), hidden, prefix=prefix)]

    def save(self, folder: Path) -> None:
        with replacing(folder / HEADS_FILE) as partial:
            partial.write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")
