"""What the supervisor keeps of an order, so that another engine can carry it on."""

import dataclasses
from typing import Protocol

from llmc.runtime.messages.request import Finish, Order, RequestError
from llmc.runtime.messages.step import Draw


class Listener(Protocol):
    """Hears of one order until it finishes, fails or is cancelled. Nothing is heard twice, even across a restart."""

    def on_start(self, cached_tokens: int) -> None: ...
    def on_scores(self, draws: list[Draw]) -> None: ...
    def on_token(self, token: int, draw: Draw | None) -> None: ...
    def on_finish(self, reason: Finish) -> None: ...
    def on_failure(self, error: RequestError) -> None: ...


@dataclasses.dataclass(slots=True)
class Ticket:
    order: Order
    listener: Listener
    output: list[int] = dataclasses.field(default_factory=list)
    scored: int = 0
    started: bool = False  # in any engine
    sent: bool = False  # to the present engine
    reached_model: bool = False  # in the present engine
    suspect: bool = False

    def remainder(self) -> Order:
        if not self.started:
            return self.order
        scored = None if self.order.scored is None else self.scored
        return dataclasses.replace(self.order, output=self.output, scored=scored)
