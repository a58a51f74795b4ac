"""The one way to the engine, for the HTTP server and `llmc.LLM` alike: prompts in, generations out."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from llmc.errors import LlmcError
from llmc.runtime.client.adapters import Adapters
from llmc.runtime.client.engine_process import EngineHandle
from llmc.runtime.client.replicas import Replicas
from llmc.runtime.client.stats import EngineStats
from llmc.runtime.deploy.adapters import check_rank, prepare_adapter
from llmc.runtime.deploy.pins import held_open, pinned
from llmc.runtime.messages.request import RequestError, longest_sequence
from llmc.runtime.messages.step import EngineLimits

if TYPE_CHECKING:  # slow to import, so that is put off until the engine is loading
    from llmc.runtime.client.generation import Generation
    from llmc.runtime.deploy.deployment import Deployment
    from llmc.runtime.frontend.chat_settings import ChatSettings
    from llmc.runtime.frontend.pooling_head import PoolingHead
    from llmc.runtime.frontend.pooling_requests import TextsRequest
    from llmc.runtime.frontend.prepared import PreparedRequest
    from llmc.runtime.frontend.processor import InputProcessor
    from llmc.runtime.frontend.prompt import Prompt

log = logging.getLogger("llmc")
Observer = Callable[["Generation"], None]
Task = Literal["generate", "embed", "rerank"]
WAYS = {
    "generate": "/v1/chat/completions, /v1/completions, /v1/responses and /v1/messages, or LLM.chat and LLM.generate",
    "embed": "/v1/embeddings, or LLM.embed",
    "rerank": "/v1/rerank, /v2/rerank and /rerank, or LLM.rerank",
}


@dataclasses.dataclass(frozen=True)
class EngineSettings:
    prefix_cache: bool = True
    step_timeout: float = 300  # seconds
    request_timeout: float | None = None  # seconds
    max_queued_requests: int | None = None
    max_pixel_bytes: int | None = None  # of the image tiles of all requests in flight
    chat: "ChatSettings | None" = None


class EngineClient:
    """After `open`, a request takes two calls: `prepare`, which can be slow, and `submit`.

    Any thread may use `limits`, `prepare` and the tokenizer's methods. The rest is for one event loop's thread.
    """

    _processor: "InputProcessor"
    head: "PoolingHead"  # only if the model embeds or reranks

    def __init__(self, engines: Sequence[EngineHandle], deployment: "Deployment", settings: EngineSettings) -> None:
        """There is an engine for each of the deployment's replicas."""
        self.model_name, self.takes_images = deployment.name, deployment.config.vision is not None
        self.adapters = Adapters(deployment.adapters, deployment.engine_config.max_loras)
        self.on_submit: list[Observer] = []
        self.on_end: list[Observer] = []
        self._files = contextlib.ExitStack()
        self._adapter_pins: dict[Path, Path] = {}  # of every adapter that has been loaded since the start
        self._deployment, self._settings = pinned(deployment, self._files), settings
        self._replicas = Replicas(
            engines, self._deployment, prefix_cache=settings.prefix_cache, step_timeout=settings.step_timeout
        )
        self._generations: dict[Generation, asyncio.TimerHandle | None] = {}  # oldest first, each with its deadline
        self._pixel_bytes = 0

    async def open(self, meanwhile: Callable[[], object] = lambda: None) -> str:
        """Load the model, and return the memory plan as a table. `meanwhile` runs while the engine loads."""
        await self._replicas.start()
        from llmc.runtime.frontend.processor import InputProcessor

        self._processor = InputProcessor(self._deployment.folder, self._deployment.config, self._settings.chat)
        deployment = self._deployment
        if pooling := deployment.config.pooling:
            from llmc.runtime.frontend.pooling_head import PoolingHead

            weights = None if deployment.random_weights else deployment.stored_weights()
            self.head = PoolingHead(pooling, deployment.config.architecture.hidden_size, weights)
        meanwhile()
        await self._replicas.wait_ready()
        log.info("%s", self._processor.describe_chat())
        for one in self._replicas.supervisors:
            log.debug("%s is process %d, with workers %s.", one.name, one.process.pid, one.process.worker_pids)
        return self._replicas.plan

    async def close(self, grace: float = 2) -> None:
        """Fail the requests in flight, and end the engine. It has `grace` seconds to exit by itself."""
        with self._files:
            await self._replicas.close(grace)

    # ---- State

    @property
    def limits(self) -> EngineLimits:
        """They can shrink when the engine restarts and finds less memory."""
        return self._replicas.limits

    @property
    def max_model_len(self) -> int:
        return longest_sequence(self.limits)

    def stats(self) -> EngineStats:
        replicas, oldest = self._replicas, next(iter(self._generations), None)
        stats = replicas.stats
        return EngineStats(
            totals=replicas.totals,
            ready=len(replicas.ready),
            running=stats.running,
            waiting=max(replicas.requests - stats.running, 0),
            pages=replicas.pages,
            pages_held=stats.pages_held,
            requests=len(self._generations),
            oldest_request_age=time.monotonic() - oldest.arrived_at if oldest else 0.0,
        )

    def health(self) -> Literal["ok", "restarting", "stopped"]:
        """That of the healthiest replica. `stopped` means that a signal or a debugger has stopped a rank."""
        return self._replicas.health()

    @property
    def gave_up(self) -> asyncio.Future[str]:
        """Done, with the reason, once every engine has failed so often that it is not restarted again."""
        return self._replicas.ended

    # ---- The tokenizer

    def tokenize(self, prompt: "Prompt") -> list[int]:
        return self._processor.tokenize(prompt, self.limits)

    def detokenize(self, tokens: Sequence[int], most_bytes: int | None = None) -> str:
        return self._processor.detokenize(tokens, most_bytes)

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for in the middle of a text, which may be part of a character."""
        return self._processor.tokenizer.piece(token)

    # ---- LoRA adapters

    async def load_adapter(self, name: str, source: str, *, replace: bool = False) -> None:
        """`source` is PEFT's folder or a Hub name. Raises RequestError, and changes nothing, if it cannot be served."""
        deployment = self._deployment
        if not (replace and name in self.adapters):
            self.adapters.check_new(name)
        try:
            adapter = await asyncio.to_thread(prepare_adapter, name, source, deployment.folder)
            check_rank(adapter, deployment.metadata.lora.rank if deployment.metadata.lora else 0)
            if adapter.path not in self._adapter_pins:
                self._adapter_pins[adapter.path] = held_open(adapter.path, self._files)
        except (LlmcError, OSError) as error:
            raise RequestError(f"lora_path: {error}", "lora_path") from error
        slot = self.adapters.add(adapter, self._replicas.adapters_in_use, replace)
        self._replicas.load_adapter(slot, self._adapter_pins[adapter.path])

    def unload_adapter(self, name: str) -> None:
        """Requests in flight finish with it."""
        self.adapters.remove(name)

    # ---- Requests

    def check_task(self, task: Task) -> None:
        own = pooling.task if (pooling := self._deployment.config.pooling) else "generate"
        if task != own:
            raise RequestError(f"This model cannot {task}. It can {own}, through {WAYS[own]}.", "model")

    def prepare_pooled(self, request: "TextsRequest", adapter: str | None) -> "PreparedRequest":
        """As `prepare`, for a model that has passed `check_task`. `head` makes the results of its vectors."""
        if (dimensions := getattr(request, "dimensions", None) or 0) > self.head.width:
            raise RequestError(f"dimensions: {dimensions} is more than the model's {self.head.width}.", "dimensions")
        return dataclasses.replace(self._processor.prepare_pooled(request, self.limits), adapter=adapter)

    def prepare(self, prompt: "Prompt") -> "PreparedRequest":
        """Check, render and tokenize. Raises RequestError if the model cannot take the prompt."""
        self.check_task("generate")
        prepared = self._processor.prepare(prompt, self.limits)
        return prepared if prompt.adapter is None else dataclasses.replace(prepared, adapter=prompt.adapter)

    def check_queue(self) -> None:
        """Raise a 429 if the queue is full. `submit` does so too; calling this first saves preparing in vain."""
        limit = self._settings.max_queued_requests
        if limit is None:
            return
        # In a burst, sequences that will join the batch in its next step do not count.
        if (unstarted := self._replicas.unstarted) >= limit + self._replicas.vacancies:
            raise _queue_full(f"The queue is full: {unstarted} are waiting, and the limit is {limit}.")

    def submit(self, prepared: "PreparedRequest", name: str) -> "Generation":
        """Start generating. `name` stands for the request in the log."""
        from llmc.runtime.client.generation import Generation

        limit = self._settings.max_pixel_bytes
        if limit and prepared.pixel_bytes and self._pixel_bytes and self._pixel_bytes + prepared.pixel_bytes > limit:
            raise _queue_full(f"The images in the queue have reached the limit, {limit >> 20} MiB.")
        self.check_queue()
        if prepared.adapter is not None:
            adapter = self.adapters.find(prepared.adapter)
            requests = [dataclasses.replace(request, adapter=adapter) for request in prepared.engine_requests]
            prepared = dataclasses.replace(prepared, engine_requests=requests)
        generation = Generation(prepared, name, self._replicas, self._end)
        self._replicas.submit((choice.request, choice) for choice in generation.choices)
        timeout = self._settings.request_timeout
        self._generations[generation] = (
            asyncio.get_running_loop().call_later(timeout, self._expire, generation) if timeout else None
        )
        self._pixel_bytes += prepared.pixel_bytes
        log.debug("%s began: %d prompt tokens, %d choices", name, generation.usage[0], len(generation.choices))
        _notify(self.on_submit, generation)
        return generation

    def abort_all(self, error: RequestError) -> None:
        for generation in list(self._generations):
            generation.abort(error)

    def _expire(self, generation: "Generation") -> None:
        message = f"The request took longer than the server's limit, {self._settings.request_timeout:g} s."
        generation.abort(RequestError(message, status=408, code="timeout"))

    def _end(self, generation: "Generation") -> None:
        if deadline := self._generations.pop(generation):
            deadline.cancel()
        self._pixel_bytes -= generation.prepared.pixel_bytes
        error = generation.error
        log.log(
            logging.WARNING if error and error.status != 499 else logging.DEBUG,
            "%s ended: %d prompt tokens (%d cached), %d generated%s",
            generation.name,
            *generation.usage[:3],
            f": {str(error)!r}" if error else "",
        )
        _notify(self.on_end, generation)


def _queue_full(message: str) -> RequestError:
    return RequestError(f"{message} Retry shortly.", status=429, code="queue_full")


def _notify(observers: list[Observer], generation: "Generation") -> None:
    for observer in observers:
        try:
            observer(generation)
        except Exception:
            log.exception("An observer of %s met a bug in llmc.", generation.name)
