"""The controller's side of the disco session.

disco catches no errors and cannot be interrupted while it waits for a reply, so the controller never waits inside
it: rank 0's results and every rank's failure arrive on one queue.
"""

import contextlib
import os
import queue
import threading
from typing import Any

from llmc.runtime.deploy.deployment import Deployment
from llmc.runtime.executor import other_hosts
from llmc.runtime.executor.host import ENTRY, Host, WorkerError, keep_for_ever
from llmc.runtime.worker.tvm_runtime import disco


class Ranks:
    """Calls a method of every rank's Worker, in the order asked."""

    def __init__(self, deployment: Deployment) -> None:
        self.count = deployment.local_ranks * deployment.hosts
        self._replies: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()  # (rank, result or exception)
        self._error: Exception | None = None
        self.alarm = os.eventfd(0)  # readable once a rank has failed, on any host, for an idle caller to poll
        keep_for_ever(self)
        self._host = Host(deployment, self._report)
        self._session = self._host.session
        if deployment.hosts > 1:
            try:
                self._session = other_hosts.await_hosts(deployment, self._host, self._report)
            except BaseException:
                self.close()
                raise
        self._call_packed = disco("SessionCallPacked")
        self._entry = disco("SessionGetGlobalFunc")(self._session, ENTRY)

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._host.processes]

    def send(self, method: str, *arguments: Any, reply: bool = False) -> Any:
        """With `reply`, `receive` later gives rank 0's result."""
        if self._error:
            raise self._error
        return self._call_packed(self._session, 0, 0, self._entry, reply, method, *arguments)

    def receive(self) -> Any:
        if self._error:
            raise self._error
        rank, reply = self._replies.get()
        if not isinstance(reply, Exception):
            return reply
        if rank == 0 and isinstance(reply, WorkerError) and self.count > 1:
            # It may only have lost a peer, whose own report, a moment later, has the real cause.
            with contextlib.suppress(queue.Empty):
                reply = self._replies.get(timeout=0.5)[1]
        self._error = reply
        raise reply

    def call(self, method: str, *arguments: Any) -> Any:
        self.send(method, *arguments, reply=True)
        return self.receive()

    def call_all(self, method: str, *arguments: Any) -> list[Any]:
        """Wait for every rank, and give each one's result. Only strings come back from other processes."""
        register = self.send(method, *arguments, reply=True)
        results = [self.receive()]

        def fetch() -> None:
            with contextlib.suppress(Exception):  # the rank died, and whoever watches it says why
                self._report(1, [disco("DRefDebugGetFromRemote")(register, rank) for rank in range(1, self.count)])

        threading.Thread(target=fetch, daemon=True).start()
        return results + self.receive()

    def close(self) -> None:
        self._error = self._error or WorkerError("the workers have been shut down")
        self._host.close()

    def _report(self, rank: int, reply: Any) -> None:
        self._replies.put((rank, reply))
        if isinstance(reply, Exception) and not self._error:
            os.eventfd_write(self.alarm, 1)
