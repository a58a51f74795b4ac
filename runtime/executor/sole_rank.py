"""A GPU's only rank, called in the controller's own thread.

A step that is waited for leaves the GPU idle while the host passes it on, and the way to disco's thread and back is
a tenth of such a step. Ranks with peers need that thread, since a lost peer would leave the caller in a collective.
"""

import os
from collections import deque
from typing import Any

from llmc.runtime.deploy.deployment import Deployment
from llmc.runtime.executor.host import WorkerError, describe, failure
from llmc.runtime.worker.worker import Worker


class SoleRank:
    """Stands in for Ranks. Every call must come from one thread, as CUDA keeps the chosen GPU for each."""

    count = 1

    def __init__(self, deployment: Deployment) -> None:
        self.pids: list[int] = []
        self.alarm = os.eventfd(0)  # never readable: the rank can fail only in a call
        self._worker: Worker | Exception = Worker(deployment, 0)
        self._replies: deque[Any] = deque()

    def send(self, method: str, *arguments: Any, reply: bool = False) -> None:
        result = self.call(method, *arguments)
        if reply:
            self._replies.append(result)

    def receive(self) -> Any:
        return self._replies.popleft()

    def call(self, method: str, *arguments: Any) -> Any:
        if isinstance(self._worker, Exception):
            raise self._worker
        try:
            return getattr(self._worker, method)(*arguments)
        except Exception as error:
            self._worker = failure(0, describe(error))
            raise self._worker from error

    def call_all(self, method: str, *arguments: Any) -> list[Any]:
        return [self.call(method, *arguments)]

    def close(self) -> None:
        self._worker = WorkerError("the workers have been shut down")
