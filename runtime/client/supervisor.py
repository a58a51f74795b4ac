"""Keeps an engine process running, and restarts it with its requests if it fails. For one event loop's thread only.

A request may itself be what crashes the engine. So after a failure, those that had reached the model are suspects, and
resume one at a time, in isolation, until each has generated a few tokens. If the engine fails again meanwhile,
blame.py decides whether the isolated request gets an error.
"""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llmc.errors import LlmcError
from llmc.runtime.client.blame import ISOLATED_TOKENS, assign_blame
from llmc.runtime.client.connection import Connection
from llmc.runtime.client.engine_process import EngineHandle
from llmc.runtime.client.internal_error import internal_error
from llmc.runtime.client.request_state import RequestState
from llmc.runtime.client.stats import Totals
from llmc.runtime.messages.channel import Message
from llmc.runtime.messages.request import RequestError, SchedulerStats, StepOutput
from llmc.runtime.messages.step import EngineLimits

log = logging.getLogger("llmc")

MAX_FAILURES = 5  # within FAILURE_WINDOW seconds, with no request completed in between
FAILURE_WINDOW = 600
BATCHES_AHEAD = 2  # of one submission's sequences that the engine has at once, so that others can get between them


class Supervisor:
    limits: EngineLimits  # these four exist once `wait_ready` has returned
    plan: str
    ended: asyncio.Task[str]  # done, with the reason, when the engine has failed too often
    _connection: Connection

    def __init__(
        self,
        process: EngineHandle,
        deployment: str,
        *,
        prefix_cache: bool,
        step_timeout: float,
        hosts: int,
        name: str,
        on_change: Callable[["Supervisor"], None],
    ) -> None:
        """`name` starts sentences in the log. `on_change` hears when the engine is ready, has failed or is given up."""
        self.process, self.name, self._hosts, self._on_change = process, name, hosts, on_change
        self.ready = False
        self.down = False  # from when the blame for a failure has been assigned, until an engine is ready again
        self.stats = SchedulerStats()
        self.totals = Totals()
        self.unstarted = 0  # requests that no engine has scheduled yet
        self._deployment, self._prefix_cache, self._step_timeout = deployment, prefix_cache, step_timeout
        self._states: dict[int, RequestState] = {}  # oldest first
        self._adapters: dict[int, Path] = {}  # by slot, those loaded since the start, which every new engine is sent
        self._isolated: tuple[RequestState, int] | None = None  # and the output length that clears it
        self._failures: list[float] = []  # their times
        self.refusal: RequestError | None = None  # for new requests, once there will be no engine again
        self._loaded: asyncio.Future[None] | None = None
        self._last_activity = 0.0  # when the engine last sent a message, or got work while idle
        self._awaiting_step = False  # the engine has had a command since its last step
        self._watchdog: asyncio.TimerHandle | None = None

    @property
    def requests(self) -> int:
        return len(self._states)

    async def start(self) -> None:
        """Send what to load. The engine works on that while the caller does something else before `wait_ready`."""
        loop = asyncio.get_running_loop()
        self._connection, self._loaded = Connection(self._on_message), loop.create_future()
        await loop.create_unix_connection(lambda: self._connection, sock=self.process.socket)
        self._connection.send("load", self._deployment, self._prefix_cache)

    async def wait_ready(self) -> None:
        """Raises LlmcError, with every process ended, if the engine fails to load."""
        if not await self._wait_loaded():
            raise LlmcError(await self._reap())
        self.ended = asyncio.create_task(self._supervise())

    async def close(self, grace: float = 2) -> None:
        self._refuse_all(RequestError("The engine has been shut down.", status=503))
        if hasattr(self, "ended"):
            self.ended.cancel()
        if hasattr(self, "_connection") and hasattr(self._connection, "transport"):
            self._connection.transport.abort()
            await asyncio.sleep(0)  # for the socket to close, which is what tells the engine to exit
        else:
            self.process.socket.close()
        self.process.kill(grace if self.ready else 0)  # not in a thread: none can start while the interpreter exits
        self.ready = False

    def has(self, request_id: int) -> bool:
        return request_id in self._states

    def submit(self, states: list[RequestState]) -> None:
        """They are new, or what another's `take` gave. Their requests must pass `check_fits`."""
        if self.refusal:
            raise RequestError(str(self.refusal), status=self.refusal.status)
        self._states.update((state.request.id, state) for state in states)
        self.unstarted += sum(not state.started for state in states)
        at_once = len(states) if self.limits.pooled else BATCHES_AHEAD * self.limits.max_num_sequence
        if siblings := deque([state for state in states if not state.started][at_once:]):
            for state in states:
                state.siblings = siblings
            for state in siblings:
                state.held = True
        if self.ready and not self._isolated:
            self._send([state for state in states if not state.held])

    def take(self, chosen: Callable[[RequestState], bool]) -> list[RequestState]:
        """Give up some requests, while the engine is down, for another supervisor to resume."""
        states = [state for state in self._states.values() if chosen(state)]
        for state in states:
            self._remove(state.request.id)
            state.sent = state.held = False
            state.siblings = None
        return states

    def load_adapter(self, slot: int, path: Path) -> None:
        """Requests that are submitted from now on find it there."""
        self._adapters[slot] = path
        self._command("adapters", [(slot, path)])

    @property
    def adapters_in_use(self) -> set[int]:
        return {state.request.adapter.slot for state in self._states.values()}

    def cancel(self, request_id: int, *, completed: bool = False) -> None:
        """`completed` means that it ended normally, at a stop string, which the engine cannot see."""
        if (state := self._remove(request_id)) and state.sent:
            self._command("cancel", [request_id])
            self._advance_isolation()
        if completed:
            self._failures.clear()

    # ---- The engine's messages

    def _on_message(self, message: Message) -> None:
        self._last_activity = time.monotonic()
        if message[0] == "step":
            if message[5:] != self.stats:  # most steps change none of them
                self._on_stats(SchedulerStats(*message[5:]))
            self._on_step(StepOutput(*message[1:5]))
        elif message[0] == "started":
            for request_id, cached_tokens in message[1]:
                self._on_start(request_id, cached_tokens)
        elif message[0] == "ready":
            _, self.limits, self.process.worker_pids, self.plan = message
            self.ready, self.down = True, False
            if self._loaded:
                self._loaded.set_result(None)
            if self._adapters:
                self._command("adapters", list(self._adapters.items()))
            self._resume()
            self._on_change(self)
        else:
            _, cause, trace = message
            log.debug("%s", trace or cause)
            self._connection.lose(cause)

    def _on_start(self, request_id: int, cached_tokens: int) -> None:
        if not (state := self._states.get(request_id)):
            return
        state.reached_model = True
        if not state.started:
            state.started = True
            self.unstarted -= 1
            self.totals.prompt_tokens += len(state.request.prompt)
            self.totals.cached_tokens += cached_tokens
            self._notify(state, state.listener.on_start, cached_tokens)

    def _on_stats(self, stats: SchedulerStats) -> None:
        self.totals.preemptions += stats.preemptions - self.stats.preemptions
        self.totals.drafted_tokens += stats.drafted_tokens - self.stats.drafted_tokens
        self.totals.accepted_tokens += stats.accepted_tokens - self.stats.accepted_tokens
        self.totals.encoded_tiles += stats.encoded_tiles - self.stats.encoded_tiles
        self.stats = stats

    def _on_step(self, step_output: StepOutput) -> None:
        scores, tokens, finished, failed = step_output
        self.totals.generated_tokens += len(tokens)
        self._awaiting_step = False
        for request_id, samples in scores:
            if state := self._states.get(request_id):
                state.scored += len(samples)
                self._notify(state, state.listener.on_scores, samples)
        for request_id, token, sampled in tokens:
            if state := self._states.get(request_id):
                state.output.append(token)
                try:  # `_notify`, written out to save a call for each token
                    state.listener.on_token(token, sampled)
                except Exception:
                    self._fail_listener(state)
        for request_id, reason in finished:
            if state := self._remove(request_id):
                self._failures.clear()
                self._notify(state, state.listener.on_finish, reason)
        for request_id, cause in failed:
            if state := self._remove(request_id):
                self._notify(state, state.listener.on_failure, RequestError(cause, status=500))
        if self._isolated:
            self._advance_isolation()

    def _notify(self, state: RequestState, method: Callable[[Any], None], argument: object) -> None:
        """Call a listener. If its exception reached the event loop, that would close the channel to the engine."""
        try:
            method(argument)
        except Exception:
            self._fail_listener(state)

    def _fail_listener(self, state: RequestState) -> None:
        error = internal_error()
        self.cancel(state.request.id)
        with contextlib.suppress(Exception):  # its first exception is in the log
            state.listener.on_failure(error)

    def _remove(self, request_id: int) -> RequestState | None:
        state = self._states.pop(request_id, None)
        if state and not state.started:
            self.unstarted -= 1
        if state and state.siblings and not state.held:
            asyncio.get_running_loop().call_soon(self._release_next, state.siblings)  # all may be about to be cancelled
        return state

    def _release_next(self, siblings: deque[RequestState]) -> None:
        while siblings:
            if (state := siblings.popleft()).request.id in self._states:
                state.held = False
                if self.ready and not self._isolated:
                    self._send([state])
                return

    # ---- Commands, and the step timeout

    def _send(self, states: list[RequestState]) -> None:
        for state in states:
            state.sent = True
        if states:
            self._command("add", [state.remainder() for state in states])

    def _command(self, kind: str, items: list[Any]) -> None:
        if not self.ready:
            return
        if not (self._awaiting_step or self.stats.running or self.stats.waiting):
            self._last_activity = time.monotonic()
        self._awaiting_step = True
        self._connection.send(kind, items)
        if not self._watchdog:
            self._watchdog = asyncio.get_running_loop().call_later(self._step_timeout, self._check_step_timeout)

    def _check_step_timeout(self, *, confirming: bool = False) -> None:
        self._watchdog = None
        if not (self.ready and (self._states or self._awaiting_step or self.stats.running or self.stats.waiting)):
            return  # an idle server runs no timer
        loop = asyncio.get_running_loop()
        if (left := self._last_activity + self._step_timeout - time.monotonic()) > 0:
            self._watchdog = loop.call_later(left, self._check_step_timeout)
        elif not confirming:  # if this process was the one paused, the engine's messages are still unread
            self._watchdog = loop.call_later(0.1, lambda: self._check_step_timeout(confirming=True))
        else:
            where = ", here or on another host" if self._hosts > 1 else ""
            cause = self.process.find_stopped() or f"a rank is stuck{where}, or the step needs a longer --step-timeout"
            self._connection.lose(f"a step took over {self._step_timeout:g} s: {cause}")

    # ---- Failures

    async def _wait_loaded(self) -> bool:
        """Loading may take any time, but fails if it uses no CPU for the length of the step timeout."""
        assert self._loaded
        lost, progressed, ticks = self._connection.lost, time.monotonic(), None
        either: list[asyncio.Future[Any]] = [self._loaded, lost]
        while not (self._loaded.done() or lost.done()):
            await asyncio.wait(either, timeout=0.5, return_when=asyncio.FIRST_COMPLETED)
            if self._loaded.done():
                break
            stopped, before, ticks = self.process.find_stopped(), ticks, self.process.ticks()
            if not stopped and (ticks is None or ticks != before):
                progressed = time.monotonic()
            elif time.monotonic() - progressed > self._step_timeout:
                idle = "an `llmc worker` has not joined, or is stuck" if self._hosts > 1 else "every process is idle"
                cause = stopped or idle
                self._connection.lose(f"loading stood still for {self._step_timeout:g} s: {cause}")
        return self._loaded.done()

    async def _reap(self) -> str:
        """End what is left of a lost engine, and return the cause."""
        self.ready, self._awaiting_step, self.stats = False, False, SchedulerStats()
        self._connection.transport.abort()
        ending = await asyncio.to_thread(self.process.kill)
        return self._connection.lost.result() or f"the engine (rank 0) {ending}"

    async def _supervise(self) -> str:
        while True:
            await asyncio.wait([self._connection.lost])
            cause, now = (await self._reap()).rstrip("."), time.monotonic()
            self._assign_blame(cause)
            self.down = True
            self._failures = [*(then for then in self._failures if now - then < FAILURE_WINDOW), now]
            if len(self._failures) >= MAX_FAILURES:
                return self._give_up(f"{self.name} failed {MAX_FAILURES} times in a row. The last time: {cause}.")
            log.error("%s failed: %s. Restarting it, with %d sequences to resume.", self.name, cause, self.requests)
            self._on_change(self)
            self.totals.restarts += 1
            try:
                self.process = self.process.restarted()
            except OSError as error:
                return self._give_up(f"{self.name} failed ({cause}), and no process could be started for it: {error}.")
            await self.start()
            if await self._wait_loaded():
                log.info("%s is back.", self.name)
            else:
                await asyncio.sleep(0.5)  # a driver may still be freeing the last process's memory

    def _give_up(self, reason: str) -> str:
        self.refusal = error = RequestError(reason, status=500)
        self._on_change(self)
        self._refuse_all(error)
        return reason

    def _assign_blame(self, cause: str) -> None:
        isolated, self._isolated = self._isolated[0] if self._isolated else None, None
        verdict = assign_blame(self._states.values(), isolated, cause)
        for state in self._states.values():
            state.sent = state.reached_model = False
        if isolated and verdict and self._remove(isolated.request.id):
            self._notify(isolated, isolated.listener.on_failure, verdict)

    def _resume(self) -> None:
        """Run the next suspect in isolation or, if there is none, send all the requests that were held back."""
        self._isolated = None
        if suspect := next((state for state in self._states.values() if state.suspicion), None):
            self._isolated = suspect, len(suspect.output) + ISOLATED_TOKENS
            self._send([suspect])
        else:
            self._send([state for state in self._states.values() if not (state.sent or state.held)])

    def _advance_isolation(self) -> None:
        if self._isolated:
            state, enough = self._isolated
            if len(state.output) >= enough or state.request.id not in self._states:
                state.suspicion = 0
                self._resume()

    def _refuse_all(self, error: RequestError) -> None:
        self.refusal, self._isolated = error, None
        for request_id in list(self._states):
            if state := self._remove(request_id):
                self._notify(state, state.listener.on_failure, error)
