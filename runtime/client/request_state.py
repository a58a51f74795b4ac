"""What the supervisor keeps of an engine request, so that a restarted engine can resume it."""

import dataclasses
from collections import deque
from typing import Protocol

from llmc.runtime.messages.request import EngineRequest, Finish, RequestError
from llmc.runtime.messages.step import SampledToken


class Listener(Protocol):
    """Follows one engine request until it finishes, fails or is cancelled. A restart repeats no call."""

    def on_start(self, cached_tokens: int) -> None: ...
    def on_scores(self, samples: list[SampledToken]) -> None: ...
    def on_token(self, token: int, sampled: SampledToken | None) -> None: ...
    def on_finish(self, reason: Finish) -> None: ...
    def on_failure(self, error: RequestError) -> None: ...


@dataclasses.dataclass(slots=True)
class RequestState:
    request: EngineRequest
    listener: Listener
    output: list[int] = dataclasses.field(default_factory=list)
    scored: int = 0  # prompt tokens whose logprobs have arrived
    started: bool = False  # in any engine
    sent: bool = False  # to the present engine
    reached_model: bool = False  # in the present engine
    held: bool = False  # back from the engine, until one of its siblings ends
    siblings: "deque[RequestState] | None" = None  # those that were submitted with it and have been held back
    suspicion: int = 0  # for the engines that failed while it was running, since it was last cleared
    suspected_at: int = 0  # the length of its output at the last of those failures

    def remainder(self) -> EngineRequest:
        """The request, with its progress so far."""
        if not self.started:
            return self.request
        scored = None if self.request.scored is None else self.scored
        return dataclasses.replace(self.request, output=self.output, scored=scored)
