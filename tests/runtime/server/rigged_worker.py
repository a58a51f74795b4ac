"""A real rank, which raises, exits or loses its links in its next step if the file $LLMC_TEST_RIG/rankN says so."""

import contextlib
import os
import runpy
import socket
from pathlib import Path

from llmc.runtime.worker.worker import Worker


def _sockets():
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(path).startswith("socket:"):
                yield socket.socket(fileno=os.dup(int(path.name)))


def install() -> None:
    start = Worker.start

    def rigged_start(worker: Worker, *arguments: object) -> object:
        path = Path(os.environ["LLMC_TEST_RIG"], f"rank{worker.rank}")
        if not path.exists():
            return start(worker, *arguments)
        fault = path.read_text()
        path.unlink()
        if fault == "cut":  # between ranks on one GPU, NCCL uses TCP on loopback
            for own in list(_sockets()):
                with own, contextlib.suppress(OSError):
                    if own.family != socket.AF_UNIX and own.getpeername():
                        own.shutdown(socket.SHUT_RDWR)
            return start(worker, *arguments)
        if fault == "exit":
            os._exit(7)
        raise ArithmeticError("a rigged fault")

    Worker.start = rigged_start


if __name__ == "__main__":
    install()
    runpy.run_module("llmc.runtime.executor.host", run_name="__main__")
