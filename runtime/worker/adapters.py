"""A rank's slots for LoRA adapters. LORA in compiler/kernels/signatures.py has their layout."""

import numpy as np

from llmc.abi import COLUMN_TILE, LORA_LINE, LORA_RANKS, LORA_ROWS, STRIP_ROWS
from llmc.adapters import Factors
from llmc.errors import LlmcError
from llmc.metadata import PADDING, LoraLayout, round_up, split_length
from llmc.runtime.worker.library import Library
from llmc.runtime.worker.loader import stored_indices


def lay_out(factors: Factors, rows: np.ndarray, columns: np.ndarray, segments: int, rank: int, device: str) -> bytes:
    """One matrix's block. `rows` and `columns` have the stored index for each place, or PADDING."""
    own_segments, own_rank, _ = factors.a.shape
    by_place = np.where(rows == PADDING, 0, factors.segment[rows]).reshape(-1, LORA_ROWS)
    mixed = (by_place != by_place[:, :1]) & (rows != PADDING).reshape(by_place.shape)
    if own_segments > segments or mixed.any():
        raise LlmcError("this model fuses its matrices in a way that leaves no room for an adapter. Merge it instead.")
    a, b = np.zeros((segments, rank, len(columns)), factors.a.dtype), np.zeros((len(rows), rank), factors.b.dtype)
    a[:own_segments, :own_rank], b[:, :own_rank] = factors.a.take(columns, -1), factors.b[rows]
    a[..., columns == PADDING], b[rows == PADDING] = 0, 0
    if device == "cpu":
        b = b.reshape(-1, STRIP_ROWS, rank).swapaxes(1, 2)
    else:
        b = b.reshape(len(rows), -1, LORA_RANKS).swapaxes(0, 1)
    return a.tobytes() + b.copy().tobytes() + by_place[:, 0].astype(np.uint8).tobytes()


class AdapterSlots:
    def __init__(self, library: Library, layout: LoraLayout, slots: int, rank: int) -> None:
        self._library, self._layout, self._rank = library, layout, rank
        self._matrices = {parameter.name: parameter for parameter in library.metadata.parameters}
        self._memory = library.allocate(slots * layout.slot_bytes, False)
        self.weights = library.part(self._memory, 0, (slots, layout.slot_bytes // LORA_LINE, LORA_LINE), "uint8")

    def write(self, slot: int, number: int, a: bytes, b: bytes, segment: bytes) -> None:
        """The Factors of one of the layout's matrices. Without any, the adapter leaves that matrix as it is."""
        library, layout, place = self._library, self._layout, self._layout.matrices[number]
        block, size = b"", place.lines * LORA_LINE
        if segment:
            matrix, dtype = self._matrices[place.name], library.metadata.dtype
            stored_b = np.frombuffer(b, dtype).reshape(len(segment), -1)
            stored_a = np.frombuffer(a, dtype).reshape(-1, stored_b.shape[1], matrix.stored_shape[1])
            own_rows, own_columns = (split[self._rank % len(split)] for split in (matrix.rows, place.inputs))
            rows = stored_indices(own_rows, round_up(split_length(matrix.rows), STRIP_ROWS), matrix.gated)
            columns = stored_indices(own_columns, round_up(split_length(place.inputs), COLUMN_TILE))
            factors = Factors(stored_a, stored_b, np.frombuffer(segment, np.uint8))
            block = lay_out(factors, rows, columns, place.segments, layout.rank, library.metadata.target.device)
        to = library.part(self._memory, slot * layout.slot_bytes + place.line * LORA_LINE, (size,), "uint8")
        library.write(np.frombuffer(bytearray(block).ljust(size, b"\0"), np.uint8), to)
        library.finish()  # kernels read weights without waiting for the copies before them
