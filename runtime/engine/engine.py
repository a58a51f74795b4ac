"""The engine loop: choose a step, run it, record it. Token ids in, token ids out, in the caller's thread."""

import time
from collections import deque
from collections.abc import Callable, Iterable

from llmc.runtime.engine.scheduler import Batch, Scheduler
from llmc.runtime.engine.speculation.speculator import Speculator
from llmc.runtime.messages.request import EngineRequest, GrammarMatcher, RequestError, StepOutput
from llmc.runtime.messages.step import Model

STREAM_PAUSE = 0.25  # seconds for which a prompt's chunk should hold up the streams that share its step
LEAST_CHUNK = 64  # tokens; smaller chunks waste the device, and say little about its speed
MOST_TILES = 8  # that one step encodes


class Engine:
    def __init__(
        self,
        model: Model,
        *,
        prefix_cache: bool = True,
        speculator: Speculator | None = None,
        on_start: Callable[[list[tuple[int, int]]], None] | None = None,
    ) -> None:
        """`on_start` hears (request id, cached tokens) before a request first reaches the model, which it may crash."""
        self.model = model
        self.scheduler = Scheduler(model.limits, prefix_cache=prefix_cache)
        self._speculator, self._on_start = speculator, on_start
        self._submitted: deque[Batch] = deque()
        self._step_began = 0.0
        self._mixed_prefill_tokens = 4 * LEAST_CHUNK
        self._fresh_tiles = 1

    @property
    def busy(self) -> bool:
        return self.scheduler.busy or bool(self._submitted)

    def add(self, request: EngineRequest, matcher: GrammarMatcher | None = None) -> None:
        self.scheduler.add(request, matcher)

    def cancel(self, request_id: int) -> None:
        self.scheduler.cancel(request_id)

    def step(self) -> StepOutput:
        """Start a step and wait for one. With overlap scheduling that is the one before, so the device never idles."""
        scheduler, submitted = self.scheduler, self._submitted
        # A sequence under a grammar sits out every other step of a pipeline, which does not pay if most are.
        ahead = (
            self.model.overlap_scheduling
            and 2 * scheduler.constrained <= len(scheduler.running)
            and not self._about_to_draft()
        )
        started = (ahead or not submitted) and self._submit()
        if len(submitted) > (ahead and started and not submitted[-1].draft_tokens):
            batch = submitted.popleft()
            scheduler.record(batch, self.model.collect())
            for span, path in batch.kept:
                self.model.keep(span, path)
            if self._speculator:
                self._speculator.learn(batch)
            self._pace(batch)
        return scheduler.take_output()

    def generate(self, requests: Iterable[EngineRequest]) -> dict[int, list[int]]:
        """Run `requests` to their ends, and return each one's new tokens by id."""
        outputs: dict[int, list[int]] = {}
        for request in requests:
            self.add(request)
            outputs[request.id] = []
        while self.busy:
            step_output = self.step()
            for request_id, token, _ in step_output.tokens:
                outputs[request_id].append(token)
            if step_output.failed:
                for request_id in outputs:
                    self.cancel(request_id)
                raise RequestError(step_output.failed[0][1], status=500)
        return outputs

    def _about_to_draft(self) -> bool:
        """Draft tokens follow the last token and decide the next position, so their step overlaps with no other."""
        if not (self._speculator and self._submitted) or self._submitted[-1].prefill_tokens:
            return False
        return self._speculator.worthwhile(self.scheduler.running.values())

    def _submit(self) -> bool:
        batch = self.scheduler.schedule(self._mixed_prefill_tokens, self._fresh_tiles)
        if batch.started and self._on_start:
            self._on_start(batch.started)
        if not batch.spans:
            return False
        if not self._submitted:
            self._step_began = time.perf_counter()
            if self._speculator:
                self._speculator.propose(self.scheduler, batch)
        self.model.submit(batch.spans)
        self._submitted.append(batch)
        return True

    def _pace(self, batch: Batch) -> None:
        """Size later chunks by how fast this one ran: a chunk that is a blink on a GPU is seconds on a CPU."""
        now = time.perf_counter()
        steps = STREAM_PAUSE / max(now - self._step_began, 1e-6)  # like this one, in the time allowed
        if batch.fresh_tiles:
            self._fresh_tiles = max(1, min(int(batch.fresh_tiles * steps), MOST_TILES))
        elif batch.prefill_tokens >= LEAST_CHUNK:
            self._mixed_prefill_tokens = max(LEAST_CHUNK, int(batch.prefill_tokens * steps))
        self._step_began = now
