"""The engine as a Python object, for offline batches with no HTTP."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import os
import re
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

import numpy as np

from llmc.errors import LlmcError
from llmc.runtime.client.client import EngineClient, EngineSettings
from llmc.runtime.client.engine_process import EngineProcess
from llmc.runtime.client.generation import Generation
from llmc.runtime.client.outputs import Delta, Output, to_delta
from llmc.runtime.deploy.deployment import Deployment, prepare
from llmc.runtime.frontend.chat_settings import ChatSettings
from llmc.runtime.frontend.events import Update, vectors_of
from llmc.runtime.frontend.pooling_requests import EmbeddingRequest, RerankRequest, TextsRequest
from llmc.runtime.frontend.prepared import PreparedRequest
from llmc.runtime.frontend.prompt import Prompt, Text
from llmc.runtime.frontend.requests import ChatRequest, CompletionRequest, DetokenizeRequest
from llmc.runtime.frontend.validation import Request, parse_request
from llmc.runtime.messages.request import RequestError

Messages = Sequence[Mapping[str, Any]]
Result = TypeVar("Result")
NOT_OPTIONS = frozenset({"prompt", "messages", "stream", "stream_options"})
NOT_OPTIONS |= {"input", "encoding_format", "query", "documents", "top_n", "return_documents"}
URL = re.compile(r"data:|[a-z]+://", re.IGNORECASE)


class ClientThread:
    """An engine client on an event loop of its own, so that callers may block, or be inside another loop."""

    client: EngineClient

    def __init__(self, deployment: Deployment, settings: EngineSettings) -> None:
        self._owner = os.getpid()
        self._calls: set[concurrent.futures.Future[Any]] = set()
        self._closed = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="llmc", daemon=True)
        self._thread.start()
        try:
            self.call(self._open(deployment, settings))
        except BaseException:
            self.close()
            raise

    def call(self, work: Coroutine[Any, Any, Result]) -> Result:
        if self._closed or os.getpid() != self._owner:
            work.close()
            raise LlmcError("This LLM has been closed." if self._closed else "An LLM cannot be used after a fork.")
        try:
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        except RuntimeError:  # the loop has just been closed
            work.close()
            raise LlmcError("This LLM has been closed.") from None
        self._calls.add(future)
        try:
            if self._closed:  # `close` may have missed this call. A lock could deadlock in a signal handler.
                future.cancel()
            return future.result()
        except concurrent.futures.CancelledError:
            raise LlmcError("This LLM has been closed.") from None
        finally:
            future.cancel()  # after Ctrl-C, this is what frees the engine
            self._calls.discard(future)

    def cancel(self, generation: Generation) -> None:
        with contextlib.suppress(RuntimeError):  # the loop is closed, and so the generation has ended
            self._loop.call_soon_threadsafe(generation.cancel)

    def close(self) -> None:
        if self._closed or os.getpid() != self._owner:
            return
        self._closed = True
        asyncio.run_coroutine_threadsafe(self._close(), self._loop)
        if threading.current_thread() is not self._thread:  # the garbage collector may run this in any thread
            self._thread.join()
            self._loop.close()
        for future in list(self._calls):
            future.cancel()

    async def _open(self, deployment: Deployment, settings: EngineSettings) -> None:
        self.client = EngineClient([EngineProcess() for _ in range(deployment.replicas)], deployment, settings)
        await self.client.open()

    async def _close(self) -> None:
        try:
            if hasattr(self, "client"):
                await self.client.close()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
        finally:
            self._loop.stop()


class LLM:
    """A model in an engine process. Any thread may call it, and calls made at the same time share batches.

    >>> with llmc.LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    ...     print(llm.chat([{"role": "user", "content": "Hello!"}], max_tokens=32)[0].text)

    The arguments are those of `llmc serve`. A method's `options` are the fields of the HTTP request, where
    `model` names a LoRA adapter.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        model_lib: str | Path | None = None,
        device: str = "auto",
        mode: str = "local",
        overrides: str | Mapping[str, Any] = "",
        quantization: str | None = None,
        random_weights: bool = False,
        device_memory: str | None = None,
        speculative_mode: str = "disable",
        additional_models: str | Path | None = None,
        prefix_cache_mode: str = "radix",
        step_timeout: float = EngineSettings.step_timeout,
        tool_call_parser: str = "auto",
        reasoning_parser: str | None = None,
        chat_template: str | Path | None = None,
        lora_modules: Mapping[str, str | Path] | None = None,
        data_parallel_size: int = 1,
    ) -> None:
        if prefix_cache_mode not in ("radix", "disable"):
            raise LlmcError(f"prefix_cache_mode is {prefix_cache_mode!r}; choose radix or disable.")
        if not step_timeout > 0:
            raise LlmcError(f"step_timeout is {step_timeout}; give a number of seconds above 0.")
        chat = ChatSettings(tool_call_parser, reasoning_parser, None if chat_template is None else str(chat_template))
        deployment = prepare(
            model,
            model_lib=model_lib,
            device=device,
            mode=mode,
            overrides=overrides,
            quantization=quantization,
            random_weights=random_weights,
            device_memory=device_memory,
            speculative_mode=speculative_mode,
            additional_models=additional_models,
            lora_modules=lora_modules,
            data_parallel_size=data_parallel_size,
        )
        self._thread = ClientThread(deployment, EngineSettings(prefix_cache_mode == "radix", step_timeout, chat=chat))
        self._client = self._thread.client
        self._finalizer = weakref.finalize(self, self._thread.close)

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and its answer can have together."""
        return self._client.max_model_len

    @property
    def takes_images(self) -> bool:
        """Whether a message can have parts such as {"type": "image", "image": PATH_OR_PIL_IMAGE}."""
        return self._client.takes_images

    def generate(self, prompts: Text | Sequence[Text], *, return_errors: bool = False, **options: Any) -> list[Output]:
        """Continue a prompt, or each of a list. There are `n` outputs for each, in order.

        With `return_errors`, a prompt that is refused or fails raises nothing: its outputs have it as their `error`.
        """
        given = _plain(prompts)
        many = isinstance(given, list) and not (given and isinstance(given[0], int))
        return self._run(self._completion, given if many else [given], options, return_errors)

    def chat(
        self, messages: Messages | Sequence[Messages], *, return_errors: bool = False, **options: Any
    ) -> list[Output]:
        """Answer a conversation, or each of a list, as `generate` does prompts."""
        given = _plain(messages)
        many = isinstance(given, list) and not (given and isinstance(given[0], Mapping))
        return self._run(self._chat, given if many else [given], options, return_errors)

    def stream(self, prompt: Text | Messages, **options: Any) -> Iterator[Delta]:
        """Continue one prompt, or answer one conversation, token by token. Leaving the loop cancels the rest."""
        given = _plain(prompt)
        is_chat = isinstance(given[0] if isinstance(given, list) and given else given, Mapping)
        return self._stream(self._chat(given, options) if is_chat else self._completion(given, options))

    def embed(self, texts: Text | Sequence[Text], **options: Any) -> np.ndarray:
        """float32 [texts, dimensions], for a text or each of a list."""
        self._client.check_task("embed")
        given = _plain(texts)
        many = isinstance(given, list) and not (given and isinstance(given[0], int))
        request = _parse(EmbeddingRequest, options, input=[_plain(text) for text in given] if many else [given])
        return self._client.head.embeddings(self._pool(request), request.dimensions)

    def rerank(self, query: str, documents: Sequence[str], **options: Any) -> np.ndarray:
        """Each document's score for the query, in the order given. The higher, the more relevant."""
        self._client.check_task("rerank")
        request = _parse(RerankRequest, options, query=query, documents=_plain(documents))
        return self._client.head.scores(self._pool(request))

    def load_lora(self, name: str, adapter: str | Path) -> None:
        """Make a PEFT adapter available as `model=name`. It needs a free slot: see the override max_loras."""
        self._thread.call(self._client.load_adapter(name, str(adapter)))

    def unload_lora(self, name: str) -> None:
        self._thread.call(_unload(self._client, name))

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise RequestError(f"text: should be a string, not {type(text).__name__}.", "text")
        return self._client.tokenize(Prompt([text], add_special_tokens=add_special_tokens))

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self._client.detokenize(parse_request(DetokenizeRequest, {"tokens": _plain(tokens)}).tokens)

    def close(self) -> None:
        """End the engine process. That also happens when this object is collected, and at exit."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    def _completion(self, prompt: object, options: dict[str, Any]) -> PreparedRequest:
        if not isinstance(prompt := _plain(prompt), str | list):
            raise RequestError(
                f"prompt: should be a string or a list of token ids, not {type(prompt).__name__}.", "prompt"
            )
        request = _parse(CompletionRequest, options, prompt=[prompt])
        request.max_tokens = request.max_tokens if options.get("max_tokens") is not None else None  # not HTTP's 16
        return self._prepare(request)

    def _chat(self, messages: object, options: dict[str, Any]) -> PreparedRequest:
        if isinstance(messages, list | tuple):
            messages = [_with_local_images(message) for message in messages]
        return self._prepare(_parse(ChatRequest, options, messages=messages))

    def _prepare(self, request: ChatRequest | CompletionRequest) -> PreparedRequest:
        return self._client.prepare(dataclasses.replace(request.to_prompt(), adapter=request.model))

    def _pool(self, request: TextsRequest) -> list[bytes]:
        prepared = self._client.prepare_pooled(request, request.model)
        return vectors_of(self._thread.call(_updates(self._client, prepared)))

    def _run(
        self,
        prepare: Callable[[object, dict[str, Any]], PreparedRequest],
        prompts: list[Any],
        options: dict[str, Any],
        return_errors: bool,
    ) -> list[Output]:
        requests: list[PreparedRequest | RequestError] = []
        for prompt in prompts:
            try:
                requests.append(prepare(prompt, options))
            except RequestError as error:
                if not return_errors or error.param in options.keys() - {"max_tokens"}:  # no one prompt's fault
                    raise
                requests.append(error)
        outputs = self._thread.call(_gather(self._client, requests, options.get("n") or 1, return_errors))
        for index, output in enumerate(outputs):
            output.index = index
        return outputs

    def _stream(self, prepared: PreparedRequest) -> Iterator[Delta]:
        generation = self._thread.call(_submit(self._client, prepared))
        try:
            while updates := self._thread.call(generation.read()):
                yield from map(to_delta, updates)
        finally:
            self._thread.cancel(generation)


def _plain(value: Any) -> Any:
    """An array, a tensor or any other iterable as a list. Other values pass through, for validation to reject."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        return value
    return [item.item() if isinstance(item, np.integer) else item for item in value]


