"""No request gets a 500, a traceback or no answer, on any route."""

import collections
import contextlib
import json
import logging
import os
import re
import urllib.parse

import pytest

from llmc.compiler.convert.weights import convert_weight
from llmc.compiler.gen_config.config import gen_config
from llmc.runtime.frontend.pooling_requests import EmbeddingRequest, RerankRequest
from llmc.runtime.frontend.requests import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from llmc.runtime.server.app import PROTOCOLS
from llmc.runtime.server.protocols.adapters import Load, Unload
from llmc.runtime.server.protocols.anthropic.request import MessagesRequest
from llmc.runtime.server.protocols.responses.request import ResponsesRequest
from tests import pooled
from tests.fuzz.bodies import WORDS, some_body
from tests.fuzz.cases import memory_cap, run_cases
from tests.fuzz.damage import damaged_bytes, damaged_value
from tests.fuzz.test_files import some_adapter
from tests.runtime import scripted
from tests.runtime.dialects import DIALECTS, model_with
from tests.runtime.server.harness import Server, wait_for
from tests.runtime.server.scripted_server import ScriptedServer

BODIES = {
    "/v1/completions": CompletionRequest,
    "/v1/chat/completions": ChatRequest,
    **dict.fromkeys(("/v1/responses", "/v1/responses/render"), ResponsesRequest),
    "/v1/messages": MessagesRequest,
    "/v1/messages/count_tokens": MessagesRequest,
    "/tokenize": TokenizeRequest,
    "/detokenize": DetokenizeRequest,
    "/v1/embeddings": EmbeddingRequest,
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), RerankRequest),
    "/v1/load_lora_adapter": Load,
    "/v1/unload_lora_adapter": Unload,
}
ROUTES = [route for protocol in PROTOCOLS for route in protocol.routes] + [("GET", "/health"), ("GET", "/metrics")]
SELDOM = ("/rerank", "/v2/rerank", "/v1/load_lora_adapter", "/v1/unload_lora_adapter")  # aliases, or slow
HERMES = DIALECTS["hermes"]
SPOKEN = [*HERMES.tokens, *WORDS[:8], '{"name": "f", "arguments": ', "}", 200]  # the last is part of a character
SERVER_ERRORS = {"server_error", "api_error"}  # as a stream's last event calls a 500


def short(draw, body):
    """Nearly every answer is kept to a few tokens, so that the time goes into many requests."""
    if not isinstance(body, dict) or (draw.random() < 0.003 and "n" not in body):
        return body
    body = body | {"max_tokens": 12} if body.get("max_tokens") is None else body
    lengths = ("max_tokens", "max_completion_tokens", "max_output_tokens")
    return body | {key: 12 for key in lengths if type(body.get(key)) is int and body[key] > 12}


class Fuzzer:
    def __init__(self, servers, folder):
        """The servers generate, embed and rerank."""
        self.servers, self.stored, self.replies = servers, ["resp_0"], collections.Counter()
        self.adapters = some_adapter(folder / "adapter").parent

    def __call__(self, draw):
        """A body is mended as the server's errors suggest, so that it gets deep, and is then damaged."""
        method, route = draw.choices(
            ROUTES, [6 if method == "POST" and path not in SELDOM else 1 for method, path in ROUTES]
        )[0]
        suited = self.servers[{EmbeddingRequest: 1, RerankRequest: 2}.get(BODIES.get(route), 0)]
        self.server = suited if draw.random() < 0.9 else draw.choice(self.servers)
        if method != "POST":
            name = draw.choice([self.stored[-1], "tiny", urllib.parse.quote(draw.choice(WORDS), safe=""), "%ff%00"])
            return self.send(method, route, None, name).status
        body = self.body(draw, route)
        for _ in range(8):
            if (reply := self.send(method, route, self.encoded(draw, body))).status == 200:
                break
            error = reply.json()["error"]
            field, other = error.get("param") or re.match(r"\w*", error["message"])[0], self.body(draw, route)
            body = {key: value for key, value in body.items() if key != field} if field in body else other
            body |= {field: other[field]} if field in other else {}
        keys = [*BODIES[route].model_fields, "type", "$ref", "content", "properties"]
        for _ in range(4):
            damaged = body
            for _ in range(draw.choice([1, 1, 3])):
                damaged = damaged_value(draw, damaged, keys)
            data = self.encoded(draw, damaged)
            self.send(method, route, damaged_bytes(draw, data) if draw.random() < 0.1 and b"lora" not in data else data)
        return reply.status

    def encoded(self, draw, body):
        """An adapter's path stays in the test's folder. Otherwise it might be a Hub name."""
        if isinstance(body, dict) and isinstance(body.get("lora_path"), str):
            body = body | {"lora_path": f"{self.adapters}/{body['lora_path']}"}
        return json.dumps(short(draw, body)).encode()

    def body(self, draw, route):
        body = some_body(draw, BODIES[route])
        if "previous_response_id" in body:
            body["previous_response_id"] = draw.choice(self.stored[-3:])
        if draw.random() < 0.3:
            body["seed"] = self.servers[0].reciting(*draw.choices(SPOKEN, k=3))
        return body

    def send(self, method, route, body, name=""):
        reply = self.server.request(re.sub(r"\{.*\}", name, route), body, method)
        self.replies[method, route, reply.status] += 1
        about = f"{reply.status} {reply.text[-300:]} from {method} {route}: {body!r:.1500}"
        assert reply.status < 500, about
        if reply.headers.get_content_type() == "text/event-stream":
            events = [json.loads(data) for data in re.findall(r"^data: (\{.*)$", reply.text, re.MULTILINE)]
            error = events[-1].get("error") or events[-1].get("response", {}).get("error") or {}
            assert not SERVER_ERRORS & {error.get("type"), error.get("code")}, about
            assert re.search(r"(\[DONE\]|event: (message_stop|error|response\.\w+)\ndata: .*)\n\n\Z", reply.text), about
        elif reply.status >= 400:
            assert reply.json()["error"]["message"], about
        elif method == "POST" and reply.json().get("object") == "response":
            self.stored.append(reply.json()["id"])
        return reply

    def run(self, count, long):
        try:
            run_cases(self, count, long)
        finally:
            print(f"{self.replies.total()} requests: {sorted(self.replies.items())}")
        reached = [route for route in BODIES if long or route not in SELDOM]
        assert all(self.replies["POST", route, status] for route in reached for status in (200, 400))


