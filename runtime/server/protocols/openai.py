"""OpenAI's chat completions, completions and models, and vLLM's routes for the tokenizer."""

import math
import secrets
import time
from abc import abstractmethod
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii as quote

from starlette.requests import Request
from starlette.responses import Response

from llmc.runtime.client.generation import Usage
from llmc.runtime.client.outputs import Delta, Output, fill_outputs, to_delta
from llmc.runtime.frontend.events import Logprob, TextDelta, ToolCallDelta, Update
from llmc.runtime.frontend.prompt import Prompt
from llmc.runtime.frontend.requests import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    TokenizeRequest,
)
from llmc.runtime.frontend.validation import parse_request
from llmc.runtime.messages.request import PromptTooLong, RequestError
from llmc.runtime.server.api import Api
from llmc.runtime.server.protocol import BATCH, Handler, Json, Protocol, Reply, dumps, dumps_gradually
from llmc.runtime.server.responses import json_response

MAX_TOKENIZE_BYTES = 4 << 20
MAX_DETOKENIZED_BYTES = 16 << 20  # a token can stand for a hundred
LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
ERROR_TYPES = {401: "authentication_error", 408: "timeout_error", 429: "rate_limit_error"}
DONE = "data: [DONE]\n\n"


def error_object(error: RequestError) -> Json:
    kind = ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "invalid_request_error")
    message = str(error)
    if isinstance(error, PromptTooLong):  # LiteLLM knows an overflow by these words, and not by its code
        message = f"This model's maximum context length is {error.longest} tokens. {message}"
    return {"error": {"message": message, "type": kind, "param": error.param, "code": error.code}}


