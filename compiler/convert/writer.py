"""Writes a weights file one tensor at a time, which safetensors' own writer cannot."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from llmc.compiler.weight_layout import Layout
from llmc.files import replacing
from llmc.weight_format import WeightFormat
from llmc.weights import DTYPES, WEIGHTS_FILE, header_metadata


@contextlib.contextmanager
def writing_weights(folder: Path, tensors: Layout, format: WeightFormat) -> Iterator[Callable[[str, np.ndarray], None]]:
    """Yield a function that writes a tensor. The file takes its place once every tensor is written, and not before."""
    codes = {dtype: code for code, dtype in DTYPES.items()}
    entries: dict[str, object] = {"__metadata__": header_metadata(format)}
    pending, end = {}, 0
    # safetensors allows no gaps, so the widest types go first to keep every tensor aligned.
    for name, (dtype, shape) in sorted(tensors.items(), key=lambda item: -item[1][0].itemsize):
        pending[name], end = end, end + dtype.itemsize * math.prod(shape)
        entries[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": (pending[name], end)}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-(8 + len(header)) % 64)

    with replacing(folder / WEIGHTS_FILE) as partial, partial.open("wb") as file:

        def write(name: str, array: np.ndarray) -> None:
            assert (array.dtype, array.shape) == tensors[name], f"{name} is {array.dtype} {array.shape}"
            file.seek(8 + len(header) + pending.pop(name))
            file.write(np.ascontiguousarray(array).view(np.uint8).data)

        file.write(len(header).to_bytes(8, "little") + header)
        yield write
        assert not pending, f"never written: {list(pending)}"
