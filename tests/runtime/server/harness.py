"""`llmc serve` in a child process on loopback, and ways to talk to it."""

import contextlib
import http.client
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import openai
from openai.types import Completion
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[3]
CHUNKS = openai.Stream[Completion]
RIGGED_LLMC = """
from llmc.cli import main
from llmc.runtime.client.engine_process import EngineProcess
EngineProcess.__init__.__defaults__ = ("tests.runtime.server.rigged_engine",)
main()
"""


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    def json(self) -> Any:
        def refuse(name: str) -> None:
            raise AssertionError(f"{name} is not JSON")

        return json.loads(self.text, parse_constant=refuse)

    def events(self) -> list[Any]:
        """Those of a stream in which each is named by its type."""
        found = re.findall(r"event: (.*)\ndata: (.*)\n\n", self.text)
        assert [name for name, _ in found] == [json.loads(data)["type"] for _, data in found]
        return [json.loads(data) for _, data in found]


def wait_for(condition: Callable[[], Any], seconds: float = 120) -> Any:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


def children(pid: int) -> list[int]:
    found = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += map(int, path.read_text().split())
    return sorted(found)


def alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class Command:
    """Python in a child process, with its output in `log`."""

    def __init__(self, *arguments: str | Path, environment: dict[str, str] | None = None) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = Path(self._scratch.name)
        with (self._folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, *arguments],
                stdout=log,
                stderr=log,
                cwd=ROOT,
                env=os.environ | {"LLMC_TEST_RIG": str(self._folder)} | (environment or {}),
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        print(self.log[-4000:])  # shown if the test failed
        self._scratch.cleanup()

    @property
    def log(self) -> str:
        return (self._folder / "log").read_text(errors="replace")

    @property
    def ranks(self) -> list[int]:
        """The pids of this host's ranks, in order. A server's first is its engine."""
        return [pid for first in children(self.process.pid) for pid in (first, *children(first))]


class Http:
    """Talks to a server. A subclass starts one, and has `rig`."""

    def connect(self, url: str) -> None:
        self.url, self.port = url, int(url.rpartition(":")[2])
        transport = openai.DefaultHttpxClient(trust_env=False, verify=False)  # plain HTTP: load no certificates
        self.client = openai.OpenAI(
            base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=120, http_client=transport
        )

    def reciting(self, *pieces: str | int) -> int:
        """A seed under which the model generates these tokens and texts, then ends its turn."""
        tokens = ([piece] if isinstance(piece, int) else self.tokenize(piece) for piece in pieces)
        return self.rig(script=[*itertools.chain.from_iterable(tokens), 2])

    def request(self, path: str, body: Any = None, method: str | None = None, **headers: str) -> Reply:
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            headers = {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request(method or ("GET" if data is None else "POST"), path, data, headers)
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read().decode())

    def open(self, prompt: Any = (5, 6, 7), receive_buffer: int | None = None, **fields: Any) -> socket.socket:
        """Send a completion, or with `messages` a chat, that runs to the context's end. The caller does the reading."""
        route = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
        return self.send(route, {"prompt": prompt, "max_tokens": 4000, "ignore_eos": True} | fields, receive_buffer)

    def send(self, path: str, body: Any, receive_buffer: int | None = None) -> socket.socket:
        connection = socket.socket()
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.settimeout(120)
        connection.connect(("127.0.0.1", self.port))
        data = json.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nhost: x\r\nconnection: close\r\ncontent-length: {len(data)}\r\n\r\n"
        connection.sendall((head + data).encode())
        return connection

    def tokenize(self, text: str) -> list[int]:
        return self.request("/tokenize", {"prompt": text}).json()["tokens"]

    def complete(self, prompt: Any = "The keeper", *, stream: bool = False, **fields: Any) -> Any:
        fields = {"temperature": 0, "max_tokens": 8} | fields
        body = {"prompt": prompt, "stream": stream} | fields
        return self.client.post("/completions", body=body, cast_to=Completion, stream=stream, stream_cls=CHUNKS)

    def chat(self, content: str = "Hello", *, stream: bool = False, **fields: Any) -> Any:
        messages, fields = [{"role": "user", "content": content}], {"temperature": 0, "max_tokens": 200} | fields
        return self.client.chat.completions.create(model="tiny", messages=messages, stream=stream, extra_body=fields)

    def streamed(self, prompt: Any = "The keeper", **fields: Any) -> tuple[list[tuple[str, str]], int]:
        """Each choice's text and finish reason, and the tokens generated."""
        texts, reasons, tokens = {}, {}, None
        for chunk in self.complete(prompt, stream=True, stream_options={"include_usage": True}, **fields):
            tokens = chunk.usage and chunk.usage.completion_tokens
            for choice in chunk.choices:
                assert not reasons.get(choice.index), "a delta came after the last"
                texts[choice.index] = texts.get(choice.index, "") + choice.text
                reasons[choice.index] = choice.finish_reason
        return [(texts[index], reasons[index]) for index in sorted(texts)], tokens

    def whole(self, prompt: Any = "The keeper", **fields: Any) -> tuple[list[tuple[str, str]], int]:
        """The same as `streamed`, from an unstreamed request."""
        reply = self.complete(prompt, **fields)
        return [(choice.text, choice.finish_reason) for choice in reply.choices], reply.usage.completion_tokens

    def metrics(self) -> dict[str, float]:
        families = text_string_to_metric_families(self.request("/metrics").text)
        return {
            ":".join([sample.name.removeprefix("llmc_"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }

    def wait_until(self, **values: float) -> None:
        wait_for(lambda: values.items() <= self.metrics().items())

    def wait_until_idle(self) -> None:
        self.wait_until(sequences_running=0, sequences_waiting=0, kv_cache_pages_held=0, oldest_request_age_seconds=0)


class Server(Command, Http):
    def __init__(
        self,
        model: Sequence[str | Path],
        *flags: str,
        device: str = "cpu",
        rigged: bool = True,
        overlap_scheduling: bool = False,
        wait: bool = True,
        environment: dict[str, str] | None = None,
    ) -> None:
        """`overlap_scheduling` pipelines steps on the CPU as on a GPU. `rigged` runs rigged_engine.py as the engine."""
        self._seeds = itertools.count(1_000_000)
        program = ["-c", RIGGED_LLMC] if rigged else ["-m", "llmc"]
        environment = {"LLMC_TEST_OVERLAP": "1" * overlap_scheduling} | (environment or {})
        super().__init__(*program, "serve", *model, "--device", device, "--port", "0", *flags, environment=environment)
        if wait:
            try:
                self.wait_until_serving()
            except BaseException:
                self.close()
                raise

    def rig(self, **instructions: Any) -> int:
        """A seed under which the engine follows `instructions`."""
        seed = next(self._seeds)
        (self._folder / f"{seed}.json").write_text(json.dumps(instructions))
        return seed

    def unrig(self, seed: int) -> None:
        (self._folder / f"{seed}.json").unlink()

    def is_holding(self, seed: int) -> bool:
        """Whether the present engine is in a step that waits for `unrig`."""
        path = self._folder / f"{seed}.holder"
        return path.exists() and path.read_text() in map(str, self.ranks)

    def wait_until_serving(self, seconds: float = 300) -> None:
        serving = re.compile(r"Serving .* at (http://127.0.0.1:\d+)\n")
        wait_for(lambda: serving.search(self.log) or self.process.poll() is not None, seconds)
        match = serving.search(self.log)
        assert match, self.log
        self.connect(match[1])
