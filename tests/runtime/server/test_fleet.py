"""What sits in front of several servers: the real vllm-router, and the readers of vLLM's metrics."""

import contextlib
import socket

from prometheus_client.parser import text_string_to_metric_families

from tests.runtime.server.harness import Command, Http, Server, wait_for
from tests.runtime.server.scripted_server import ScriptedServer


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


class Router(Command, Http):
    def __init__(self, servers, *more):
        flags = ["--host", "127.0.0.1", "--port", port := free_port(), "--policy", "cache_aware"]
        flags += ["--cb-failure-threshold", "2"]  # fewer than its retries, which all go to the server with the prefix
        flags += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        flags += ["--worker-startup-check-interval", "1", "--worker-urls", *(server.url for server in servers)]
        quiet = {"OTEL_SDK_DISABLED": "true", "NO_PROXY": "*", "no_proxy": "*"}
        super().__init__("-m", "vllm_router.launch_router", *flags, *more, environment=quiet)
        self.connect(f"http://127.0.0.1:{port}")

    def is_up(self):
        assert self.process.poll() is None, self.log
        with contextlib.suppress(OSError):
            return self.request("/health").status == 200


def test_the_router_keeps_conversations_on_their_servers_and_outlasts_one(tiny_model):
    def turn(route, messages):
        client, limit = router.client, {"temperature": 0, "model": "tiny"}
        if route == "chat":
            usage = client.chat.completions.create(messages=messages, max_tokens=4, **limit).usage
            return usage.prompt_tokens_details.cached_tokens
        usage = client.responses.create(input=messages, max_output_tokens=16, store=False, **limit).usage
        return usage.input_tokens_details.cached_tokens

    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(Server(tiny_model(), wait=False)) for _ in range(2)]
        for server in servers:
            server.wait_until_serving()
        router = stack.enter_context(Router(servers))
        wait_for(router.is_up)
        chats = [
            (route, [{"role": "user", "content": f"{number}{route} {number * 7919} " * 12}])
            for route in ("chat", "responses")
            for number in range(8)
        ]
        # A new conversation goes to the idler server. One is busy for every other one's start, and then none is.
        for chat in chats[::2]:
            turn(*chat)
        (seed,) = {server.rig(delay=0.01) for server in servers}
        with router.complete(stream=True, seed=seed, max_tokens=4000, ignore_eos=True) as busy:
            next(busy)
            for chat in chats[1::2]:
                turn(*chat)
        for server in servers:
            server.wait_until_idle()
        assert all(server.metrics()["requests_total:ok"] for server in servers)
        for _, messages in chats:
            messages += [{"role": "assistant", "content": "So."}, {"role": "user", "content": "And then?"}]
        assert [turn(*chat) >= 64 for chat in chats] == [True] * len(chats)

        servers[0].process.kill()
        before = servers[1].metrics()["requests_total:ok"]
        for chat in chats:
            turn(*chat)
        assert servers[1].metrics()["requests_total:ok"] == before + len(chats)


def test_rendering_a_response_gives_its_prompt_and_runs_nothing(scripted):
    body = {"input": "Hello", "instructions": "Be short.", "max_output_tokens": 16}
    before = scripted.metrics()["prompt_tokens_total"]
    tokens = scripted.request("/v1/responses/render", body).json()["token_ids"]
    assert scripted.metrics()["prompt_tokens_total"] == before
    assert scripted.engine_client.detokenize(tokens) == scripted.prompt_of("/v1/responses", body)


def test_vllms_metrics_count_what_llmcs_do(text_model, scripted):
    assert "vllm:" not in scripted.request("/metrics").text
    with ScriptedServer(text_model, vllm_metrics=True, max_num_sequence=1) as server:

        def metrics():
            families = text_string_to_metric_families(server.request("/metrics").text)
            samples = [sample for family in families for sample in family.samples if sample.name.startswith("vllm:")]
            assert all(one.labels.get("model_name") == "tiny" or one.name.endswith("_info") for one in samples)
            return {one.name[5:] + one.labels.get("finished_reason", ""): one.value for one in samples}

        for _ in range(2):
            server.complete(list(range(5, 45)), max_tokens=6, ignore_eos=True)
        expected = {"prompt_tokens_total": 80, "generation_tokens_total": 12, "prefix_cache_hits_total": 32}
        expected |= {"request_success_totallength": 2, "request_success_totalstop": 0, "request_prompt_tokens_sum": 80}
        expected |= {"time_to_first_token_seconds_count": 2, "inter_token_latency_seconds_count": 2}
        assert expected.items() <= metrics().items()
        with server.open(seed=server.rig(delay=0.01), n=3):
            wait_for(lambda: {"num_requests_running": 1, "num_requests_waiting": 2}.items() <= metrics().items())
            assert 0 < metrics()["kv_cache_usage_perc"] < 1
        wait_for(lambda: metrics()["request_success_totalabort"] == 3)


def test_a_404_says_that_it_is_the_route_and_names_the_one_to_use(scripted):
    reply = scripted.request("/v2/embed", {})
    assert (reply.status, reply.json()["error"]["code"]) == (404, "unknown_route")
    assert "no route POST '/v2/embed'. Use /v1/embeddings." in reply.json()["error"]["message"]


def test_default_template_variables_give_way_to_a_requests(text_model, tmp_path):
    from llmc.runtime.frontend.chat_settings import ChatSettings

    (template := tmp_path / "t.jinja").write_text("{{ messages[0].content }} {{ mood }} {{ enable_thinking }}")
    chat = ChatSettings(chat_template=str(template), template_variables={"mood": "calm", "enable_thinking": False})
    with ScriptedServer(text_model, chat=chat) as server:
        body = {"messages": [{"role": "user", "content": "Hi"}]}
        assert server.prompt_of("/v1/chat/completions", body) == "Hi calm False"
        body |= {"chat_template_kwargs": {"mood": "glad"}, "reasoning_effort": "high"}
        assert server.prompt_of("/v1/chat/completions", body) == "Hi glad True"
