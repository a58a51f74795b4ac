"""Checks stored tensors for damage on other threads, while the loader reads them."""

import contextlib
import mmap
import os
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from llmc.errors import LlmcError
from llmc.runtime.deploy.deployment import Compiled
from llmc.runtime.deploy.weight_sources import RandomWeights, Source
from llmc.weights import StoredWeights

THREADS = 4  # each does about 2 GB/s, so together they outrun the loader
BLOCK_BYTES = 1 << 20  # stays in a core's cache between being read and being summed
EXPONENT_BITS = {"F32": 0x7F800000, "F16": 0x7C00, "BF16": 0x7F80}


@contextlib.contextmanager
def open_weights(compiled: Compiled, random: bool, place: int, places: int) -> Iterator[Source]:
    """Raises at the block's end if a tensor is damaged. A host's `places` ranks each check a share of the file."""
    if random:
        yield RandomWeights(compiled.metadata)
        return
    weights = compiled.stored_weights()
    with weights.handle.open("rb") as file, ThreadPoolExecutor(THREADS, "checksum") as threads:
        source = CheckedWeights(weights, _share(weights, place, places), file.fileno(), threads)
        yield source
        source.finish()


def _share(weights: StoredWeights, place: int, places: int) -> set[str]:
    """Each tensor goes to the rank that has the fewest bytes so far."""
    loads, names = [0] * places, set()
    for name, entry in weights.entries.items():
        least = loads.index(min(loads))
        loads[least] += len(entry.extent)
        if least == place:
            names.add(name)
    return names


class CheckedWeights:
    """A tensor's check starts when the loader asks for it, so that the disk is read once."""

    def __init__(self, weights: StoredWeights, names: set[str], descriptor: int, threads: ThreadPoolExecutor) -> None:
        self._weights, self._unchecked, self._descriptor, self._threads = weights, names, descriptor, threads
        self._checks: list[Future[None]] = []
        self.release = weights.release

    def __getitem__(self, name: str) -> np.ndarray:
        if name in self._unchecked:
            self._unchecked.remove(name)
            self._checks.append(self._threads.submit(self._check, name))
        return self._weights[name]

    def finish(self) -> None:
        for name in sorted(self._unchecked):
            self._check(name)
        for check in self._checks:
            check.result()

    def _check(self, name: str) -> None:
        """A file from before there were checksums can still be searched for NaN and infinity."""
        entry, checksums = self._weights.entries[name], self._weights.checksums
        if checksums:
            found = 0
            for block in self._blocks(entry.extent):
                found = zlib.crc32(block.data, found)
            fault = found != checksums[name] and "does not match its checksum"
        elif exponent := EXPONENT_BITS.get(entry.dtype):
            words = "u4" if entry.dtype == "F32" else "u2"
            largest = ((block.view(words) & exponent).max() for block in self._blocks(entry.extent))
            fault = exponent in largest and "holds NaN or infinity"
        else:
            return
        if fault:
            raise LlmcError(
                f"{self._weights.path} is damaged: {name} {fault}. Copy it again, or run `llmc convert_weight` again."
            )

    def _blocks(self, extent: range) -> Iterator[np.ndarray]:
        """Read and not mapped, so that they never add to this process's memory."""
        buffer = np.frombuffer(mmap.mmap(-1, min(BLOCK_BYTES, len(extent) or 1)), np.uint8)
        for start in extent[::BLOCK_BYTES]:
            block = buffer[: extent.stop - start]
            os.preadv(self._descriptor, [block.data], start)
            yield block
