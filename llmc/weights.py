"""The stored weights: one safetensors file, unsharded and the same for every device.

A matrix NAME of [rows, columns], rows being outputs, is stored as its MatrixFormat says:

    NAME.weight       dtype   [rows, columns]               when it is not quantized, or else
    NAME.codes        uint8   [rows, padded * bits / 8]     a stream of bits, the lowest first
    NAME.scales       dtype   [rows, groups]                groups = padded / group
    NAME.zeros        dtype   [rows, groups]                if the format has zeros
    NAME.permutation  int32   [columns]                     if it is permuted: column j takes input permutation[j]
    NAME.bias         float32 [rows]                        if the layer has one

where `padded` is the columns rounded up to a multiple of 32. A norm is NAME.weight, which multiplies as it is,
and for a layer norm NAME.bias, both float32.

llmc/architecture.py lists a decoder's weights. A fused matrix has the rows of its parts in turn: queries, keys and
values in `qkv`, and the gate's before the others in `up`. `down` is never permuted: its order is folded into `up`,
and kept for LoRA adapters as the int32 vector `down.order`.
If the parts differ much in format, those from the Nth on are a matrix of their own, such as `qkv.from2`.

Every tensor of a layer's `experts.up` and `experts.down` has one more axis first, of experts.

A vision encoder's names start with `vision.`. Its layers are named like the decoder's, with any layer scale folded
into `out` and `down`. Around them are `patches` (never quantized), `places` (a float32 vector: each position's
embedding plus the patches' bias, or plus the class token), `norm`, `projector_norm`, `projector_up` and `projector`.
"""

import hashlib
import json
import math
import mmap
import operator
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self

import ml_dtypes
import numpy as np

from llmc import format_1
from llmc.errors import LlmcError
from llmc.files import parse
from llmc.weight_format import WeightFormat

WEIGHTS_FILE = "weights.safetensors"
WEIGHTS_VERSION = 2
_DIGEST_BLOCK = 64 << 20  # bytes
DTYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("float32"),
    "F16": np.dtype("float16"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "U8": np.dtype("uint8"),
    "I32": np.dtype("int32"),
}


def header_metadata(format: WeightFormat, has_experts: bool, checksums: Mapping[str, int]) -> dict[str, str]:
    """What a weights file says of itself. Its length does not depend on the checksums' values."""
    old = None if has_experts else format_1.header_for(format)
    version, text = (1, old) if old else (WEIGHTS_VERSION, format.model_dump_json())
    sums = " ".join(f"{checksums[name]:08x}" for name in sorted(checksums))
    return {"llmc_format_version": str(version), "llmc_weight_format": text, "llmc_crc32": sums}


class Entry(NamedTuple):
    dtype: str  # a key of DTYPES
    shape: tuple[int, ...]
    extent: range  # of its bytes in the file

    @classmethod
    def read(cls, fields: Mapping[str, Any], data_start: int) -> Self:
        """Raises ValueError, KeyError or TypeError if the fields do not describe a tensor."""
        shape, (start, end) = tuple(map(operator.index, fields["shape"])), fields["data_offsets"]
        if min((start, *shape)) < 0 or end - start != DTYPES[fields["dtype"]].itemsize * math.prod(shape):
            raise ValueError("its shape and its offsets disagree")
        return cls(fields["dtype"], shape, range(data_start + start, data_start + end))


class StoredWeights:
    """A mapped weights file.

    Its safetensors metadata holds `llmc_format_version`, `llmc_weight_format` and, unless llmc 0.1 wrote it,
    `llmc_crc32`: the CRC-32 of each tensor's bytes, in the order of their names.
    """

    def __init__(self, folder: Path, handle: Path | None = None) -> None:
        """`handle` is another way to the file, which outlasts its name."""
        self.path = folder / WEIGHTS_FILE
        self.handle = handle or self.path
        again = "Run `llmc convert_weight` again."
        try:
            with self.handle.open("rb") as file:
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self._modified = os.fstat(file.fileno()).st_mtime_ns
            self._start = 8 + int.from_bytes(self._map[:8], "little")
            header = json.loads(self._map[8 : min(self._start, 100 << 20)])
            metadata = header.pop("__metadata__")
            version = int(metadata["llmc_format_version"])
            if version > WEIGHTS_VERSION:
                raise LlmcError(f"{self.path} has format {version}; this llmc reads {WEIGHTS_VERSION}. Upgrade llmc.")
            fields = {"quantization": json.loads(metadata["llmc_weight_format"])}
            fields = format_1.upgrade(fields, self.path) if version == 1 else fields
            self.format = parse(WeightFormat, fields["quantization"], self.path)
            self.entries = {name: Entry.read(entry, self._start) for name, entry in header.items()}
            sums = [int(one, 16) for one in metadata.get("llmc_crc32", "").split()]
            self.checksums = dict(zip(sorted(self.entries), sums, strict=bool(sums)))
            size = max(entry.extent.stop for entry in self.entries.values())
        except FileNotFoundError as error:
            raise LlmcError(f"{self.path} is missing. Run `llmc convert_weight MODEL -o {folder}` first.") from error
        except OSError as error:
            raise LlmcError(f"cannot read {self.path}: {error.strerror}.") from error
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise LlmcError(f"{self.path} is not a weights file that llmc wrote. {again}") from error
        if len(self._map) < size:
            raise LlmcError(f"{self.path} is cut short: {len(self._map):,} of {size:,} bytes. {again}")

    @property
    def has_head(self) -> bool:
        return "head.weight" in self or "head.codes" in self

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def __getitem__(self, name: str) -> np.ndarray:
        """A read-only view of the file; only the parts that are indexed get read."""
        if name not in self.entries:
            raise LlmcError(f"{self.path} has no tensor {name}. Convert the checkpoint that the config came from.")
        dtype, shape, extent = self.entries[name]
        return np.frombuffer(self._map, DTYPES[dtype], math.prod(shape), extent.start).reshape(shape)

    @property
    def stamp(self) -> str:
        """Changes if other weights are written over these. It reads only the header."""
        return self.digest() if self.checksums else f"{len(self._map)} {self._modified}"

    def digest(self) -> str:
        """Of every byte of every tensor. Without checksums to go by, it reads the whole file, on several threads."""
        view = memoryview(self._map)
        if self.checksums:
            return hashlib.sha256(view[: self._start]).hexdigest()

        def of_block(start: int) -> bytes:
            return hashlib.sha256(view[start : start + _DIGEST_BLOCK]).digest()

        with ThreadPoolExecutor() as threads:
            blocks = b"".join(threads.map(of_block, range(self._start, len(view), _DIGEST_BLOCK)))
        self.release()
        return hashlib.sha256(blocks).hexdigest()

    def release(self) -> None:
        """Drop the pages read so far from this process's memory. Views stay valid."""
        self._map.madvise(mmap.MADV_DONTNEED)
