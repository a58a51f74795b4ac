"""One host's ranks, as a disco session. The first is a thread; run as a module, this is one of the others."""

import ctypes
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

from llmc.errors import LlmcError
from llmc.runtime.deploy.deployment import Deployment
from llmc.runtime.system.children import die_with_parent, start_module
from llmc.runtime.system.process_table import describe_code
from llmc.runtime.worker.tvm_runtime import disco, ffi
from llmc.runtime.worker.worker import Worker

ENTRY = "llmc.worker"  # on every rank: (whether the first rank is to report its result, method, *arguments)
_POOL = "llmc.pool"
_USER_FAULT = "LlmcError: "
_CLOSE_SECONDS = 10


class WorkerError(LlmcError):
    """A rank raised or died. The session is of no further use."""


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def failure(rank: int, cause: str) -> LlmcError:
    """What to raise for a rank that has died, or has raised what `describe` made `cause` of."""
    if cause.startswith(_USER_FAULT):
        return LlmcError(cause.removeprefix(_USER_FAULT))
    return WorkerError(f"rank {rank} failed: {cause}")


def _sendable(result: Any) -> str:
    return result if isinstance(result, str) else ""  # disco crashes when asked to send back None


class Host:
    def __init__(self, deployment: Deployment, report: Callable[[int, Any], None]) -> None:
        """`report` hears, from other threads, (place on this host, the first rank's result or any rank's failure)."""
        self._deployment, self._report = deployment, report
        self._worker: Worker | None = Worker(deployment, 0)
        self._first_rank = 0
        self._first_busy = threading.Lock()
        self.processes: list[subprocess.Popen[bytes]] = []
        ffi.register_global_func(ENTRY, self._serve_first, override=True)
        ffi.register_global_func(_POOL, lambda *_: self._spawn, override=True)
        self.session = disco("SessionProcess")(deployment.local_ranks, 1, _POOL, "")

    def close(self) -> None:
        for process in self.processes:
            process.kill()
            process.wait()
        self._worker = None
        # After Ctrl-C a step may still be running. Returning into an interpreter that is exiting would abort it.
        if not self.processes and self._first_busy.acquire(timeout=_CLOSE_SECONDS):
            self._first_busy.release()

    def _fail(self, place: int, cause: str) -> None:
        self._report(place, failure(self._first_rank + place, cause))

    def _serve_first(self, reply: bool, method: str, *arguments: Any) -> str:
        if (worker := self._worker) is None:
            return ""
        try:
            with self._first_busy:
                result = getattr(worker, method)(*arguments)
        except Exception as error:  # disco catches nothing: it would abort the process
            self._worker = None
            self._fail(0, describe(error))
            return ""
        self._first_rank = worker.rank
        if reply:
            self._report(0, result)
        return _sendable(result)

    def _spawn(self, place: int) -> Any:
        """disco's process pool: the pipes to a new worker. Place 0 means that the session is ending."""
        if place == 0:
            return None
        (commands, send), (receive, replies), (causes, cause) = os.pipe(), os.pipe(), os.pipe()
        arguments = (self._deployment.model_dump_json(), os.getpid(), place, commands, replies, cause)
        self.processes.append(start_module(__name__, arguments, pass_fds=(commands, replies, cause)))
        os.close(replies)
        os.close(cause)
        threading.Thread(target=self._reap, args=(place, self.processes[-1], commands, causes), daemon=True).start()
        return ffi.Shape([receive, send])

    def _reap(self, place: int, process: "subprocess.Popen[bytes]", commands: int, causes: int) -> None:
        with open(causes, "rb") as file:
            cause = file.read().decode(errors="replace")
        status = process.wait()
        self._fail(place, cause or f"it {describe_code(status)}")
        swallow(commands)


def swallow(descriptor: int) -> None:
    """Read and drop a lost rank's commands. disco sends some from a destructor, where a broken pipe would abort."""
    with open(descriptor, "rb", buffering=0) as file:
        while file.read(1 << 16):
            pass


def keep_for_ever(session: Any) -> None:
    """Destroying a session joins its first rank's thread, which may be stuck in a collective or want the GIL."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


def _serve(deployment: Deployment, parent: int, place: int, commands: int, replies: int, cause: int) -> None:
    die_with_parent(parent)
    worker = Worker(deployment, place)

    def call(_reply: bool, method: str, *arguments: Any) -> str:
        try:
            return _sendable(getattr(worker, method)(*arguments))
        except Exception as error:
            os.write(cause, describe(error).encode(errors="replace")[:4096])
            os._exit(1)  # which also frees the peers that wait for this rank

    ffi.register_global_func(ENTRY, call)
    disco("WorkerProcess")(place, deployment.local_ranks, 1, commands, replies)


if __name__ == "__main__":
    _serve(Deployment.model_validate_json(sys.argv[1]), *map(int, sys.argv[2:]))
