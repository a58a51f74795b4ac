"""A LoRA adapter as a server keeps it: in the terms of the stored weights, unsharded and the same for every device.

For each matrix NAME that it changes, with the ranks of the matrix's modules padded to the largest:

    NAME.a        dtype  [segments, rank, columns]    one A for each of the checkpoint's modules that NAME fuses
    NAME.b        dtype  [rows, rank]                 times the adapter's scale
    NAME.segment  uint8  [rows]                       the A that each row goes by
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401  registers bfloat16 with numpy, for safetensors
import numpy as np
import safetensors
import safetensors.numpy

from llmc.errors import LlmcError
from llmc.files import replacing

ADAPTER_FILE = "adapter.safetensors"


class Factors(NamedTuple):
    a: np.ndarray
    b: np.ndarray
    segment: np.ndarray


def save_adapter(folder: Path, matrices: Mapping[str, Factors]) -> None:
    tensors = {
        f"{name}.{part}": np.ascontiguousarray(array)
        for name, factors in matrices.items()
        for part, array in factors._asdict().items()
    }
    rank = max(factors.b.shape[1] for factors in matrices.values())
    with replacing(folder / ADAPTER_FILE) as partial:
        partial.write_bytes(safetensors.numpy.save(tensors, {"rank": str(rank)}))


def adapter_rank(folder: Path) -> int:
    """The largest of any module."""
    with _open(folder) as file:
        return int(file.metadata()["rank"])


def read_adapter(folder: Path) -> Iterator[tuple[str, Factors]]:
    with _open(folder) as file:
        for name in (key.removesuffix(".a") for key in file.keys() if key.endswith(".a")):  # noqa: SIM118
            yield name, Factors(*(file.get_tensor(f"{name}.{part}") for part in Factors._fields))


def _open(folder: Path) -> safetensors.safe_open:
    try:
        return safetensors.safe_open(folder / ADAPTER_FILE, "np")
    except (safetensors.SafetensorError, OSError) as error:
        raise LlmcError(
            f"{folder / ADAPTER_FILE} is missing or damaged. Remove its folder, and start again."
        ) from error
