"""The engine process: loads the model, then runs the engine loop on what its supervisor sends."""

import contextlib
import gc
import os
import select
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from llmc.config import TOKENIZER_FILE
from llmc.errors import LlmcError
from llmc.runtime.engine.engine import Engine
from llmc.runtime.engine.speculation.speculator import Speculator
from llmc.runtime.grammar.grammar import Grammars
from llmc.runtime.messages.channel import Decoder, Message, encode
from llmc.runtime.messages.request import EngineRequest, GrammarMatcher, RequestError
from llmc.runtime.messages.step import Model
from llmc.runtime.system.children import die_with_parent

COMPILE_POLL_MS = 2
REST_POLL_MS = 20  # for the rest of a message


class Loaded(NamedTuple):
    model: Model
    alarm: int  # a descriptor that is readable once a rank has failed
    grammars: Grammars
    plan: str
    worker_pids: Sequence[int]  # of ranks 1 and up
    close: Callable[[], None]
    speculator: Speculator | None = None
    load_adapter: Callable[[int, Path], None] | None = None


class Link:
    """The engine's end of the channel. Raises EOFError once the supervisor has closed its own."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)  # a worker that held it would hide this process's death
        self._socket = socket.socket(fileno=descriptor)
        self._decoder = Decoder()
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)
        self._alarm: int | None = None
        self.rank_failed = False

    def watch(self, alarm: int) -> None:
        """Have `receive` wake when a rank fails, which no step would notice while the engine is idle."""
        self._alarm = alarm
        self._poll.register(alarm, select.POLLIN)

    def send(self, *message: object) -> None:
        try:
            self._socket.sendall(encode(*message))
        except ConnectionError as error:
            raise EOFError from error

    def report_fault(self, cause: str, trace: str = "") -> None:
        """Waits for the supervisor to close its end. If it wrote to ours once closed, it would never read the cause."""
        with contextlib.suppress(EOFError):
            self.send("fault", cause, trace)
            while True:
                self._read()

    def receive(self, timeout_ms: int | None) -> list[Message]:
        messages: list[Message] = []
        while events := self._poll.poll(timeout_ms):
            for descriptor, _ in events:
                if descriptor == self._alarm:
                    self.rank_failed = True
                else:
                    messages += self._decoder.feed(self._read())
            # An image fills the socket many times over, and must not take a step for each.
            if messages or self.rank_failed or not self._decoder.midway:
                break
            timeout_ms = REST_POLL_MS
        return messages

    def _read(self) -> bytes:
        try:
            data = self._socket.recv(1 << 18)
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        return data


class Loop:
    def __init__(self, link: Link, loaded: Loaded, prefix_cache: bool) -> None:
        self._link, self._grammars = link, loaded.grammars
        self._engine = Engine(
            loaded.model,
            prefix_cache=prefix_cache,
            speculator=loaded.speculator,
            on_start=lambda news: link.send("started", news),
        )
        self._compiler = ThreadPoolExecutor(1, "grammar")  # a large schema takes a second, which streams must not feel
        self._compiling: dict[int, tuple[EngineRequest, Future[GrammarMatcher]]] = {}
        self._refused: list[tuple[int, str]] = []
        self._commands: dict[str, Callable[[Any], object]] = {"add": self._add, "cancel": self._cancel}
        if load_adapter := loaded.load_adapter:
            self._commands["adapters"] = lambda place: load_adapter(*place)

    def run(self) -> None:
        engine, link = self._engine, self._link
        while True:
            busy = engine.busy
            messages = link.receive(0 if busy else COMPILE_POLL_MS if self._compiling else None)
            if link.rank_failed and not busy:
                engine.generate(
                    [EngineRequest(id=-1, prompt=[0], max_tokens=1)]
                )  # makes the model raise: it knows the cause
                raise LlmcError("a rank failed")
            for kind, items in messages:
                for item in items:
                    self._commands[kind](item)
            compiled = self._compiling and self._take_compiled()
            if not (busy or messages or compiled):
                continue
            scores, tokens, finished, failed = engine.step()
            if self._refused:
                failed += self._refused
                self._refused = []
            # Sent even when empty: it is the heartbeat by which the supervisor tells a slow engine from a hung one.
            link.send("step", scores, tokens, finished, failed, *engine.scheduler.stats)

    def _add(self, request: EngineRequest) -> None:
        if not request.constrained:
            self._queue(request, None)
        else:
            self._compiling[request.id] = (
                request,
                self._compiler.submit(self._grammars.matcher, request),
            )

    def _queue(self, request: EngineRequest, matcher: Future[GrammarMatcher] | None) -> None:
        try:
            self._engine.add(request, matcher.result() if matcher else None)
        except RequestError as error:  # the grammar failed, or a restart found less memory and the prompt is too long
            self._refused.append((request.id, str(error)))

    def _cancel(self, request_id: int) -> None:
        if request_id in self._compiling:
            self._compiling.pop(request_id)[1].cancel()
        self._engine.cancel(request_id)

    def _take_compiled(self) -> bool:
        before = len(self._compiling)
        while self._compiling and next(iter(self._compiling.values()))[1].done():  # they finish in order
            self._queue(*self._compiling.pop(next(iter(self._compiling))))
        return len(self._compiling) < before


def real_loader() -> Callable[[str], Loaded]:
    """Imports now, while the supervisor is still working out what to load."""
    from llmc.runtime.deploy.deployment import Deployment
    from llmc.runtime.engine.speculation.modes import make_speculator
    from llmc.runtime.executor.executor import Executor

    def load(description: str) -> Loaded:
        deployment = Deployment.model_validate_json(description)
        executor = Executor(deployment)
        executor.check_finite()
        grammars = Grammars(deployment.pinned(deployment.folder / TOKENIZER_FILE), deployment.config)
        plan, pids = executor.plan.table(), executor.worker_pids
        return Loaded(
            executor,
            executor.alarm,
            grammars,
            plan,
            pids,
            executor.close,
            make_speculator(executor),
            executor.load_adapter,
        )

    return load


def main(loader: Callable[[], Callable[[str], Loaded]] = real_loader) -> None:
    die_with_parent(int(sys.argv[2]))
    link = Link(int(sys.argv[1]))
    status = 1
    try:
        try:
            load = loader()
            while not (messages := link.receive(None)):
                pass
            ((_, description, prefix_cache),) = messages
            loaded = load(description)
            link.watch(loaded.alarm)
            link.send("ready", loaded.model.limits, list(loaded.worker_pids), loaded.plan)
            gc.freeze()  # or a full collection would walk all the imported modules between two steps
            try:
                Loop(link, loaded, prefix_cache).run()
            except EOFError:
                loaded.close()
                raise
        except EOFError:
            status = 0
        except LlmcError as error:
            link.report_fault(str(error))
        except Exception as error:
            link.report_fault(f"{type(error).__name__}: {error}", traceback.format_exc())
    finally:
        sys.stdout.flush()
        os._exit(status)  # the interpreter's own exit would wait for rank 0's thread, which may be stuck for good


if __name__ == "__main__":
    main()
