"""Writes a weights file one tensor at a time, which safetensors' own writer cannot."""

import contextlib
import json
import math
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from llmc.compiler.weight_layout import Layout
from llmc.files import replacing
from llmc.weight_format import WeightFormat
from llmc.weights import DTYPES, WEIGHTS_FILE, header_metadata


@contextlib.contextmanager
def writing_weights(folder: Path, tensors: Layout, format: WeightFormat) -> Iterator[Callable[[str, np.ndarray], None]]:
    """Yield a function that writes a tensor, or the next expert's slice of it.

    The file takes its place once every tensor is written, and not before.
    """
    codes = {dtype: code for code, dtype in DTYPES.items()}
    has_experts = any(len(shape) == 3 for _, shape in tensors.values())
    entries: dict[str, object] = {}
    pending, checksums, end = {}, dict.fromkeys(tensors, 0), 0
    # safetensors allows no gaps, so the widest types go first to keep every tensor aligned.
    for name, (dtype, shape) in sorted(tensors.items(), key=lambda item: -item[1][0].itemsize):
        start, end = end, end + dtype.itemsize * math.prod(shape)
        pending[name] = start, end  # the bytes that are still to be written
        entries[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": pending[name]}

    def header() -> bytes:
        fields = {"__metadata__": header_metadata(format, has_experts, checksums)} | entries
        text = json.dumps(fields, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % 64)
        return len(text).to_bytes(8, "little") + text

    data_start = len(header())
    with replacing(folder / WEIGHTS_FILE) as partial, partial.open("wb") as file:

        def write(name: str, array: np.ndarray) -> None:
            (dtype, shape), (start, end) = tensors[name], pending.pop(name)
            assert array.dtype == dtype and array.shape in (shape, shape[1:]), f"{name} is {array.dtype} {array.shape}"
            if start + array.nbytes != end:
                pending[name] = start + array.nbytes, end
            data = np.ascontiguousarray(array).view(np.uint8).data
            checksums[name] = zlib.crc32(data, checksums[name])
            file.seek(data_start + start)
            file.write(data)

        yield write
        assert not pending, f"never written: {list(pending)}"
        file.seek(0)
        file.write(header())
