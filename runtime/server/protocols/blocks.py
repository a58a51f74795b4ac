"""What Responses and Messages share: a reply is a row of blocks, and each ends before the next begins."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from llmc.runtime.client.generation import Usage
from llmc.runtime.frontend.events import Event, Finished, TextDelta, ToolCallDelta, Update, joined
from llmc.runtime.server.protocol import Json, Reply, dumps


@dataclass(slots=True)
class Block:
    kind: Literal["text", "reasoning", "call"]
    index: int
    call_id: str = ""
    name: str = ""  # of the function
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class BlockReply(Reply):
    """One choice. A subclass `emit`s the events of its protocol, and gathers the whole reply as it goes."""

    opens_while_waiting = True

    def __init__(self, id: str, stream: bool) -> None:
        self.id, self.stream = id, stream
        self.finished = Finished("stop")
        self._block: Block | None = None
        self._emitted: list[str] = []

    def whole(self, updates: Sequence[Update], usage: Usage) -> Json:
        self._add(joined(event for update in updates for event in update.events))
        return self.result(usage)

    def chunks(self, updates: Sequence[Update]) -> str:
        self._add(event for update in updates for event in update.events)
        return self.take_emitted()

    def emit(self, kind: str, **fields: Any) -> None:
        if self.stream:
            self._emitted.append(f"event: {kind}\ndata: {dumps({'type': kind, **fields})}\n\n")

    def take_emitted(self) -> str:
        emitted, self._emitted = self._emitted, []
        return "".join(emitted)

    @abstractmethod
    def begin(self, block: Block) -> None: ...

    @abstractmethod
    def extend(self, block: Block, text: str) -> None: ...

    @abstractmethod
    def end(self, block: Block, *, cut: bool) -> None: ...

    @abstractmethod
    def result(self, usage: Usage) -> Json:
        """The whole reply, once every block has ended."""

    def _add(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, Finished):
                self._finish(event)
            elif isinstance(event, ToolCallDelta):
                block = self._next("call", event.id or "", event.name) if event.name else self._current("call")
                if event.arguments:
                    self._extend(block, event.arguments)
            else:
                self._extend(self._current("text" if isinstance(event, TextDelta) else "reasoning"), event.text)

    def _finish(self, finished: Finished) -> None:
        """An agent takes a reply with neither text nor a call for an unfinished turn, so an empty text is given."""
        self.finished, cut = finished, finished.reason == "length"
        if not cut and (not self._block or self._block.kind == "reasoning"):
            self._extend(self._next("text"), "")
        if block := self._block:
            self.end(block, cut=cut or (block.kind == "call" and finished.reason != "tool_calls"))

    def _current(self, kind: Literal["text", "reasoning", "call"]) -> Block:
        return self._block if self._block and self._block.kind == kind else self._next(kind)

    def _next(self, kind: Literal["text", "reasoning", "call"], call_id: str = "", name: str = "") -> Block:
        if self._block:
            self.end(self._block, cut=False)
        self._block = Block(kind, self._block.index + 1 if self._block else 0, call_id, name)
        self.begin(self._block)
        return self._block

    def _extend(self, block: Block, text: str) -> None:
        block.pieces.append(text)
        self.extend(block, text)
