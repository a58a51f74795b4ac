"""A handle on one engine process and its workers. Light to import, so that the process can be started first."""

import contextlib
import os
import signal
import socket
import time

from llmc.runtime.system.children import start_module
from llmc.runtime.system.process_table import describe_code, read_group, read_state

ENGINE_MODULE = "llmc.runtime.engine.main"


class EngineProcess:
    """It is killed when the thread that made it ends, and its workers follow: make it from one that lasts."""

    def __init__(self, module: str = ENGINE_MODULE) -> None:
        self.module = module
        self.worker_pids: list[int] | None = None  # known once it is ready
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

    def kill(self, grace: float = 0) -> str:
        """End every process of the group, once the engine has had `grace` seconds to exit. Says how it ended."""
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
        """Name a process that a signal or a debugger has stopped, if there is one."""
        workers = self.worker_pids
        if workers is None:  # still loading; they are started in order of rank
            workers = sorted(state.pid for state in read_group(self.pid) if state.pid != self.pid)
        for rank, pid in enumerate([self.pid, *workers]):
            if (state := read_state(pid)) and state.stopped:
                return f"rank {rank} (pid {pid}) is stopped"
        return None

    def ticks(self) -> int | None:
        """Processor time that the group has used, if known."""
        states = read_group(self.pid)
        return sum(state.ticks for state in states) if states else None
