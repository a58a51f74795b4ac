"""What every protocol's handlers share: the model's name, and the way from a request's body to a generation."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response

from llmc.runtime.client.client import EngineClient
from llmc.runtime.frontend.prompt import Prompt
from llmc.runtime.messages.request import RequestError
from llmc.runtime.server.body import parse_body, read_body
from llmc.runtime.server.protocol import Json, Reply
from llmc.runtime.server.responses import GenerationResponse

Result = TypeVar("Result")
Extra = TypeVar("Extra")

INLINE_BYTES = 4096  # a body this small is prepared faster than it could be handed to a thread


class Api:
    def __init__(self, client: EngineClient, model_name: str | None = None) -> None:
        """With a `model_name`, requests for any other model are refused."""
        self.client, self.model_name = client, model_name or client.model_name
        self.started_at = int(time.time())
        self.draining = False
        self._check_name = model_name is not None
        self._text_threads = ThreadPoolExecutor(2, "prepare")
        self._image_threads = ThreadPoolExecutor(2, "images")  # apart, so that text does not queue behind images

    async def generate(self, request: Request, read: Callable[[Json], tuple[Prompt, Reply]]) -> Response:
        """Answer a request for a generation. `read` translates its body, and may be called in another thread."""
        self._check_open()
        self.client.check_queue()
        prepared, reply = await self.process(await read_body(request), read, self.client.prepare)
        self._check_open()  # a drain that began meanwhile is not waiting for this request
        return GenerationResponse(self.client.submit(prepared, reply.id), reply)

    async def process(
        self, body: bytes, read: Callable[[Json], tuple[Prompt, Extra]], work: Callable[[Prompt], Result]
    ) -> tuple[Result, Extra]:
        """Read a body and `work` on its prompt, where that cannot hold up the streams."""

        def read_and_try(value: Json) -> tuple[Prompt, Extra, Result | None]:
            prompt, extra = read(value)
            has_schemas = prompt.tools.offered or prompt.output_format is not None  # even short ones can be slow
            put_off = prompt.images or (has_schemas and len(body) <= INLINE_BYTES)
            return prompt, extra, None if put_off else work(prompt)

        prompt, extra, result = await self.parse(body, read_and_try)
        if result is None:
            threads = self._image_threads if prompt.images else self._text_threads
            result = await asyncio.get_running_loop().run_in_executor(threads, work, prompt)
        return result, extra

    async def parse(self, body: bytes, work: Callable[[Json], Result]) -> Result:
        """Parse a body and `work` on its JSON: here if it is small, and otherwise in a thread."""
        if len(body) <= INLINE_BYTES:
            return work(parse_body(body))
        return await asyncio.get_running_loop().run_in_executor(self._text_threads, lambda: work(parse_body(body)))

    def check_model(self, name: str | None) -> None:
        if self._check_name and name not in (None, self.model_name):
            raise self.unknown_model(name or "")

    def unknown_model(self, name: str) -> RequestError:
        message = f"There is no model {name[:100]!r}. This server has {self.model_name!r}."
        return RequestError(message, "model", status=404, code="model_not_found")

    def _check_open(self) -> None:
        if self.draining:
            raise RequestError("The server is shutting down.", status=503)
