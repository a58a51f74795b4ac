"""A response, and the events that stream it."""

import itertools
import secrets
import time
from collections.abc import Callable, Mapping
from typing import Any

import pydantic_core

from llmc.runtime.client.generation import Usage
from llmc.runtime.messages.request import RequestError
from llmc.runtime.server.protocol import Json
from llmc.runtime.server.protocols.blocks import Block, BlockReply
from llmc.runtime.server.protocols.openai import error_object
from llmc.runtime.server.protocols.responses.request import ResponsesRequest
from llmc.runtime.server.protocols.responses.tools import CUSTOM_KEY, Callee

# By the type of an item: the start of its id, the events that bring its text, and the key of that text.
ITEM_TYPES = {
    "message": ("msg", "response.output_text", "text"),
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
}


class ResponsesReply(BlockReply):
    def __init__(
        self, fields: ResponsesRequest, model: str, callees: Mapping[str, Callee], on_result: Callable[[Json], None]
    ) -> None:
        """`callees` are by the names that the model knows."""
        super().__init__(f"resp_{secrets.token_hex(16)}", fields.stream)
        self._callees, self._on_result = callees, on_result
        self._numbers = itertools.count()
        self._output: list[Json] = []
        self._item: Json = {}  # the one under way, as it began
        self._place: Json = {}  # what its events say of where they belong
        echoed = ("instructions", "previous_response_id", "max_output_tokens", "parallel_tool_calls", "metadata")
        self._head = {"id": self.id, "object": "response", "created_at": int(time.time()), "model": model}
        self._head |= fields.model_dump(include={*echoed, "temperature", "top_p", "store", "reasoning"})
        self._head |= fields.model_dump(include={"tools", "tool_choice"}, exclude_none=True)
        self._head["tools"] = [tool for tool in self._head["tools"] if "name" in tool]  # type: ignore[attr-defined]

    def emit(self, kind: str, **fields: Any) -> None:
        super().emit(kind, sequence_number=next(self._numbers), **fields)

    def error(self, error: RequestError) -> Json:
        return error_object(error)

    def opening(self, usage: Usage) -> str:
        self.emit("response.created", response=self._response("in_progress"))
        return self.keep_alive()

    def keep_alive(self) -> str:
        """An event, since Codex's idle timer takes no notice of comments."""
        self.emit("response.in_progress", response=self._response("in_progress"))
        return self.take_emitted()

    def closing(self, usage: Usage) -> str:
        response = self.result(usage)
        self.emit(f"response.{response['status']}", response=response)
        return self.take_emitted()

    def failure(self, error: RequestError) -> str:
        code = "invalid_prompt" if error.status == 400 else "server_error"
        self.emit("response.failed", response=self._response("failed", error={"code": code, "message": str(error)}))
        return self.take_emitted()

    def result(self, usage: Usage) -> Json:
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        if self.finished.reason == "length":
            response = self._response("incomplete", usage=counts, incomplete_details={"reason": "max_output_tokens"})
        else:
            response = self._response("completed", usage=counts)
        self._on_result(response)
        return response

    def begin(self, block: Block) -> None:
        if block.kind == "call":
            callee = self._callees[block.name]
            kind = "custom_tool_call" if callee.custom else "function_call"
            fields: Json = {"call_id": block.call_id, "name": callee.name, ITEM_TYPES[kind][2]: ""}
            fields |= {"namespace": callee.namespace} if callee.namespace else {}
        elif block.kind == "text":
            kind, fields = "message", {"role": "assistant", "content": []}
        else:
            kind, fields = "reasoning", {"summary": [], "content": []}
        self._item = {"id": f"{ITEM_TYPES[kind][0]}_{secrets.token_hex(16)}", "type": kind, **fields}
        self._place = {"item_id": self._item["id"], "output_index": block.index}
        self.emit("response.output_item.added", output_index=block.index, item=self._item | {"status": "in_progress"})
        if block.kind != "call":
            self._place["content_index"] = 0
            self.emit("response.content_part.added", part=_part(block), **self._place)

    def extend(self, block: Block, text: str) -> None:
        if self._item["type"] != "custom_tool_call":  # whose input is known only once its JSON is whole
            self._emit_text("delta", delta=text)

    def end(self, block: Block, *, cut: bool) -> None:
        kind, text = self._item["type"], block.text
        if kind == "custom_tool_call":
            text = _custom_input(text)
            self._emit_text("delta", delta=text)
        whole: Json = {ITEM_TYPES[kind][2]: text}
        self._emit_text("done", **whole)
        if block.kind != "call":
            whole = {"content": [_part(block)]}
            self.emit("response.content_part.done", part=whole["content"][0], **self._place)
        self._output.append(self._item | whole | {"status": "incomplete" if cut else "completed"})
        self.emit("response.output_item.done", output_index=block.index, item=self._output[-1])

    def _emit_text(self, stage: str, **fields: Any) -> None:
        kind = self._item["type"]
        self.emit(
            f"{ITEM_TYPES[kind][1]}.{stage}", **self._place, **fields, **{"logprobs": []} if kind == "message" else {}
        )

    def _response(self, status: str, **fields: Any) -> Json:
        unset = dict.fromkeys(("error", "incomplete_details", "usage"))
        return self._head | unset | {"status": status, "output": self._output} | fields


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _custom_input(arguments: str) -> str:
    """The one string in the arguments or, if the model wrote something else, all of them."""
    try:
        value = pydantic_core.from_json(arguments, allow_partial="trailing-strings")
    except (ValueError, TypeError):
        return arguments
    return value[CUSTOM_KEY] if isinstance(value, dict) and isinstance(value.get(CUSTOM_KEY), str) else arguments
