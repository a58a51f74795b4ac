"""A choice's events, gathered by kind: `Delta` for one token, and `Output` for all. `llmc.LLM` returns these."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from llmc.runtime.frontend.events import Event, Logprob, ReasoningDelta, TextDelta, ToolCallDelta, Update, joined
from llmc.runtime.messages.request import RequestError


class _Unpickled:
    __slots__ = ()

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """A pickle from an earlier release lacks the later fields, which get their defaults."""
        type(self).__init__(self, **state[1])


@dataclass(slots=True)
class Delta(_Unpickled):
    """What is new in the choice `index`. The last one has a finish reason: stop, length or tool_calls."""

    index: int
    text: str = ""
    token_ids: Sequence[int] = ()
    logprobs: Sequence[Logprob] = ()
    tool_calls: Sequence[ToolCallDelta] = ()
    finish_reason: str | None = None
    reasoning: str = ""


@dataclass(slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(slots=True)
class Output(_Unpickled):
    """A whole choice."""

    index: int
    prompt_tokens: int
    cached_tokens: int = 0
    text: str = ""
    token_ids: list[int] = field(default_factory=list)  # generated; a final stop token is among them
    logprobs: list[Logprob] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: str | None = None
    reasoning: str = ""
    reasoning_tokens: int = 0  # among `token_ids`
    error: RequestError | None = None  # only with `return_errors`. The rest is then empty.


def to_delta(update: Update) -> Delta:
    delta = Delta(update.index, "", update.token_ids, update.logprobs)
    for event in update.events:
        if isinstance(event, TextDelta):
            delta.text += event.text
        elif isinstance(event, ReasoningDelta):
            delta.reasoning += event.text
        elif isinstance(event, ToolCallDelta):
            delta.tool_calls = [*delta.tool_calls, event]
        else:
            delta.finish_reason = event.reason
    return delta


def fill_outputs(outputs: Sequence[Output], updates: Iterable[Update]) -> None:
    """`outputs` are by choice index, and hold only their token counts so far."""
    events: list[list[Event]] = [[] for _ in outputs]
    for update in updates:
        output = outputs[update.index]
        output.token_ids += update.token_ids
        output.logprobs += update.logprobs
        events[update.index] += update.events
    for output, own in zip(outputs, events, strict=True):
        delta = to_delta(Update(output.index, joined(own)))
        output.text, output.reasoning, output.finish_reason = delta.text, delta.reasoning, delta.finish_reason
        output.tool_calls = [ToolCall(call.id or "", call.name or "", call.arguments) for call in delta.tool_calls]
