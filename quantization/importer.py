"""What the readers of already quantized checkpoints have in common."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from llmc.abi import GROUP
from llmc.quantization.quantized import Quantized, group_count, unpack_codes
from llmc.weight_format import FLOAT, MatrixFormat, WeightFormat

CONFIG_KEYS = ("quantization_config", "compression_config")  # of config.json, that say how a checkpoint is packed
# Where older packers put their settings, and the method that each file implies.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


class Tensor(NamedTuple):
    """A tensor in a checkpoint, not yet read."""

    shape: tuple[int, ...]
    read: Callable[[], Any]  # gives an array, or a Quantized if it has a quantized format
    format: MatrixFormat = FLOAT
    dtype: str = ""  # as safetensors names it, if it is in such a file


Parts = Mapping[str, Tensor]  # one module's tensors, by the last part of their names


class Importer(Protocol):
    """Reads one maker's packing of a matrix."""

    @property
    def format(self) -> WeightFormat:
        """As far as the config tells it."""

    @property
    def codes_name(self) -> str:
        """The tensor that marks a module as packed."""

    @property
    def optional(self) -> tuple[str, ...]:
        """Tensors that a packed module may have besides those in `shapes`."""

    def shapes(self, rows: int, columns: int, table: bool) -> dict[str, tuple[int, ...]]:
        """The tensors that a packed [rows, columns] must have. `table` is true for the embedding."""

    def permutation(self, parts: Parts) -> np.ndarray | None:
        """The order of inputs that makes each group's columns neighbours, if they are not already."""

    def has_zeros(self, parts: Parts) -> bool:
        """Whether any zero is other than the middle code."""

    def read(self, parts: Parts, rows: int, columns: int, table: bool) -> Quantized: ...


def unpack(words: np.ndarray, bits: int) -> np.ndarray:
    """32-bit words [rows, n] to uint8 [rows, n * 32 / bits], the lowest bits of each word first."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits not in (4, 8):
        return unpack_codes(octets, bits)
    return octets if bits == 8 else np.stack([octets & 15, octets >> 4], axis=-1).reshape(len(words), -1)


def regroup(values: np.ndarray, group_size: int, columns: int, group: int = GROUP) -> np.ndarray:
    """[rows, the checkpoint's groups] to [rows, groups of `group`], by copying each value to the groups it covers."""
    return values[:, (np.arange(group_count(columns, group)) * group).clip(max=columns - 1) // group_size]
