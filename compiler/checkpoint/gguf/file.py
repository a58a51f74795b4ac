"""A GGUF file's keys and tensors. Every count is checked against the file's size before anything is made of it.

The gguf package's own reader makes several arrays for each token, which costs seconds and hundreds of megabytes.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from llmc.compiler.checkpoint.source import Source
from llmc.errors import LlmcError
from llmc.gguf_names import MAGIC
from llmc.quantization.ggml import BLOCK_TYPES

FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # struct's codes, by value type
_STRING, _ARRAY = 8, 9
# Far more than any model has.
_MOST_ENTRIES, _MOST_ITEMS, _MOST_HEADER_BYTES = 1 << 16, 1 << 21, 128 << 20
_TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}


class Entry(NamedTuple):
    """Where a tensor is, or some of its rows."""

    path: Path
    offset: int
    type: str
    shape: tuple[int, ...]  # outermost first

    @property
    def row_bytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[self.type]]
        return int(self.shape[-1] // weights * size)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    def part(self, start: int, count: int) -> "Entry":
        """Along the first of several axes."""
        offset = self.offset + start * (self.nbytes // self.shape[0])
        return self._replace(offset=offset, shape=(count, *self.shape[1:]))

    def octets(self) -> np.ndarray:
        return np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset).reshape(-1, self.row_bytes)


class _Header:
    def __init__(self, path: Path, data: mmap.mmap | bytes) -> None:
        self._path, self._data, self._at = path, data, len(MAGIC)
        if data[: len(MAGIC)] != MAGIC[: len(data)]:
            raise LlmcError(f"{path} is not a GGUF file. Download it again.")
        if (version := self._number("I")) not in (2, 3):
            kind = "big-endian" if version >> 24 in (2, 3) else f"version {version} of"
            raise LlmcError(f"{path} is {kind} GGUF, and llmc reads little-endian files of versions 2 and 3.")
        tensors, keys = self._count("tensors", _MOST_ENTRIES), self._count("keys", _MOST_ENTRIES)
        self._items_left = 4 * _MOST_ITEMS
        self.values = {self._text(): self._value(self._number("I")) for _ in range(keys)}
        listed = [self._tensor() for _ in range(tensors)]
        alignment = self.values.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            self._damaged(f"its alignment is {alignment!r:.40}")
        start = self._at + -self._at % alignment
        self.tensors = {name: entry._replace(offset=start + entry.offset) for name, entry in listed}
        if len(self.tensors) < tensors:
            self._damaged("two tensors have one name")
        needed = max((entry.offset + entry.nbytes for entry in self.tensors.values()), default=0)
        if needed > len(data):
            sizes = f"it has {len(data):,} bytes, and its tensors claim {needed:,}"
            raise LlmcError(f"{path} is cut short or damaged: {sizes}. Download it again.")

    def _damaged(self, how: str) -> NoReturn:
        raise LlmcError(f"{self._path} is damaged: {how}. Download it again.")

    def _take(self, count: int) -> bytes:
        start, self._at = self._at, self._at + count
        if self._at > _MOST_HEADER_BYTES:
            self._damaged(f"its header claims {self._at:,} bytes")
        if self._at > len(self._data):
            raise LlmcError(
                f"{self._path} is cut short, within its header ({len(self._data):,} bytes). Download it again."
            )
        return self._data[start : self._at]

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(code)))[0]

    def _count(self, what: str, most: int) -> int:
        if (count := self._number("Q")) > most:
            self._damaged(f"it claims {count:,} {what}")
        return int(count)

    def _text(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._text()
        if kind == _ARRAY:
            kind, count = self._number("I"), self._count("items in a list", min(_MOST_ITEMS, self._items_left))
            self._items_left -= count
            if kind == _STRING:
                return [self._text() for _ in range(count)]
            code = self._code(kind)
            return np.frombuffer(self._take(count * struct.calcsize(code)), np.dtype(code).newbyteorder("<")).tolist()
        value = self._number(code := self._code(kind))
        return float(str(np.float32(value))) if code == "f" else value  # 1e-05, as the config had it

    def _code(self, kind: int) -> str:
        if kind not in _SCALARS:
            self._damaged(f"a value has the type {kind}")
        return _SCALARS[kind]

    def _tensor(self) -> tuple[str, Entry]:
        name, axes = self._text(), self._number("I")
        if not 0 < axes <= 4:
            self._damaged(f"a tensor claims {axes:,} axes")
        shape = struct.unpack(f"<{axes}Q", self._take(8 * axes))[::-1]
        number, offset = self._number("I"), self._number("Q")
        if not (name.isprintable() and len(name) < 256 and all(shape)):
            self._damaged(f"the tensor {name!r:.60} has the shape {list(shape)}")
        if (kind := _TYPE_NAMES.get(number, f"type {number}")) not in BLOCK_TYPES and kind not in FLOAT_TYPES:
            known = ", ".join([*FLOAT_TYPES, *BLOCK_TYPES])
            raise LlmcError(f"{self._path}: llmc does not implement {kind}, which {name} is in. It reads {known}.")
        if shape[-1] % GGML_QUANT_SIZES[GGMLQuantizationType[kind]][0]:
            self._damaged(f"the rows of {name} are not whole blocks of {kind}")
        return name, Entry(self._path, offset, kind, shape)


def _read_header(path: Path) -> _Header:
    try:
        with path.open("rb") as file:
            if not path.stat().st_size:
                return _Header(path, b"")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Header(path, data)
    except OSError as error:
        raise LlmcError(f"cannot read {path}: {error.strerror}.") from error


def read_file(source: Source) -> tuple[dict[str, Any], dict[str, Entry]]:
    """The keys, which the first part of a split set has, and the tensors of all parts."""
    paths = source.gguf_parts()
    first, *others = headers = [_read_header(path) for path in paths]
    tensors = {name: entry for header in headers for name, entry in header.tensors.items()}
    if (count := first.values.get("split.count") or 1) != len(paths):
        raise LlmcError(
            f"{paths[0]} says that the model has {count!r:.20} parts, and its name says {len(paths)}. "
            "Give the parts their own names, which end as in -00001-of-00003.gguf."
        )
    if others and first.values.get("split.tensors.count") != len(tensors):
        raise LlmcError(f"the parts of {paths[0]} are not of one model: tensors are missing. Download them again.")
    return first.values, tensors