def _with_local_images(message: object) -> object:
    """From Python an image can be a path or a PIL image. Both travel as objects, which no JSON body can forge."""

    def local(part: object) -> object:
        if not isinstance(part, Mapping) or part.get("type") not in ("image", "image_url"):
            return part
        source = part.get(part["type"])
        source = source.get("url") if isinstance(source, Mapping) else source
        if isinstance(source, os.PathLike) or (isinstance(source, str) and not URL.match(source)):
            source = Path(source)
        return {"type": "image_url", "image_url": {"url": source}}

    if isinstance(message, Mapping) and isinstance(content := message.get("content"), list):
        return {**message, "content": [local(part) for part in content]}
    return message


def _parse(kind: type[Request], options: dict[str, Any], **subject: object) -> Request:
    known = kind.model_fields.keys() - NOT_OPTIONS
    if unknown := sorted(options.keys() - known):
        raise RequestError(f"Unknown option {unknown[0]!r}. The options are: {', '.join(sorted(known))}.", unknown[0])
    return parse_request(kind, options | subject)


async def _submit(client: EngineClient, prepared: PreparedRequest) -> Generation:
    return client.submit(prepared, f"request-{prepared.engine_requests[0].id}")


async def _updates(client: EngineClient, prepared: PreparedRequest) -> list[Update]:
    generation = await _submit(client, prepared)
    try:
        return await generation.read_all()
    finally:
        generation.cancel()


async def _unload(client: EngineClient, name: str) -> None:
    client.unload_adapter(name)


async def _gather(
    client: EngineClient, requests: list[PreparedRequest | RequestError], n: int, return_errors: bool
) -> list[Output]:
    started = [one if isinstance(one, RequestError) else await _submit(client, one) for one in requests]
    outputs: list[Output] = []
    try:
        for one in started:
            try:
                if isinstance(one, RequestError):
                    raise one
                outputs += await one.outputs()
            except RequestError as error:
                if not return_errors:
                    raise
                outputs += [Output(0, 0, error=error.with_traceback(None)) for _ in range(n)]
        return outputs
    finally:
        for one in started:
            if isinstance(one, Generation):
                one.cancel()