class OpenAIReply(Reply):
    """What both kinds of completion share. A subclass says what a choice looks like."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    around_text: tuple[str, str]  # the JSON of a streamed choice that has only text: after its index, and at its end

    def __init__(self, api: Api, fields: GenerationRequest, prompt: Prompt) -> None:
        self.id, self.stream = self.id_prefix + secrets.token_hex(12), fields.stream
        self._token_bytes, self._n, self._with_logprobs = (
            api.client.token_bytes,
            fields.n,
            prompt.top_logprobs is not None,
        )
        self._include_usage = bool(fields.stream_options and fields.stream_options.include_usage)
        model = prompt.adapter or api.model_name
        self._head = {"id": self.id, "object": self.chunk_object, "created": int(time.time()), "model": model}
        self._before = f'data: {dumps(self._head)[:-1]},"choices":['
        self._after = '],"usage":null}\n\n' if self._include_usage else "]}\n\n"

    def whole(self, updates: Sequence[Update], usage: Usage) -> Json:
        outputs = [Output(index, 0) for index in range(1 + max(update.index for update in updates))]
        fill_outputs(outputs, updates)
        choices = [self._whole_choice(output) for output in outputs]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": _usage(usage)}

    def error(self, error: RequestError) -> Json:
        return error_object(error)

    def opening(self, usage: Usage) -> str:
        return ""

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def chunks(self, updates: Sequence[Update]) -> str:
        """One chunk for each update. The usual one, of plain text, is pasted together: `dumps` takes far longer."""
        before, (middle, end), after, chunks = self._before, self.around_text, self._after, ""
        for update in updates:
            events = update.events
            if len(events) == 1 and type(event := events[0]) is TextDelta and not update.logprobs:
                text = event.text
            elif not (events or update.logprobs):
                text = ""
            else:
                choice = self._chunk_choice(to_delta(update))
                chunks += (
                    before + ("".join(dumps_gradually(choice)) if update.logprobs[BATCH:] else dumps(choice)) + after
                )
                continue
            chunks += f'{before}{{"index":{update.index}{middle}{quote(text)}{end}{after}'
        return chunks

    def closing(self, usage: Usage) -> str:
        if not self._include_usage:
            return DONE
        return f"data: {dumps(self._head | {'choices': [], 'usage': _usage(usage)})}\n\n{DONE}"

    def failure(self, error: RequestError) -> str:
        return f"data: {dumps(error_object(error))}\n\n{DONE}"

    def _name(self, token: int) -> str:
        """A token that is not whole characters is written as its bytes, so that no two get the same name."""
        piece = self._token_bytes(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    @abstractmethod
    def _whole_choice(self, output: Output) -> Json: ...

    @abstractmethod
    def _chunk_choice(self, delta: Delta) -> Json: ...


class CompletionReply(OpenAIReply):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"
    around_text = ',"text":', ',"logprobs":null,"finish_reason":null}'

    def _whole_choice(self, output: Output | Delta) -> Json:
        logprobs = self._logprobs(output.logprobs) if self._with_logprobs else None
        return {"index": output.index, "text": output.text, "logprobs": logprobs, "finish_reason": output.finish_reason}

    def _chunk_choice(self, delta: Delta) -> Json:
        return self._whole_choice(delta)

    def _logprobs(self, entries: Sequence[Logprob]) -> Json:
        return {
            "tokens": (self._name(entry.token) for entry in entries),
            "token_logprobs": (None if entry.logprob is None else _finite(entry.logprob) for entry in entries),
            "top_logprobs": map(self._top, entries),
            "text_offset": [entry.offset for entry in entries],
        }

    def _top(self, entry: Logprob) -> dict[str, float] | None:
        if entry.logprob is None:
            return None
        top: dict[str, float] = {}
        for token, logprob in (*entry.top, (entry.token, entry.logprob)):
            top.setdefault(self._name(token), _finite(logprob))  # of two tokens with one name, the likelier
        return top


class ChatReply(OpenAIReply):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    around_text = ',"delta":{"content":', '},"logprobs":null,"finish_reason":null}'

    def opening(self, usage: Usage) -> str:
        delta = {"role": "assistant", "content": ""}
        return "".join(
            self._before
            + dumps({"index": index, "delta": delta, "logprobs": None, "finish_reason": None})
            + self._after
            for index in range(self._n)
        )

    def _whole_choice(self, output: Output) -> Json:
        message: Json = {"role": "assistant", "content": output.text, "refusal": None}
        message |= _reasoning(output.reasoning)
        if output.tool_calls:
            message["content"] = output.text or None
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in output.tool_calls
            ]
        return self._choice(output, "message", message)

    def _chunk_choice(self, delta: Delta) -> Json:
        change: Json = {"content": delta.text} if delta.text else {}
        change |= _reasoning(delta.reasoning)
        if delta.tool_calls:
            change["tool_calls"] = [_call_part(part) for part in delta.tool_calls]
        return self._choice(delta, "delta", change)

    def _choice(self, source: Output | Delta, key: str, body: Json) -> Json:
        logprobs = None
        if self._with_logprobs:
            content = (
                self._entry(entry.token, entry.logprob or 0.0)
                | {"top_logprobs": [self._entry(*other) for other in entry.top]}
                for entry in source.logprobs
            )
            logprobs = {"content": content, "refusal": None}
        return {"index": source.index, key: body, "logprobs": logprobs, "finish_reason": source.finish_reason}

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._name(token), "logprob": _finite(logprob), "bytes": list(self._token_bytes(token))}


def _reasoning(text: str) -> Json:
    """Some clients read vLLM's key, and others DeepSeek's."""
    return {"reasoning": text, "reasoning_content": text} if text else {}


def _call_part(part: ToolCallDelta) -> Json:
    if part.name is None:
        return {"index": part.number, "function": {"arguments": part.arguments}}
    function = {"name": part.name, "arguments": part.arguments}
    return {"index": part.number, "id": part.id, "type": "function", "function": function}


def _finite(logprob: float) -> float:
    return min(max(logprob, LEAST_LOGPROB), 0.0) if math.isfinite(logprob) else LEAST_LOGPROB


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


# ---- Routes


def _generating(kind: type[ChatRequest | CompletionRequest], reply: type[OpenAIReply]) -> Handler:
    async def handler(api: Api, request: Request) -> Response:
        def read(body: Json) -> tuple[Prompt, Reply]:
            fields = parse_request(kind, body)
            prompt = api.for_model(fields.to_prompt(), fields.model)
            return prompt, reply(api, fields, prompt)

        return await api.generate(request, read)

    return handler


def _model_object(api: Api, name: str) -> Json:
    model = {"id": name, "object": "model", "created": api.started_at, "owned_by": "llmc"}
    return model | {
        "max_model_len": api.client.max_model_len,
        "parent": None if name in api.base_names else api.model_name,
    }


async def _models(api: Api, request: Request) -> Response:
    return json_response({"object": "list", "data": [_model_object(api, name) for name in api.model_names]})


async def _model(api: Api, request: Request) -> Response:
    if (name := request.path_params["name"]) not in api.model_names:
        raise api.unknown_model(name)
    return json_response(_model_object(api, name))


async def _tokenize(api: Api, request: Request) -> Response:
    def read(body: Json) -> tuple[Prompt, None]:
        return parse_request(TokenizeRequest, body).to_prompt(), None

    def respond(prompt: Prompt) -> Response:
        tokens = api.client.tokenize(prompt)
        return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": api.client.max_model_len})

    response, _ = await api.process(request, read, respond, limit=MAX_TOKENIZE_BYTES)
    return response


async def _detokenize(api: Api, request: Request) -> Response:
    def respond(body: Json) -> Response:
        tokens = parse_request(DetokenizeRequest, body).tokens
        return json_response({"prompt": api.client.detokenize(tokens, MAX_DETOKENIZED_BYTES)})

    return await api.parse(request, respond, MAX_TOKENIZE_BYTES)


OPENAI = Protocol(
    routes={
        ("POST", "/v1/chat/completions"): _generating(ChatRequest, ChatReply),
        ("POST", "/v1/completions"): _generating(CompletionRequest, CompletionReply),
        ("GET", "/v1/models"): _models,
        ("GET", "/v1/models/{name:path}"): _model,
        ("POST", "/tokenize"): _tokenize,
        ("POST", "/detokenize"): _detokenize,
    },
    error_object=error_object,
)
