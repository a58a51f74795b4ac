"""A choice's events, gathered by kind: `Delta` for one token, and `Output` for all. `llmc.LLM` returns these."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from llmc.runtime.frontend.events import Logprob, TextDelta, ToolCallDelta, Update


@dataclass(slots=True)
class Delta:
    """What is new in the choice `index`. The last one has a finish reason: stop, length or tool_calls."""

    index: int
    text: str = ""
    token_ids: Sequence[int] = ()
    logprobs: Sequence[Logprob] = ()
    tool_calls: Sequence[ToolCallDelta] = ()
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


def to_delta(update: Update) -> Delta:
    delta = Delta(update.index, "", update.token_ids, update.logprobs)
    for event in update.events:
        if isinstance(event, TextDelta):
            delta.text += event.text
        elif isinstance(event, ToolCallDelta):
            delta.tool_calls = [*delta.tool_calls, event]
        else:
            delta.finish_reason = event.reason
    return delta


def fill_outputs(outputs: Sequence[Output], updates: Iterable[Update]) -> None:
    """`outputs` are by choice index, and hold only their token counts so far."""
    texts: list[list[str]] = [[] for _ in outputs]
    for update in updates:
        output = outputs[update.index]
        output.token_ids += update.token_ids
        output.logprobs += update.logprobs
        for event in update.events:
            if isinstance(event, TextDelta):
                texts[update.index].append(event.text)
            elif isinstance(event, ToolCallDelta):
                if event.id and event.name:
                    output.tool_calls.append(ToolCall(event.id, event.name, ""))
                output.tool_calls[event.number].arguments += event.arguments
            else:
                output.finish_reason = event.reason
    for output, pieces in zip(outputs, texts, strict=True):
        output.text = "".join(pieces)
