"""The supervisors of one model's engines, as one. For one event loop's thread only.

Each request goes to one replica, and moves to another if that fails. A single engine is the case of one replica.
"""

import asyncio
import dataclasses
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from llmc.runtime.client import routing
from llmc.runtime.client.blame import CRASH_WEIGHT
from llmc.runtime.client.engine_process import EngineHandle
from llmc.runtime.client.request_state import Listener, RequestState
from llmc.runtime.client.stats import Totals
from llmc.runtime.client.supervisor import Supervisor
from llmc.runtime.deploy.deployment import Deployment
from llmc.runtime.deploy.replicas import shares_gpus, split
from llmc.runtime.messages.request import EngineRequest, SchedulerStats
from llmc.runtime.messages.step import PAGE_TOKENS, EngineLimits

log = logging.getLogger("llmc")


class Replicas:
    ended: asyncio.Task[str]  # once `wait_ready` has returned; done, with the reason, when every replica has given up

    def __init__(
        self, engines: Sequence[EngineHandle], deployment: Deployment, *, prefix_cache: bool, step_timeout: float
    ) -> None:
        self.supervisors = [
            Supervisor(
                engine,
                own.model_dump_json(),
                prefix_cache=prefix_cache,
                step_timeout=step_timeout,
                hosts=deployment.hosts,
                name=f"Replica {number}" if len(engines) > 1 else "The engine",
                on_change=self._on_change,
            )
            for number, (engine, own) in enumerate(zip(engines, split(deployment), strict=True))
        ]
        self._sent = {supervisor: routing.SentPrefixes() for supervisor in self.supervisors}
        self._prefix_cache = prefix_cache
        # Replicas on one GPU start in turn, so that each one's plan sees what those before it have left.
        self._at_once = 1 if shares_gpus(deployment) else len(engines)

    async def start(self) -> None:
        for supervisor in self.supervisors[: self._at_once]:
            await supervisor.start()

    async def wait_ready(self) -> None:
        """Raises LlmcError if any fails to load."""
        for number, supervisor in enumerate(self.supervisors):
            if number >= self._at_once:
                await supervisor.start()
            await supervisor.wait_ready()
        self.ended = asyncio.create_task(self._outlive())

    async def close(self, grace: float) -> None:
        if hasattr(self, "ended"):
            self.ended.cancel()
        await asyncio.gather(*(supervisor.close(grace) for supervisor in self.supervisors))

    async def _outlive(self) -> str:
        reasons = [await reason for reason in asyncio.as_completed([one.ended for one in self.supervisors])]
        return reasons[-1]

    # ---- State

    @property
    def ready(self) -> list[Supervisor]:
        return [supervisor for supervisor in self.supervisors if supervisor.ready]

    @property
    def limits(self) -> EngineLimits:
        """Of the one with the smallest cache, so that any can take any request."""
        return min((supervisor.limits for supervisor in self._usable()), key=lambda limits: limits.pages)

    @property
    def plan(self) -> str:
        """Replicas with the same limits have the same plan, but for what they measured."""
        if len(self.supervisors) == 1:
            return self.supervisors[0].plan
        numbers: dict[EngineLimits, list[int]] = {}
        for number, supervisor in enumerate(self.supervisors):
            numbers.setdefault(supervisor.limits, []).append(number)
        return "\n".join(
            f"Replica{'s' * (len(alike) > 1)} {', '.join(map(str, alike))}: {self.supervisors[alike[0]].plan}"
            for alike in numbers.values()
        )

    @property
    def requests(self) -> int:
        return sum(supervisor.requests for supervisor in self.supervisors)

    @property
    def unstarted(self) -> int:
        return sum(supervisor.unstarted for supervisor in self.supervisors)

    @property
    def vacancies(self) -> int:
        """How many sequences can join the batches in their next steps. None can where pages are short."""
        rooms = (
            one.limits.max_num_sequence - (one.requests - one.unstarted)
            for one in self._usable()
            if not one.stats.waiting
        )
        return sum(max(room, 0) for room in rooms)

    @property
    def pages(self) -> int:
        return sum(supervisor.limits.pages for supervisor in self.ready or self.supervisors)

    @property
    def totals(self) -> Totals:
        return Totals(*map(sum, zip(*(dataclasses.astuple(one.totals) for one in self.supervisors), strict=True)))

    @property
    def stats(self) -> SchedulerStats:
        return SchedulerStats(*map(sum, zip(*(one.stats for one in self.supervisors), strict=True)))

    def health(self) -> Literal["ok", "restarting", "stopped"]:
        if not self.ready:
            return "restarting"
        return "stopped" if all(supervisor.process.find_stopped() for supervisor in self.ready) else "ok"

    # ---- Commands, as a Supervisor takes them

    def submit(self, requests: Iterable[tuple[EngineRequest, Listener]]) -> None:
        self._place([RequestState(request, listener) for request, listener in requests], self.ready or self._usable())

    def cancel(self, request_id: int, *, completed: bool = False) -> None:
        for supervisor in self.supervisors:
            if supervisor.has(request_id):
                supervisor.cancel(request_id, completed=completed)

    def load_adapter(self, slot: int, path: Path) -> None:
        for supervisor in self.supervisors:
            supervisor.load_adapter(slot, path)

    @property
    def adapters_in_use(self) -> set[int]:
        return {slot for supervisor in self.supervisors for slot in supervisor.adapters_in_use}

    # ---- Placing requests

    def _usable(self) -> list[Supervisor]:
        """Those that have not given up. If all have, they are left to refuse a request with the reason."""
        return [supervisor for supervisor in self.supervisors if not supervisor.refusal] or self.supervisors

    def _place(self, states: list[RequestState], among: list[Supervisor]) -> None:
        if len(self.supervisors) == 1:
            return among[0].submit(states)
        owners = {self._sent[supervisor]: supervisor for supervisor in among}
        loads = {sent: supervisor.requests for sent, supervisor in owners.items()}
        placed: dict[Supervisor, list[RequestState]] = {}
        prompt, prefixes = None, list[routing.Prefix]()
        for state in states:
            if self._prefix_cache and state.request.prompt is not prompt:  # a request's choices share theirs
                prompt, prefixes = state.request.prompt, routing.prefixes_of(state.request)
            chosen = routing.choose(prefixes, loads)
            chosen.add(prefixes, owners[chosen].limits.pages * PAGE_TOKENS)
            loads[chosen] += 1
            placed.setdefault(owners[chosen], []).append(state)
        for supervisor, own in placed.items():
            supervisor.submit(own)

    def _on_change(self, changed: Supervisor) -> None:
        """An engine has failed, come back or been given up. Requests leave those that are down, if they can."""
        if changed.refusal and not self._usable()[0].refusal:
            log.error("%s The other replicas go on without it.", changed.refusal)
        if not changed.ready:
            self._sent[changed] = routing.SentPrefixes()
        for down in (supervisor for supervisor in self.supervisors if supervisor.down and supervisor.requests):
            if down.refusal and not (usable := self._usable())[0].refusal:
                self._move(down, down.take(lambda state: True), self.ready or usable)
            elif ready := self.ready:
                self._move(down, down.take(lambda state: state.suspicion < CRASH_WEIGHT), ready)
                # One of the others may crash any engine that it runs in. So they go together, once, and never to the
                # last replica that is up. Otherwise they wait for their own, which finds the culprit.
                if len(ready) > 1:
                    idlest = min(ready, key=lambda supervisor: supervisor.requests)
                    self._move(down, down.take(lambda state: state.suspicion == CRASH_WEIGHT), [idlest])

    def _move(self, source: Supervisor, states: list[RequestState], among: list[Supervisor]) -> None:
        if states:
            log.info("%s hands %d sequences to the others.", source.name, len(states))
            self._place(states, among)
