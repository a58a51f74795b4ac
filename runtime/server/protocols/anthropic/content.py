"""The Messages API's content blocks, and the chat messages that they become."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from llmc.runtime.frontend.validation import Fields
from llmc.runtime.server.protocol import Json
from llmc.runtime.server.protocols.transcript import Transcript, image_part, text_part

# Claude Code starts its system prompt with this block. It differs between requests, and so defeats the prefix cache.
BILLING_HEADER = "x-anthropic-billing-header:"
# The kinds that are read, and the fields that each needs.
NEEDED = {
    "text": ("text",),
    "image": ("source",),
    "document": ("source",),
    "thinking": ("thinking",),
    "tool_use": ("id", "name"),
    "tool_result": ("tool_use_id",),
    "tool_reference": ("tool_name",),
}
ROLE_OF = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}


def _as_blocks(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class Source(Fields):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""


class ContentBlock(Fields):
    type: str
    text: str = ""
    thinking: str = ""
    source: Source | None = None
    title: str | None = None  # of a document
    context: str | None = None
    id: str = ""
    name: str = ""
    input: Json = Field({})
    tool_use_id: str = ""
    tool_name: str = ""
    content: "Blocks" = Field([])
    is_error: bool = False

    @model_validator(mode="before")
    @classmethod
    def _skip_unreadable(cls, value: Any) -> Any:
        """Only Anthropic can read redacted thinking, and what its hosted tools did."""
        kind = value.get("type") if isinstance(value, dict) else None
        if not isinstance(kind, str) or kind in NEEDED:
            return value
        if kind == "redacted_thinking" or kind.endswith(("_tool_use", "_tool_result")):
            return {"type": kind}
        raise ValueError(f"llmc cannot read a block of type {kind[:64]}")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if missing := [name for name in NEEDED.get(self.type, ()) if name not in self.model_fields_set]:
            raise ValueError(f"a {self.type} block needs {missing[0]}")
        if self.type == "document" and self.source and self.source.type != "text":
            raise ValueError("llmc reads only documents of plain text")
        return self


Blocks = Annotated[list[ContentBlock], Field(fail_fast=True), BeforeValidator(_as_blocks)]


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Blocks

    @model_validator(mode="after")
    def _check(self) -> Self:
        for block in self.content:
            if ROLE_OF.get(block.type, self.role) != self.role:
                raise ValueError(f"a {block.type} block belongs in a message from the {ROLE_OF[block.type]}")
        return self


def add_system(transcript: Transcript, blocks: Iterable[ContentBlock]) -> None:
    """Only the header's line is dropped, as a proxy may have joined the blocks."""
    parts = _parts(blocks)
    for part in parts:
        if part.get("text", "").startswith(BILLING_HEADER):
            part["text"] = part["text"].partition("\n")[2]
    if parts := [part for part in parts if part.get("text") != ""]:
        transcript.add("system", parts)


def add_turn(transcript: Transcript, turn: Turn) -> None:
    if turn.role == "system":
        return add_system(transcript, turn.content)
    if turn.role == "assistant":
        answer = transcript.answer()
        answer.parts += _parts(turn.content)
        answer.reasoning += [block.thinking for block in turn.content if block.thinking]
        for block in turn.content:
            if block.type == "tool_use":
                answer.add_call(block.id, block.name, block.input)
        return
    results = [block for block in turn.content if block.type == "tool_result"]
    for result in results:
        transcript.add_result(result.tool_use_id, [*[text_part("Error:")] * result.is_error, *_parts(result.content)])
    if (parts := _parts(turn.content)) or not results:
        transcript.add("user", parts)


def _parts(blocks: Iterable[ContentBlock]) -> list[Json]:
    parts = []
    for block in blocks:
        if block.type in ("text", "tool_reference"):
            parts.append(text_part(block.text or block.tool_name))
        elif block.type == "document" and block.source:
            parts.append(text_part("\n".join(filter(None, [block.title, block.context, block.source.data]))))
        elif block.type == "image" and (source := block.source):
            parts.append(image_part(source.url or f"data:{source.media_type};base64,{source.data}"))
    return parts
