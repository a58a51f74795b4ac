"""A message, the events that stream it, and Anthropic's errors."""

import hashlib
import secrets

import pydantic_core

from llmc.runtime.client.generation import Usage
from llmc.runtime.frontend.chat_prompt import NOT_AN_OBJECT
from llmc.runtime.messages.request import PromptTooLong, RequestError
from llmc.runtime.server.protocol import Json, dumps
from llmc.runtime.server.protocols.blocks import Block, BlockReply

ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
DELTAS = {"text": ("text_delta", "text"), "reasoning": ("thinking_delta", "thinking")}


def error_object(error: RequestError) -> Json:
    kind = ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = str(error)
    if isinstance(error, PromptTooLong):  # on these words Claude Code shortens the conversation
        message = f"prompt is too long: {error.prompt_tokens} tokens > {error.longest - 1} maximum. {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessagesReply(BlockReply):
    def __init__(self, model: str, stream: bool) -> None:
        super().__init__(f"msg_{secrets.token_hex(16)}", stream)
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": model}
        self._content: list[Json] = []

    def error(self, error: RequestError) -> Json:
        return error_object(error)

    def opening(self, usage: Usage) -> str:
        unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        self.emit("message_start", message=self._head | unfinished | {"usage": _usage(usage) | {"output_tokens": 0}})
        return self.take_emitted()

    def keep_alive(self) -> str:
        self.emit("ping")
        return self.take_emitted()

    def closing(self, usage: Usage) -> str:
        self.emit("message_delta", delta=self._stop(), usage=_usage(usage))
        self.emit("message_stop")
        return self.take_emitted()

    def failure(self, error: RequestError) -> str:
        self.emit("error", error=error_object(error)["error"])
        return self.take_emitted()

    def result(self, usage: Usage) -> Json:
        return self._head | {"content": self._content} | self._stop() | {"usage": _usage(usage)}

    def begin(self, block: Block) -> None:
        self.emit("content_block_start", index=block.index, content_block=_content_block(block))

    def extend(self, block: Block, text: str) -> None:
        kind, key = DELTAS.get(block.kind, ("input_json_delta", "partial_json"))
        self.emit("content_block_delta", index=block.index, delta={"type": kind, key: text})

    def end(self, block: Block, *, cut: bool) -> None:
        self._content.append(whole := _content_block(block, cut))
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": whole["signature"]}
            self.emit("content_block_delta", index=block.index, delta=delta)
        self.emit("content_block_stop", index=block.index)

    def _stop(self) -> Json:
        stop = self.finished.stop_string
        return {"stop_reason": "stop_sequence" if stop else STOP_REASONS[self.finished.reason], "stop_sequence": stop}


def _content_block(block: Block, cut: bool = False) -> Json:
    text = block.text
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(text or "{}", cut)}
    # Clients drop thinking that has no signature. llmc never checks one.
    return {"type": "thinking", "thinking": text, "signature": text and hashlib.sha256(text.encode()).hexdigest()}


def _input(arguments: str, cut: bool) -> Json:
    """It must be an object, whatever the model wrote."""
    try:
        value = pydantic_core.from_json(arguments, allow_partial=cut)
        dumps(value)  # refuses NaN
    except (ValueError, TypeError):
        value = None
    return value if isinstance(value, dict) else {NOT_AN_OBJECT: arguments}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
    }
