"""Requests in, generations out: what the HTTP server and `llmc.LLM` share. One event loop's thread only."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from llmc.runtime.client.engine_process import EngineHandle
from llmc.runtime.client.supervisor import Supervisor
from llmc.runtime.messages.request import RequestError

if TYPE_CHECKING:
    from llmc.runtime.client.generation import Generation
    from llmc.runtime.deploy.deployment import Deployment
    from llmc.runtime.frontend.processor import InputProcessor, PreparedRequest

log = logging.getLogger("llmc")


@dataclass(frozen=True)
class EngineSettings:
    prefix_cache: bool = True
    step_timeout: float = 300  # seconds
    request_timeout: float | None = None
    max_queued_requests: int | None = None


class EngineClient:
    processor: "InputProcessor"  # once `open` has returned

    def __init__(self, process: EngineHandle, deployment: "Deployment", settings: EngineSettings) -> None:
        self.deployment, self.settings = deployment, settings
        self.supervisor = Supervisor(
            process,
            deployment.model_dump_json(),
            prefix_cache=settings.prefix_cache,
            step_timeout=settings.step_timeout,
            hosts=deployment.hosts,
        )
        self.generations: dict[Generation, asyncio.TimerHandle | None] = {}  # oldest first, each with its deadline
        self.on_begin: list[Callable[[Generation], None]] = []
        self.on_end: list[Callable[[Generation], None]] = []

    async def open(self, meanwhile: Callable[[], object] = lambda: None) -> None:
        """Load the model. This process's own slow work, and `meanwhile`, overlap with the engine's."""
        await self.supervisor.start()
        from llmc.runtime.frontend.processor import InputProcessor

        self.processor = InputProcessor(self.deployment.folder, self.deployment.config)
        meanwhile()
        await self.supervisor.wait_ready()

    def check_room(self) -> None:
        """Refuse a request if the queue is full."""
        supervisor, limit = self.supervisor, self.settings.max_queued_requests
        if limit is None:
            return
        # In a burst, orders that are about to get a seat are not a queue. They are if the engine lacks pages for them.
        seq_indices = supervisor.limits.max_num_sequence - (supervisor.requests - supervisor.unstarted)
        if supervisor.unstarted >= limit + (0 if supervisor.stats.waiting else max(seq_indices, 0)):
            message = f"The queue is full: {supervisor.unstarted} are waiting, and the limit is {limit}. Retry shortly."
            raise RequestError(message, status=429, code="queue_full")

    def begin(self, prepared: "PreparedRequest") -> "Generation":
        from llmc.runtime.client.generation import Generation

        self.check_room()
        generation = Generation(prepared, self.processor.tokenizer, self.supervisor, self._end)
        self.supervisor.submit((choice.request, choice) for choice in generation.choices)
        timeout = self.settings.request_timeout
        self.generations[generation] = (
            asyncio.get_running_loop().call_later(timeout, self._expire, generation) if timeout else None
        )
        log.debug(
            "%s began: %d prompt tokens, %d choices", generation.id, generation.usage[0], len(prepared.engine_requests)
        )
        _notify(self.on_begin, generation)
        return generation

    def _expire(self, generation: "Generation") -> None:
        message = f"The request took longer than the server's limit, {self.settings.request_timeout:g} s."
        generation.abort(RequestError(message, status=408, code="timeout"))

    def _end(self, generation: "Generation") -> None:
        if deadline := self.generations.pop(generation):
            deadline.cancel()
        error = generation.error
        log.log(
            logging.WARNING if error and error.status != 499 else logging.DEBUG,
            "%s ended: %d prompt tokens (%d cached), %d generated%s",
            generation.id,
            *generation.usage,
            f": {str(error)!r}" if error else "",
        )
        _notify(self.on_end, generation)


def _notify(observers: list[Callable[["Generation"], None]], generation: "Generation") -> None:
    for observer in observers:
        try:
            observer(generation)
        except Exception:
            log.exception("An observer of %s met a bug in llmc.", generation.id)
