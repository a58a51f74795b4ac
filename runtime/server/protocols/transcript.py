"""Gathers the pieces of a conversation, as Responses and Messages send them, into chat messages."""

from dataclasses import dataclass, field
from typing import Any

from llmc.runtime.frontend.conversation import MAX_MESSAGES, Message
from llmc.runtime.frontend.validation import parse_request
from llmc.runtime.messages.request import RequestError
from llmc.runtime.server.protocol import Json


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


@dataclass
class Answer:
    """An assistant's turn, while its pieces are still coming."""

    reasoning: list[str] = field(default_factory=list)
    parts: list[Json] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def add_call(self, id: str, name: str, arguments: str | Json) -> None:
        self.calls.append({"id": id, "function": {"name": name, "arguments": arguments}})


class Transcript:
    def __init__(self, param: str) -> None:
        """`param` is the field to blame for a bad message."""
        self._param = param
        self._messages: list[Message] = []
        self._answer: Answer | None = None
        self._images: list[Json] = []  # from tools' results. Templates take images only from the user.

    def add(self, role: str, parts: list[Json]) -> None:
        self.end_turn()
        self._append(role=role, content=parts)

    def add_result(self, call_id: str, parts: list[Json]) -> None:
        self._end_answer()
        self._images += [part for part in parts if part["type"] != "text"]
        self._append(role="tool", tool_call_id=call_id, content=[part for part in parts if part["type"] == "text"])

    def answer(self) -> Answer:
        """The assistant's turn that is under way, or a new one."""
        if not self._answer:
            self.end_turn()
            self._answer = Answer()
        return self._answer

    def end_turn(self) -> None:
        self._end_answer()
        if images := self._images:
            self._images = []
            self._append(role="user", content=images)

    def messages(self) -> list[Message]:
        self.end_turn()
        if not self._messages:
            raise RequestError(f"{self._param}: there is no message to answer.", self._param)
        return self._messages

    def _end_answer(self) -> None:
        if answer := self._answer:
            self._answer, reasoning = None, "\n".join(answer.reasoning) or None
            self._append(role="assistant", content=answer.parts, tool_calls=answer.calls, reasoning=reasoning)

    def _append(self, **fields: Any) -> None:
        if len(self._messages) == MAX_MESSAGES:
            raise RequestError(f"{self._param}: there are over {MAX_MESSAGES} messages, the limit.", self._param)
        try:
            self._messages.append(parse_request(Message, fields))
        except RequestError as error:
            raise RequestError(f"{self._param}: {str(error).partition(': ')[2]}", self._param) from None
