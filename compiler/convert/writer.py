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
    """Yield a function that writes a tensor, or the next expert's slice of it.

    The file takes its place once every tensor is written, and not before.
    """
    codes = {dtype: code for code, dtype in DTYPES.items()}
    has_experts = any(len(shape) == 3 for _, shape in tensors.values())
    entries: dict[str, object] = {"__metadata__": header_metadata(format, has_experts)}
    pending, end = {}, 0
    # safetensors allows no gaps, so the widest types go first to keep every tensor aligned.
    for name, (dtype, shape) in sorted(tensors.items(), key=lambda item: -item[1][0].itemsize):
        start, end = end, end + dtype.itemsize * math.prod(shape)
        pending[name] = start, end  # the bytes that are still to be written
        entries[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": pending[name]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-(8 + len(header)) % 64)

    with replacing(folder / WEIGHTS_FILE) as partial, partial.open("wb") as file:

        def write(name: str, array: np.ndarray) -> None:
            (dtype, shape), (start, end) = tensors[name], pending.pop(name)
            assert array.dtype == dtype and array.shape in (shape, shape[1:]), f"{name} is {array.dtype} {array.shape}"
            if start + array.nbytes != end:
                pending[name] = start + array.nbytes, end
            file.seek(8 + len(header) + start)
            file.write(np.ascontiguousarray(array).view(np.uint8).data)

        file.write(len(header).to_bytes(8, "little") + header)
        yield write
        assert not pending, f"never written: {list(pending)}"
