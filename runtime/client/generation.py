"""A job in flight: its choices' tokens become text, logprobs and tool calls, which wait here for the reader."""

import asyncio
import copy
import secrets
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from llmc.runtime.client.supervisor import Supervisor
from llmc.runtime.frontend.parsers.tool_calls import CallDelta, CallParser
from llmc.runtime.frontend.processor import PreparedRequest
from llmc.runtime.frontend.text_stream import TextStream
from llmc.runtime.frontend.tokenizer import Tokenizer
from llmc.runtime.grammar.grammar import CANNOT_FOLLOW
from llmc.runtime.messages.request import EngineRequest, Finish, RequestError
from llmc.runtime.messages.step import SampledToken


class Logprob(NamedTuple):
    token: int
    logprob: float | None  # None for a prompt's first token
    top: tuple[tuple[int, float], ...]  # (token, logprob), the likeliest first
    offset: int  # the character of the text at which the token starts


@dataclass(slots=True)
class Delta:
    """What is new in the choice `index`. The last one has a finish reason: stop, length or tool_calls."""

    index: int
    text: str = ""
    token_ids: Sequence[int] = ()
    logprobs: Sequence[Logprob] = ()
    tool_calls: Sequence[CallDelta] = ()
    finish_reason: str | None = None


@dataclass(slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(slots=True)
class Output:
    """A whole choice."""

    index: int
    prompt_tokens: int
    cached_tokens: int = 0
    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # generated; a final stop token is among them
    logprobs: list[Logprob] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: str | None = None


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class Choice:
    """The supervisor's listener for one order."""

    def __init__(self, generation: "Generation", index: int, request: EngineRequest) -> None:
        prepared = generation.prepared
        self.request = request
        self.tokens = self.cached_tokens = 0
        self.first_token_at = self.last_token_at = 0.0
        # No cycle: a job's prompts and pixels are freed when it ends, not when the garbage collector next gets to it.
        self._generation: Generation = weakref.proxy(generation)
        self._index = index
        self._piece, self._silent = generation.tokenizer.piece, prepared.silent
        self._text = TextStream(
            prepared.stops, drop_first_space=prepared.chat and generation.tokenizer.drops_first_space
        )
        self._calls = CallParser(prepared.tool_names, many=prepared.many_calls) if prepared.tool_names else None
        self._echo = prepared.echoes[index // prepared.n] if prepared.echoes else None  # until it is sent
        self._offset = len(self._echo.text) if self._echo else 0
        self._scores: list[SampledToken] = []
        self._latest: Delta | None = None
        self._reads = 0  # the generation's, when the latest was made

    def on_start(self, cached_tokens: int) -> None:
        self.cached_tokens = cached_tokens
        self._generation.started_at = self._generation.started_at or time.monotonic()

    def on_scores(self, samples: list[SampledToken]) -> None:
        self._scores += samples

    def on_token(self, token: int, sampled: SampledToken | None) -> None:
        if not self.tokens:
            self.first_token_at = time.monotonic()
            self._send_echo()
        self.tokens += 1
        delta = self._latest = Delta(self._index, "", (token,))
        self._reads = self._generation.reads
        # A chat's logprobs describe its content. A completion's cover every token: scoring clients count on that.
        if sampled and not (self._generation.prepared.chat and token in self.request.stop_tokens):
            delta.logprobs = (Logprob(token, sampled.logprob, sampled.top, self._offset + self._text.characters),)
        if token not in self._silent:
            delta.text = self._text.feed(self._piece(token), may_stop=self.tokens >= self.request.min_tokens)
            if self._calls:
                delta.text, delta.tool_calls = self._calls.feed(delta.text)
        self._generation.put(delta)
        if self._text.stopped:
            self._generation.supervisor.cancel(self.request.id, completed=True)
            self.on_finish("stop")

    def on_finish(self, reason: Finish) -> None:
        self.last_token_at = time.monotonic()
        self._send_echo()
        # A sequence ends in the same report as its last token, unless a restarted engine has no room for another.
        if self._reads != self._generation.reads:
            self._latest = None
        delta = self._latest or Delta(self._index)
        text, delta.finish_reason = self._text.flush(), reason
        if self._calls:
            (fed, calls), (rest, _) = self._calls.feed(text), self._calls.flush()
            text, delta.tool_calls = fed + rest, [*delta.tool_calls, *calls]
            if self._calls.calls and reason == "stop":
                delta.finish_reason = "tool_calls"
        delta.text += text
        if not self._latest:
            self._generation.put(delta)
        self._generation.finish_choice()

    def on_failure(self, error: RequestError) -> None:
        if str(error).startswith(CANNOT_FOLLOW):  # the request's fault, though only the engine could find it
            error = RequestError(str(error), "tools" if self._calls else "response_format")
        self._generation.abort(error)

    def _send_echo(self) -> None:
        if not self._echo:
            return
        delta = Delta(self._index, self._echo.text)
        if self.request.scored is not None:
            starts = self._echo.starts
            delta.logprobs = [
                Logprob(self.request.prompt[0], None, (), 0),
                *(Logprob(*sampled, start) for sampled, start in zip(self._scores, starts[1:], strict=True)),
            ]
        self._echo, self._scores = None, []
        self._generation.put(delta)


class Generation:
    """Belongs to the event loop's thread. Whoever starts one must see it end, or `cancel` it."""

    def __init__(
        self,
        prepared: PreparedRequest,
        tokenizer: Tokenizer,
        supervisor: Supervisor,
        on_end: Callable[["Generation"], None],
    ) -> None:
        self.id = ("chatcmpl-" if prepared.chat else "cmpl-") + secrets.token_hex(12)
        self.prepared, self.tokenizer, self.supervisor = prepared, tokenizer, supervisor
        self.arrived_at = time.monotonic()
        self.started_at = 0.0
        self.ended = False
        self.error: RequestError | None = None
        self.max_unread: int | None = None  # deltas; beyond this the reader is taken to have stopped reading
        self.max_logprobs: int | None = None  # unread ones, each alternative counted
        self.reads = 0
        self.choices = [Choice(self, index, request) for index, request in enumerate(prepared.engine_requests)]
        self._unfinished = len(self.choices)
        self._on_end = on_end
        self._unread: list[Delta] = []
        self._unread_logprobs = 0
        self._waiter: asyncio.Future[None] | None = None
        self._wake_for_deltas = False
        self._loop = asyncio.get_running_loop()

    @property
    def usage(self) -> Usage:
        firsts = self.choices[:: self.prepared.n]  # a prompt counts once, however many choices it has
        return Usage(
            sum(len(choice.request.prompt) for choice in firsts),
            sum(choice.cached_tokens for choice in firsts),
            sum(choice.tokens for choice in self.choices),
        )

    async def read(self) -> list[Delta]:
        """The deltas since the last call, at least one; none when all is over. Raises what ended it badly."""
        if not self._unread and not self.ended:
            self._waiter, self._wake_for_deltas = self._loop.create_future(), True
            await self._waiter
        deltas, self._unread, self._unread_logprobs = self._unread, [], 0
        self.reads += 1
        if self.error and not deltas:
            raise copy.copy(self.error)  # whose traceback, which holds this object, is then not held by it
        return deltas

    async def outputs(self) -> list[Output]:
        """Wait for the end, instead of reading deltas."""
        if not self.ended:
            self._waiter = self._loop.create_future()
            await self._waiter
        if self.error:
            raise copy.copy(self.error)
        outputs = [
            Output(at, len(choice.request.prompt), choice.cached_tokens) for at, choice in enumerate(self.choices)
        ]
        texts: list[list[str]] = [[] for _ in outputs]
        for delta in self._unread:
            output = outputs[delta.index]
            texts[delta.index].append(delta.text)
            output.token_ids += delta.token_ids
            output.logprobs += delta.logprobs
            output.finish_reason = delta.finish_reason
            for part in delta.tool_calls:
                if part.id and part.name:
                    output.tool_calls.append(ToolCall(part.id, part.name, ""))
                output.tool_calls[part.number].arguments += part.arguments
        for output, pieces in zip(outputs, texts, strict=True):
            output.text = "".join(pieces)
        self._unread = []
        return outputs

    def cancel(self) -> None:
        """Free what it holds. Harmless once it has ended."""
        if not self.ended:
            self.abort(RequestError("The request was cancelled.", status=499))

    def abort(self, error: RequestError) -> None:
        if not self.ended:
            self.error = error
            for choice in self.choices:
                self.supervisor.cancel(choice.request.id)
            self._end()

    def put(self, delta: Delta) -> None:
        self._unread.append(delta)
        if delta.logprobs and self.max_logprobs:
            self._unread_logprobs += sum(1 + len(entry.top) for entry in delta.logprobs)
            if self._unread_logprobs > self.max_logprobs:
                message = f"Over {self.max_logprobs} logprobs wait to be sent. Ask for fewer, or read them as a stream."
                return self.abort(RequestError(message, "logprobs"))
        if self._wake_for_deltas:
            self._wake()
        elif self.max_unread and len(self._unread) > self.max_unread:
            self.abort(RequestError(f"The client fell more than {self.max_unread} tokens behind.", status=408))

    def finish_choice(self) -> None:
        self._unfinished -= 1
        if not self._unfinished and not self.ended:
            self._end()

    def _end(self) -> None:
        self.ended = True
        self._wake()
        self._on_end(self)

    def _wake(self) -> None:
        waiter, self._waiter, self._wake_for_deltas = self._waiter, None, False
        if waiter and not waiter.done():
            waiter.set_result(None)
