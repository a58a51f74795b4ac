"""What pytest-xdist's workers need in order to share a machine. A serial run is left as it is."""

import contextlib
import fcntl
import os
from collections.abc import Iterator

IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ


@contextlib.contextmanager
def turn_to_compile() -> Iterator[None]:
    """Workers that need the same kernels would each compile them. One does, on every core, and the others wait."""
    with open(__file__) as lock:
        if IS_WORKER:
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
