"""OpenAI's reply objects, whole and as server-sent events."""

import json
import math
import time
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii as quote
from typing import Any

from llmc.runtime.client.generation import Delta, Generation, Logprob, Output
from llmc.runtime.frontend.parsers.tool_calls import CallDelta
from llmc.runtime.messages.request import RequestError

Json = dict[str, Any]
LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
ERROR_TYPES = {401: "authentication_error", 408: "timeout_error", 429: "rate_limit_error"}

# ASCII only: some clients also break lines at U+2028 and U+0085.
dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def error_object(error: RequestError) -> Json:
    kind = ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def _finite(logprob: float) -> float:
    return min(max(logprob, LEAST_LOGPROB), 0.0) if math.isfinite(logprob) else LEAST_LOGPROB


class Reply:
    """Formats one generation. A subclass says what a choice looks like."""

    whole_kind: str
    chunk_kind: str
    plain_choice: str  # a streamed choice with only text, as a format for (index, quoted text)

    def __init__(self, generation: Generation, model: str, include_usage: bool) -> None:
        self._generation = generation
        self._piece = generation.tokenizer.piece
        self._with_logprobs = generation.prepared.engine_requests[0].sampling.top_logprobs is not None
        self._include_usage = include_usage
        self._head: Json = {"id": generation.id, "object": self.chunk_kind, "created": int(time.time()), "model": model}
        self._before = f'data: {dumps(self._head)[:-1]},"choices":['
        self._after = '],"usage":null}\n\n' if include_usage else "]}\n\n"

    def whole(self, outputs: Sequence[Output]) -> Json:
        choices = [self._whole_choice(output) for output in outputs]
        return self._head | {"object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def opening(self) -> str:
        return ""

    def events(self, deltas: Sequence[Delta]) -> str:
        """The per-token path: a delta of plain text builds no objects."""
        events = ""
        for delta in deltas:
            if delta.logprobs or delta.tool_calls or delta.finish_reason:
                choice = dumps(self._chunk_choice(delta))
            else:
                choice = self.plain_choice % (delta.index, quote(delta.text))
            events += self._before + choice + self._after
        return events

    def closing(self) -> str:
        usage = f"data: {dumps(self._head | {'choices': [], 'usage': self._usage()})}\n\n" * self._include_usage
        return usage + "data: [DONE]\n\n"

    def _usage(self) -> Json:
        prompt, cached, completion = self._generation.usage
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _name(self, token: int) -> str:
        """A token that is not whole characters is written as its bytes, so that no two get the same name."""
        piece = self._piece(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def _whole_choice(self, output: Output) -> Json:
        raise NotImplementedError

    def _chunk_choice(self, delta: Delta) -> Json:
        raise NotImplementedError


class CompletionReply(Reply):
    whole_kind = chunk_kind = "text_completion"
    plain_choice = '{"index":%d,"text":%s,"logprobs":null,"finish_reason":null}'

    def _whole_choice(self, output: Output | Delta) -> Json:
        logprobs = self._logprobs(output.logprobs) if self._with_logprobs else None
        return {"index": output.index, "text": output.text, "logprobs": logprobs, "finish_reason": output.finish_reason}

    def _chunk_choice(self, delta: Delta) -> Json:
        return self._whole_choice(delta)

    def _logprobs(self, entries: Sequence[Logprob]) -> Json:
        return {
            "tokens": [self._name(entry.token) for entry in entries],
            "token_logprobs": [None if entry.logprob is None else _finite(entry.logprob) for entry in entries],
            "top_logprobs": [self._top(entry) for entry in entries],
            "text_offset": [entry.offset for entry in entries],
        }

    def _top(self, entry: Logprob) -> dict[str, float] | None:
        if entry.logprob is None:
            return None
        top: dict[str, float] = {}
        for token, logprob in (*entry.top, (entry.token, entry.logprob)):
            top.setdefault(self._name(token), _finite(logprob))  # of two tokens spelt alike, the likelier
        return top


class ChatReply(Reply):
    whole_kind, chunk_kind = "chat.completion", "chat.completion.chunk"
    plain_choice = '{"index":%d,"delta":{"content":%s},"logprobs":null,"finish_reason":null}'

    def opening(self) -> str:
        delta = {"role": "assistant", "content": ""}
        return "".join(
            self._before
            + dumps({"index": index, "delta": delta, "logprobs": None, "finish_reason": None})
            + self._after
            for index in range(len(self._generation.choices))
        )

    def _whole_choice(self, output: Output) -> Json:
        message: Json = {"role": "assistant", "content": output.text, "refusal": None}
        if output.tool_calls:
            message["content"] = output.text or None
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in output.tool_calls
            ]
        return self._choice(output, "message", message)

    def _chunk_choice(self, delta: Delta) -> Json:
        change: Json = {"content": delta.text} if delta.text else {}
        if delta.tool_calls:
            change["tool_calls"] = [_call_part(part) for part in delta.tool_calls]
        return self._choice(delta, "delta", change)

    def _choice(self, source: Output | Delta, key: str, body: Json) -> Json:
        logprobs = None
        if self._with_logprobs:
            content = [
                self._entry(entry.token, entry.logprob or 0.0)
                | {"top_logprobs": [self._entry(*other) for other in entry.top]}
                for entry in source.logprobs
            ]
            logprobs = {"content": content, "refusal": None}
        return {"index": source.index, key: body, "logprobs": logprobs, "finish_reason": source.finish_reason}

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._name(token), "logprob": _finite(logprob), "bytes": list(self._piece(token))}


def _call_part(part: CallDelta) -> Json:
    if part.name is None:
        return {"index": part.number, "function": {"arguments": part.arguments}}
    function = {"name": part.name, "arguments": part.arguments}
    return {"index": part.number, "id": part.id, "type": "function", "function": function}