def test_every_route_with_a_body_has_its_schema():
    assert {route for method, route in ROUTES if method == "POST"} == BODIES.keys()


def pooling_models(folder):
    """The checkpoints of an encoder that embeds and of a decoder that reranks, each with its converted folder."""
    prompts = {"prompts": {"query": "The question: ", "f": ""}}
    pooled.save_embedder(folder / "embedder", "bert", "mean", dense=True, include_prompt=False, **prompts)
    pooled.save_judge(folder / "reranker", "qwen3")
    for checkpoint in (folder / "embedder", folder / "reranker"):
        gen_config(str(checkpoint), checkpoint / "converted", "q0f32")
        yield str(checkpoint), checkpoint / "converted"


def test_a_query_times_its_documents_is_refused_before_it_is_read(tmp_path):
    *_, (_, folder) = pooling_models(tmp_path)
    with ScriptedServer(folder) as server:
        reply = server.request("/v1/rerank", {"query": "a" * 5000, "documents": ["b"] * 2000, "truncate": True})
    assert reply.status == 400 and "times the documents is 10000000" in reply.text


def test_quickly_with_scripted_engines(tmp_path, caplog):
    thinker = model_with(scripted.text_model(tmp_path), tmp_path / "thinker", HERMES.template, HERMES.tokens)
    with contextlib.ExitStack() as stack:
        folders = [thinker, *(folder for _, folder in pooling_models(tmp_path))]
        servers = [stack.enter_context(ScriptedServer(folder)) for folder in folders]
        servers[0].api.allow_lora_updates = True  # though its engine has no room for any
        with memory_cap(os.getpid()):
            Fuzzer(servers, tmp_path).run(100, long=False)
        wait_for(lambda: not any(server.api.budget.held for server in servers))
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_at_length_with_real_engines(build, tmp_path):
    thinker = model_with(build().folder, tmp_path / "thinker", HERMES.template, HERMES.tokens, "llama")
    flags = ["--reasoning-parser", "auto", "--overrides", "max_num_sequence=64;max_total_seq_length=16384"]
    models = [[thinker, "--model-lib", build.library(build().folder, max_lora_rank=32), "--allow-lora-updates", *flags]]
    for checkpoint, folder in pooling_models(tmp_path):
        convert_weight(checkpoint, folder, "q0f32")
        models.append([folder, "--model-lib", build.library(folder)])
    environment = {"LLMC_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(Server(model, environment=environment)) for model in models]
        for pid in (pid for server in servers for pid in (server.process.pid, *server.ranks)):
            stack.enter_context(memory_cap(pid))
        try:
            Fuzzer(servers, tmp_path).run(0, long=True)
        finally:
            assert not re.findall(r"(?s)Traceback.*?\n\w+.*?\n|panicked.*?\n", "".join(one.log for one in servers))
        for server in servers:
            server.wait_until_idle()
            assert server.metrics()["restarts_total"] == 0
