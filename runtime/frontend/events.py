"""The one stream of events below every protocol: what a choice has generated, in the order generated."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple


@dataclass(frozen=True, slots=True)
class TextDelta:
    """More of the answer's text: whole characters, and never empty."""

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


Event = TextDelta | ToolCallDelta | Finished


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
