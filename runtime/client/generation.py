"""A request in flight: its choices' tokens become events, which wait here until they are read."""

import asyncio
import copy
import math
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from llmc.runtime.client.outputs import Output, fill_outputs
from llmc.runtime.client.replicas import Replicas
from llmc.runtime.frontend.events import Logprob, TextDelta, Update
from llmc.runtime.frontend.prepared import LOGPROB_BYTES, UPDATE_BYTES, PreparedRequest
from llmc.runtime.messages.request import CANNOT_FOLLOW, EngineRequest, Finish, RequestError
from llmc.runtime.messages.step import SampledToken


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int  # among those


class Choice:
    """The supervisor's listener for one engine request."""

    def __init__(self, generation: "Generation", index: int, request: EngineRequest, replicas: Replicas) -> None:
        prepared = generation.prepared
        self.request = request
        self.tokens = self.cached_tokens = 0
        self.first_token_at = self.last_token_at = 0.0
        self.finish_reason: Finish | None = None
        # Weak, so that prompts and pixels are freed when the request ends, without waiting for the cycle collector.
        self._generation: Generation = weakref.proxy(generation)
        self._index, self._replicas = index, replicas
        assert prepared.new_detokenizer
        self._detokenizer = prepared.new_detokenizer()
        self._text = self._detokenizer.text
        self._without_logprob = frozenset() if prepared.stop_token_logprob else request.stop_tokens
        # The logprobs of text that may turn out to be part of a stop string. None if they are sent all the same.
        may_cut = self._detokenizer.has_stop_strings and not prepared.stop_token_logprob
        self._held_logprobs: list[Logprob] | None = [] if may_cut else None
        self._echo = prepared.echoes[index // prepared.n] if prepared.echoes else None  # until it is sent
        self._echo_length = len(self._echo.text) if self._echo else 0
        self._prompt_scores: list[SampledToken] = []
        self._latest: Update | None = None
        self._reads_at_latest = 0  # while the generation's `reads` equals this, `_latest` is unread

    @property
    def reasoning_tokens(self) -> int:
        return self._detokenizer.reasoning_tokens

    def on_start(self, cached_tokens: int) -> None:
        self.cached_tokens = cached_tokens
        self._generation.started_at = self._generation.started_at or time.monotonic()

    def on_scores(self, samples: list[SampledToken]) -> None:
        self._prompt_scores += samples

    def on_token(self, token: int, sampled: SampledToken | None) -> None:
        """Runs for every token of every request: keep it short."""
        if not self.tokens:
            self.first_token_at = time.monotonic()
            self._send_echo()
        self.tokens += 1
        logprobs: tuple[Logprob, ...] = ()
        if sampled and token not in self._without_logprob:
            logprobs = (Logprob(token, sampled.logprob, sampled.top, self._echo_length + self._text.characters),)
        events = self._detokenizer.feed(token, self.tokens >= self.request.min_tokens)
        if sampled and self._held_logprobs is not None:
            self._held_logprobs += logprobs
            logprobs = self._release_logprobs(self._detokenizer.released)
        update = self._latest = Update(self._index, events, (token,), logprobs)
        self._reads_at_latest = self._generation.put(update)
        if self._detokenizer.stopped:
            self._replicas.cancel(self.request.id, completed=True)
            self.on_finish("stop")

    def on_finish(self, reason: Finish) -> None:
        self.last_token_at, self.finish_reason = time.monotonic(), reason
        self._send_echo()
        events = self._detokenizer.finish(reason)
        logprobs = self._release_logprobs(self._detokenizer.released if self._detokenizer.stopped else math.inf)
        # A sequence ends in the same step as its last token, unless a restarted engine has no room for another.
        if self._latest and self._reads_at_latest == self._generation.reads:
            self._latest.events = [*self._latest.events, *events]
            self._latest.logprobs = (*self._latest.logprobs, *logprobs)
        else:
            self._generation.put(Update(self._index, events, (), logprobs))
        self._generation.finish_choice()

    def on_failure(self, error: RequestError) -> None:
        if str(error).startswith(CANNOT_FOLLOW):  # the request's fault, though only the engine could find it
            error = RequestError(str(error), self._generation.prepared.grammar_param)
        self._generation.abort(error)

    def _release_logprobs(self, characters: float) -> tuple[Logprob, ...]:
        """The held ones whose tokens start within so many characters."""
        if not (held := self._held_logprobs):
            return ()
        self._held_logprobs = [entry for entry in held if entry.offset >= characters]
        return tuple(entry for entry in held if entry.offset < characters)

    def _send_echo(self) -> None:
        if not self._echo:
            return
        text, starts = self._echo.text, self._echo.starts
        update = Update(self._index, [TextDelta(text)] if text else [])
        if self.request.scored is not None:
            update.logprobs = [
                Logprob(self.request.prompt[0], None, (), 0),
                *(Logprob(*sampled, start) for sampled, start in zip(self._prompt_scores, starts[1:], strict=True)),
            ]
        self._echo, self._prompt_scores = None, []
        self._generation.put(update, len(text))


class PooledChoice(Choice):
    """Its one update has a vector."""

    reasoning_tokens = 0

    def __init__(self, generation: "Generation", index: int, request: EngineRequest, replicas: Replicas) -> None:
        self.request, self._index, self._generation = request, index, weakref.proxy(generation)
        self.tokens = self.cached_tokens = 0
        self.finish_reason = None

    def on_scores(self, samples: list[Any]) -> None:
        self._generation.put(Update(self._index, (), vector=samples[0]), len(samples[0]))

    def on_finish(self, reason: Finish) -> None:
        self.finish_reason = "stop"
        self._generation.finish_choice()


class Generation:
    """For the event loop's thread only. Whoever submits a request must wait for its end, or `cancel` it."""

    def __init__(
        self, prepared: PreparedRequest, name: str, replicas: Replicas, on_end: Callable[["Generation"], None]
    ) -> None:
        self.prepared, self.name = prepared, name
        self.arrived_at = time.monotonic()
        self.started_at = 0.0
        self.ended = False
        self.error: RequestError | None = None
        self.max_unread: int | None = None  # updates; beyond this the reader is taken to have stopped reading
        self.max_logprobs: int | None = None  # unread ones, each alternative counted
        # Hears now and then how many bytes are unread. If it raises a RequestError, that ends the generation.
        self.on_unread: Callable[[int], None] = lambda nbytes: None
        self.reads = 0
        self.read_bytes = 0  # that the updates of the last read take
        kind = Choice if prepared.new_detokenizer else PooledChoice
        self.choices = [kind(self, at, request, replicas) for at, request in enumerate(prepared.engine_requests)]
        self._unfinished = len(self.choices)
        self._replicas, self._on_end = replicas, on_end
        self._unread: list[Update] = []
        self._unread_logprobs = self._unread_echo_bytes = 0
        self._waiter: asyncio.Future[None] | None = None
        self._wake_for_updates = False
        self._loop = asyncio.get_running_loop()

    @property
    def usage(self) -> Usage:
        firsts = self.choices[:: self.prepared.n]  # a prompt counts once, however many choices it has
        return Usage(
            sum(len(choice.request.prompt) for choice in firsts),
            sum(choice.cached_tokens for choice in firsts),
            sum(choice.tokens for choice in self.choices),
            sum(choice.reasoning_tokens for choice in self.choices),
        )

    async def read(self) -> list[Update]:
        """Wait for the updates since the last call. After the last of them it returns none, or raises the error.

        It also returns none, though the generation has not `ended`, if `wake` is called meanwhile.
        """
        if not self._unread and not self.ended:
            self._waiter, self._wake_for_updates = self._loop.create_future(), True
            await self._waiter
        updates = self._take_unread()
        if self.error and not updates:
            raise copy.copy(self.error)  # a copy: its traceback refers to this object, and would make a cycle
        return updates

    async def pause(self, seconds: float) -> None:
        """Let updates gather for so long, or until the end."""
        if not self.ended:
            self._waiter, timer = self._loop.create_future(), self._loop.call_later(seconds, self.wake)
            await self._waiter
            timer.cancel()

    async def read_all(self) -> list[Update]:
        """Wait for the end and return every update, instead of reading them as they come."""
        if not self.ended:
            self._waiter = self._loop.create_future()
            await self._waiter
        if self.error:
            raise copy.copy(self.error)
        return self._take_unread()

    async def outputs(self) -> list[Output]:
        """As `read_all`, but gathered into whole choices."""
        updates = await self.read_all()
        outputs = [
            Output(at, len(choice.request.prompt), choice.cached_tokens, reasoning_tokens=choice.reasoning_tokens)
            for at, choice in enumerate(self.choices)
        ]
        fill_outputs(outputs, updates)
        return outputs

    def cancel(self) -> None:
        """Free what it holds. Harmless once it has ended."""
        if not self.ended:
            self.abort(RequestError("The request was cancelled.", status=499))

    def abort(self, error: RequestError) -> None:
        if not self.ended:
            self.error = error
            for choice in self.choices:
                self._replicas.cancel(choice.request.id)
            self._end()

    def put(self, update: Update, echoed: int = 0) -> int:
        """Queue an update for the reader. Returns `reads`, which changes when that has taken it.

        `echoed` counts the characters of a prompt that it repeats, or the bytes of its vector.
        """
        self._unread.append(update)
        if update.logprobs or echoed or not len(self._unread) % 256:
            self._unread_logprobs += sum(1 + len(entry.top) for entry in update.logprobs)
            self._unread_echo_bytes += 8 * echoed
            self._check_unread()
        if self._wake_for_updates:
            self.wake()
        elif self.max_unread and len(self._unread) > self.max_unread:
            self.abort(RequestError(f"The client fell more than {self.max_unread} tokens behind.", status=408))
        return self.reads

    def finish_choice(self) -> None:
        self._unfinished -= 1
        if not self._unfinished and not self.ended:
            self._end()

    def _unread_bytes(self) -> int:
        return UPDATE_BYTES * len(self._unread) + LOGPROB_BYTES * self._unread_logprobs + self._unread_echo_bytes

    def _check_unread(self) -> None:
        try:
            if self.max_logprobs and self._unread_logprobs > self.max_logprobs:
                message = f"Over {self.max_logprobs} logprobs wait to be sent. Ask for fewer, or read them as a stream."
                raise RequestError(message, "logprobs")
            self.on_unread(self._unread_bytes())
        except RequestError as error:
            self.abort(error.with_traceback(None))

    def _take_unread(self) -> list[Update]:
        self.reads, self.read_bytes = self.reads + 1, self._unread_bytes()
        updates, self._unread = self._unread, []
        self._unread_logprobs = self._unread_echo_bytes = 0
        return updates

    def _end(self) -> None:
        self.ended = True
        self.wake()
        self._on_end(self)

    def wake(self) -> None:
        waiter, self._waiter, self._wake_for_updates = self._waiter, None, False
        if waiter and not waiter.done():
            waiter.set_result(None)
