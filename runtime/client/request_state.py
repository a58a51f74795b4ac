"""What the supervisor keeps of an order, so that another engine can carry it on."""

import dataclasses
from typing import Protocol

from llmc.runtime.messages.request import EngineRequest, Finish, RequestError
from llmc.runtime.messages.step import SampledToken


class Listener(Protocol):
    """Hears of one order until it finishes, fails or is cancelled. Nothing is heard twice, even across a restart."""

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
    scored: int = 0
    started: bool = False  # in any engine
    sent: bool = False  # to the present engine
    reached_model: bool = False  # in the present engine
    suspect: bool = False

    def remainder(self) -> EngineRequest:
        if not self.started:
            return self.request
        scored = None if self.request.scored is None else self.scored
        return dataclasses.replace(self.request, output=self.output, scored=scored)
