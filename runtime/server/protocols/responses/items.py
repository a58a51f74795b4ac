"""The Responses API's items: as a client sends them, as they are stored, and as chat messages."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

import pydantic_core
from pydantic import BeforeValidator, Field, model_validator

from llmc.runtime.frontend.conversation import MAX_MESSAGES
from llmc.runtime.frontend.validation import Fields, parse_request
from llmc.runtime.messages.request import RequestError
from llmc.runtime.server.body import MAX_BODY_BYTES
from llmc.runtime.server.protocol import Json
from llmc.runtime.server.protocols.responses.tools import CUSTOM_KEY, flat_name
from llmc.runtime.server.protocols.transcript import Transcript, image_part, text_part
from llmc.runtime.server.store import Store

MAX_ITEMS = 2 * MAX_MESSAGES
PREVIOUS_ID = re.compile(rb'\["(\w+)"')  # at the start of a stored history
# The kinds that are read, and the fields that each needs. The others are traces of OpenAI's hosted tools.
NEEDED = {
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name"),
    "custom_tool_call": ("call_id", "name"),
    "function_call_output": ("call_id", "output"),
    "custom_tool_call_output": ("call_id", "output"),
    "item_reference": ("id",),
}
TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


class Part(Fields):
    type: str
    text: str | None = None
    refusal: str = ""
    image_url: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type not in (*TEXT_TYPES, "refusal", "input_image"):
            raise ValueError(f"llmc takes only text and images, and this part has the type {self.type[:64]}")
        if self.type == "input_image" and not self.image_url:
            raise ValueError("an image needs an image_url, since llmc keeps no files")
        if self.type in TEXT_TYPES and self.text is None:
            raise ValueError("a text part needs text")
        return self

    def for_chat(self) -> Json:
        return image_part(self.image_url) if self.image_url else text_part(self.text or self.refusal)


def _as_parts(value: Any) -> Any:
    return [{"type": "input_text", "text": value}] if isinstance(value, str) else value


Parts = Annotated[list[Part], Field(fail_fast=True), BeforeValidator(_as_parts)]


class Item(Fields):
    type: str
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = Field([])
    summary: Parts = Field([])
    output: Parts = Field([])
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str = "{}"
    input: str = ""

    @model_validator(mode="before")
    @classmethod
    def _find_type(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        kind = value.get("type") or ("item_reference" if value.keys() - {"type"} == {"id"} else "message")
        if isinstance(kind, str) and kind in NEEDED:
            return value | {"type": kind}
        if kind in (*TEXT_TYPES, "input_image", "input_file") or {"role", "content"} <= value.keys():
            raise ValueError(f"{str(kind)[:64]} is no type of item. Content goes into an item of the type message")
        return {"type": kind}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if missing := [name for name in NEEDED.get(self.type, ()) if name not in self.model_fields_set]:
            raise ValueError(f"a {self.type} item needs {missing[0]}")
        return self


def add_items(transcript: Transcript, items: Iterable[Item]) -> None:
    """Reasoning, text and calls that follow one another are one turn. So is a text between a call and its output."""
    for item in items:
        if item.type.endswith("_output") and item.type in NEEDED:
            transcript.add_result(item.call_id, [part.for_chat() for part in item.output])
        elif item.type in ("function_call", "custom_tool_call"):
            arguments = item.arguments if item.type == "function_call" else {CUSTOM_KEY: item.input}
            transcript.answer().add_call(item.call_id, flat_name(item.name, item.namespace), arguments)
        elif item.type == "message" and item.role != "assistant":
            transcript.add(item.role or "user", [part.for_chat() for part in item.content])
        elif item.type == "message" or (item.type == "reasoning" and (item.content or item.summary)):
            if transcript.answer().parts and not transcript.answer().calls:
                transcript.end_turn()
            if item.type == "message":
                transcript.answer().parts += [part.for_chat() for part in item.content]
            else:
                transcript.answer().reasoning += [part.text or "" for part in item.content or item.summary]


class History:
    """Reads one request's earlier items from the store. A few bytes can name many, so their sum is bounded."""

    def __init__(self, store: Store) -> None:
        self._store, self._bytes, self._items = store, 0, 0

    def resolved(self, item: Item) -> Item:
        if item.type != "item_reference":
            return item
        return parse_request(Item, self._load("item", item.id or "", "input"))

    def before(self, response_id: str | None) -> list[Item]:
        """The input and output of that response, after those of every response before it."""
        turns = []
        while response_id is not None:
            response_id, *items = self._load("history", response_id, "previous_response_id")
            turns.append(items)
            self._items += len(items)
        return [parse_request(Item, item) for items in reversed(turns) for item in items]

    def _load(self, kind: str, id: str, param: str) -> Any:
        if (stored := self._store.get((kind, id))) is None:
            raise not_stored(id, param)
        self._bytes += len(stored)
        if self._bytes > MAX_BODY_BYTES or self._items > MAX_ITEMS:
            limits = f"{MAX_BODY_BYTES >> 20} MiB or {MAX_ITEMS} items"
            raise RequestError(f"{param}: the earlier items are over the limit of {limits}.", param)
        return pydantic_core.from_json(stored)


def stored_size(store: Store, body: Json) -> int:
    """About how many bytes `History` will read for a body that has not been validated. It parses none of them."""
    items = body["input"][:MAX_ITEMS] if isinstance(body.get("input"), list) else ()
    ids = (item.get("id") for item in items if isinstance(item, dict) and item.get("type") in (None, "item_reference"))
    size = sum(len(store.get(("item", id)) or b"") for id in ids if isinstance(id, str))
    id = body.get("previous_response_id")
    for _ in range(MAX_ITEMS):
        if not isinstance(id, str) or (history := store.get(("history", id))) is None:
            break
        size, id = size + len(history), (found := PREVIOUS_ID.match(history)) and found[1].decode()
    return min(size, MAX_BODY_BYTES)  # more is refused


def history_so_far(previous_id: str | None, items: Iterable[Item]) -> bytes:
    """A response's history is a JSON list: the id of the one before, its input, and its output, which comes later."""
    return pydantic_core.to_json([previous_id, *(item.model_dump(exclude_unset=True) for item in items)])[:-1]


def save(store: Store, history: bytes, response: Json) -> None:
    output = {item["id"]: pydantic_core.to_json(item) for item in response["output"]}
    store.put(("response", response["id"]), pydantic_core.to_json(response))
    store.put(("history", response["id"]), b",".join([history, *output.values()]) + b"]")
    for id, item in output.items():
        store.put(("item", id), item)


def not_stored(id: str, param: str | None) -> RequestError:
    message = f"{id[:100]!r} is not stored. It had store false, made room for newer ones, or came before a restart."
    code = "previous_response_not_found" if param == "previous_response_id" else "not_found"
    return RequestError(
        f"{param}: {message} Send the items themselves." if param else message, param, status=404, code=code
    )
