"""A handle on one engine process and its workers. It imports little, so that the process can be started early."""

import contextlib
import os
import signal
import socket
import time
from typing import Protocol

from llmc.runtime.system.children import start_module
from llmc.runtime.system.process_table import describe_code, read_group, read_state

ENGINE_MODULE = "llmc.runtime.engine.main"


class EngineHandle(Protocol):
    """What the supervisor needs of an engine: a socket that speaks messages/channel.py, and control of its life."""

    socket: socket.socket
    pid: int
    worker_pids: list[int] | None  # of ranks 1 and up; the supervisor sets them when the engine is ready

    def restarted(self) -> "EngineHandle":
        """Start another engine like this one, which has ended. Raises OSError if that cannot be done."""

    def kill(self, grace: float = 0) -> str:
        """End the engine and its workers, once it has had `grace` seconds to exit. Returns how it ended."""

    def find_stopped(self) -> str | None:
        """Name a rank that a signal or a debugger has stopped, if there is one."""

    def ticks(self) -> int | None:
        """The CPU time that all its ranks have used, in clock ticks, if known."""


class EngineProcess:
    """An engine in a child process. Create it from a long-lived thread: the kernel kills it when that thread ends."""

    def __init__(self, module: str = ENGINE_MODULE) -> None:
        self.module = module
        self.worker_pids: list[int] | None = None
        self.socket, theirs = socket.socketpair()
        with theirs:
            self._popen = start_module(
                module,
                (theirs.fileno(), os.getpid()),
                {"OPENBLAS_NUM_THREADS": "1"},  # numpy's BLAS is unused, and its threads would only take up memory
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C does not reach it, and one signal ends it with all its workers
            )
        self.pid = self._popen.pid

    def restarted(self) -> "EngineProcess":
        return EngineProcess(self.module)

    def kill(self, grace: float = 0) -> str:
        if self._popen.returncode is None:
            # It stays unreaped until the group is signalled, so that the group's id cannot have been reused.
            deadline = time.monotonic() + grace
            while time.monotonic() < deadline and not os.waitid(
                os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT
            ):
                time.sleep(0.01)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        return describe_code(self._popen.wait())

    def find_stopped(self) -> str | None:
        workers = self.worker_pids
        if workers is None:  # still loading; they are started in order of rank
            workers = sorted(state.pid for state in read_group(self.pid) if state.pid != self.pid)
        for rank, pid in enumerate([self.pid, *workers]):
            if (state := read_state(pid)) and state.stopped:
                return f"rank {rank} (pid {pid}) is stopped"
        return None

    def ticks(self) -> int | None:
        states = read_group(self.pid)
        return sum(state.ticks for state in states) if states else None
