"""The real API on loopback, in a thread of this process, in front of a scripted engine. It starts in milliseconds."""

import asyncio
import itertools
import threading
import time

import uvloop

from llmc.runtime.client.client import EngineClient, EngineSettings
from llmc.runtime.server.api import Api
from llmc.runtime.server.app import make_app
from llmc.runtime.server.http_server import HttpServer
from llmc.runtime.server.port import bind, listen
from tests.runtime import scripted
from tests.runtime.server.harness import Http


class ScriptedServer(Http):
    def __init__(self, folder, *, max_num_sequence=8, api_key=None, vllm_metrics=False, **settings):
        """`settings` are those of EngineSettings."""
        self._seeds = itertools.count(1_000_000)
        self._engine = scripted.ScriptedEngine(max_num_sequence)
        self.engine_client = EngineClient([self._engine], scripted.deployment(folder), EngineSettings(**settings))
        self._loop = uvloop.new_event_loop()
        self._loop.run_until_complete(self.engine_client.open())
        self.api = Api(self.engine_client)
        self._http = HttpServer(make_app(self.api, api_key, (), vllm_metrics))
        listener = bind("127.0.0.1", 0)
        self.connect(listen(listener))
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[self._serve(listener)], daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.client.close()
        self._http.force_exit = True
        self._loop.call_soon_threadsafe(self._http.closing.set)
        self._thread.join()
        self._loop.close()

    def processor_seconds(self):
        """That the event loop's thread has used."""
        return time.clock_gettime(time.pthread_getcpuclockid(self._thread.ident))

    def rig(self, **instructions):
        """A seed under which the engine follows `instructions`."""
        seed = next(self._seeds)
        self._engine.rigs[seed] = instructions
        return seed

    def unrig(self, seed):
        del self._engine.rigs[seed]

    def prompt_of(self, path, body):
        """The text that the engine is given for a request."""
        seen = []
        self.engine_client.on_submit.append(lambda one: seen.append(one.choices[0].request.prompt))
        reply = self.request(path, {"max_tokens": 1} | body)
        self.engine_client.on_submit.pop()
        assert reply.status == 200, reply.text
        return self.engine_client.detokenize(seen[0])

    async def _serve(self, listener):
        await self._http.serve([listener])
        await self.engine_client.close()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
