"""Starting llmc's own modules as child processes."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping
from typing import Any

_PR_SET_PDEATHSIG = 1


def start_module(
    module: str, arguments: Iterable[object], env: Mapping[str, str] | None = None, **options: Any
) -> "subprocess.Popen[bytes]":
    """The child imports from where we do, and from nowhere else. `env` is added to ours."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), **(env or {})}
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, **options)


def die_with_parent(parent: int) -> None:
    """From now on this process ends when its parent does, however that ends, and not on the signals before."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # works even if this process is hung or stopped
    if os.getppid() != parent:
        sys.exit(1)
    for number in (signal.SIGINT, signal.SIGTERM):  # these reach the whole group, and a server drains first
        signal.signal(number, signal.SIG_IGN)
