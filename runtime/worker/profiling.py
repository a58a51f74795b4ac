"""A rank's measurements for `llmc bench`: time by kernel, and the memory's bandwidth."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from llmc.runtime.worker.library import Library

_PROBE_BYTES = 512 << 20  # several times any cache


class KernelClock:
    """Waits for the device around each kernel that the VM calls, so on a GPU every time includes a launch."""

    def __init__(self, library: Library) -> None:
        self._library, self._began = library, 0.0
        self.seconds: Counter[str] = Counter()

    def __call__(self, _function: Any, name: str, before: bool, _result: Any, *arguments: Any) -> None:
        if not name.startswith("llmc_") or name == "llmc_view":
            return
        self._library.finish()
        if before:
            self._began = time.perf_counter()
            return
        elapsed, name = time.perf_counter() - self._began, name.removeprefix("llmc_")
        if name == "linear":
            name = f"linear {arguments[0].shape[1]} to {arguments[-1].shape[1]}"
        self.seconds[name] += elapsed  # type: ignore[assignment]


def bandwidth(library: Library, threads: int) -> float:
    """Bytes a second at best: a copy's reads and writes on a GPU, all threads' reads on a CPU."""
    if library.metadata.target.device == "cuda":
        source, target = library.allocate(_PROBE_BYTES, False), library.allocate(_PROBE_BYTES, False)
        moved = 16 * _PROBE_BYTES

        def work() -> None:
            for _ in range(8):
                library.copy(source, target, _PROBE_BYTES)
            library.finish()
    else:
        parts, moved = np.array_split(np.ones(_PROBE_BYTES // 4, np.int32), threads), _PROBE_BYTES

        def work() -> None:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(np.max, parts))

    def seconds() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return moved / min(seconds() for _ in range(7))
