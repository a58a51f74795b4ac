"""The one stream of events below every protocol: what a choice has generated, in the order generated."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple


@dataclass(frozen=True, slots=True)
class TextDelta:
    """More of the answer's text: whole characters, and never empty."""

    text: str


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    """More of what the model thinks before it answers, likewise."""

    text: str


class ToolCallDelta(NamedTuple):
    """More of a call's arguments, which are JSON. A call's first delta has its id and name."""

    number: int  # of the call in its answer, from 0
    arguments: str
    id: str | None = None
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Finished:
    """A choice's last event."""

    reason: Literal["stop", "length", "tool_calls"]
    stop_string: str | None = None  # the request's own that ended it


Event = TextDelta | ReasoningDelta | ToolCallDelta | Finished


def joined(events: Iterable[Event]) -> list[Event]:
    """One choice's events, with each run of text, each run of reasoning and each call as a single event."""
    whole: list[Event] = []
    for _, run in itertools.groupby(events, lambda one: one.number if isinstance(one, ToolCallDelta) else type(one)):
        parts: list[Any] = list(run)
        if isinstance(first := parts[0], ToolCallDelta):
            whole.append(first._replace(arguments="".join(part.arguments for part in parts)))
        else:
            whole.append(first if isinstance(first, Finished) else type(first)("".join(part.text for part in parts)))
    return whole


class Logprob(NamedTuple):
    token: int
    logprob: float | None  # None for a prompt's first token
    top: tuple[tuple[int, float], ...]  # (token, logprob), the likeliest first
    offset: int  # the character of the text at which the token starts


@dataclass(slots=True)
class Update:
    """The events that one token brought to the choice `index`. There may be none, as when its text is held back.

    An echoed prompt is an update with no token. So is a `Finished` that did not come with the last token.
    """

    index: int
    events: Sequence[Event]
    token_ids: Sequence[int] = ()
    logprobs: Sequence[Logprob] = ()
    vector: bytes = b""  # all that a model that pools gives


def vectors_of(updates: Iterable[Update]) -> list[bytes]:
    """In the order of the texts."""
    return [update.vector for update in sorted(updates, key=lambda update: update.index)]
