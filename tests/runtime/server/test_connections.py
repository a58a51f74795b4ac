"""Connections and bodies as odd, slow or greedy clients make them, on every route."""

import contextlib
import json
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmc.runtime.server.body import BODY_WEIGHT
from tests.runtime.server.harness import wait_for

HELLO = [{"role": "user", "content": "Hello"}]
GENERATING = {
    "/v1/completions": {"prompt": "Hello"},
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO},
}
ROUTES = GENERATING | {
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/tokenize": {"messages": HELLO},
    "/detokenize": {"tokens": [7]},
}


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=60)


def post(path, body, length=None):
    data = json.dumps(body)
    return f"POST {path} HTTP/1.1\r\nhost: x\r\ncontent-length: {length or len(data)}\r\n\r\n{data}".encode()


def read_until_closed(connection):
    received = bytearray()
    with contextlib.suppress(ConnectionError):
        while data := connection.recv(1 << 16):
            received += data
    return bytes(received)


@pytest.mark.parametrize("path", ROUTES)
def test_an_offer_to_upgrade_to_http_2_gets_the_usual_answer(scripted, path):
    headers = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2_settings": "AAMAAABk"}
    assert scripted.request(path, ROUTES[path] | {"max_tokens": 1}, **headers).status == 200


@pytest.mark.parametrize("headers", [(b"x: " + b"a" * 1000, 16_000), (b"x: a\r\n", 500_000)], ids=["large", "many"])
def test_too_much_header_is_refused(scripted, headers):
    with connect(scripted) as connection:
        with contextlib.suppress(ConnectionError):
            connection.sendall(b"GET /health HTTP/1.1\r\nhost: x\r\n" + headers[0] * headers[1] + b"\r\n\r\n")
        assert read_until_closed(connection)[:12] in (b"", b"HTTP/1.1 400")


@pytest.mark.parametrize(
    "writes",
    [
        [],
        [b"GET /health HT"],
        [b"GET /health HTTP/1.1\r\nhost: x\r\n\r\nGET /he"],
        [b"GET /health HTTP/1.1\r\nhost: x\r\n\r\n", b"GET /he"],
        [post("/v1/completions", {}, 1 << 30), b"more"],
    ],
    ids=["silent", "half a head", "half a pipelined head", "half a later head", "a refused body"],
)
def test_a_connection_that_brings_no_request_is_closed(scripted, monkeypatch, writes):
    monkeypatch.setattr("llmc.runtime.server.http_server.HEADER_SECONDS", 0.5)
    with connect(scripted) as connection:
        for number, data in enumerate(writes):
            assert not number or connection.recv(1 << 16).startswith(b"HTTP/1.1")
            connection.sendall(data)
        read_until_closed(connection)  # or the socket times out, before the keep-alive would end it
        assert connection.recv(1) == b""


def test_that_deadline_does_not_end_a_slow_answer(scripted, monkeypatch):
    monkeypatch.setattr("llmc.runtime.server.http_server.HEADER_SECONDS", 0.5)
    assert scripted.whole(seed=scripted.rig(delay=0.1), ignore_eos=True)[1] == 8


@pytest.mark.parametrize(("together", "padding"), [(True, 0), (False, 0), (True, 400_000)])
@pytest.mark.parametrize("path", GENERATING)
def test_a_client_that_pipelines_and_leaves_is_noticed(scripted, path, together, padding):
    fields = {"max_tokens": 4000, "ignore_eos": True, "seed": scripted.rig(delay=0.05), "unknown": "a" * padding}
    request = post(path, GENERATING[path] | fields)
    cancelled = scripted.metrics().get("requests_total:cancelled", 0)
    with connect(scripted) as connection:
        connection.sendall(request * (1 + together))
        scripted.wait_until(sequences_running=1)
        connection.sendall(request * (not together))
    scripted.wait_until_idle()
    assert scripted.metrics()["requests_total:cancelled"] == cancelled + 1


@pytest.mark.parametrize(
    ("key", "item", "count", "words"),
    [
        ("messages", b"{}", 1_000_000, "objects and arrays, and the limit is 250000"),
        pytest.param("messages", b"{}", 240_000, "messages", marks=pytest.mark.soak),
        ("unknown", b"{}", 10_000_000, "objects and arrays"),
        ("unknown", b'"ab"', 3_000_000, "strings and keys"),
        ("unknown", b"999", 3_000_000, "values"),
        pytest.param("messages", b'{"role":"user","content":"a"}', 20_000, "at most 16384", marks=pytest.mark.soak),
    ],
    ids=range(6),
)
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
def test_a_body_of_many_small_values_is_refused_cheaply(scripted, path, key, item, count, words):
    body = b'{"%s":[%s%s]}' % (key.encode(), (item + b",") * (count - 1), item)
    tracemalloc.start()
    try:
        reply = scripted.request(path, body)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert reply.status == 400 and words in reply.text and peak < 150e6


def test_brackets_and_quotes_inside_strings_are_not_values(scripted):
    assert scripted.request("/v1/completions", {"prompt": "a", "unknown": '{"\\\\' * 1_100_000 + "\\"}).status == 200


def test_slow_uploads_share_one_budget_which_leaves_room_for_small_requests(scripted, monkeypatch):
    monkeypatch.setattr("llmc.runtime.server.budget.BUDGET_BYTES", BODY_WEIGHT * 480_000)
    monkeypatch.setattr("llmc.runtime.server.budget.SMALL_CLAIM_BYTES", 2 << 20)
    large = {"prompt": "a", "unknown": "a" * 400_000}
    with connect(scripted) as first, connect(scripted) as second:
        for path, connection in (("/v1/responses", first), ("/v1/messages", second)):
            connection.sendall(post(path, large)[:-1])
        wait_for(lambda: scripted.api.budget.held > 800_000)
        refusal = scripted.request("/v1/completions", large)
        assert (refusal.status, refusal.headers["retry-after"]) == (429, "1")
        assert scripted.request("/v1/completions", {"prompt": "a", "unknown": "a" * 250_000}).status == 200
    wait_for(lambda: scripted.api.budget.held == 0)
    assert scripted.request("/v1/completions", large).status == 200


def test_a_compressed_body_is_refused_by_name(scripted):
    reply = scripted.request("/v1/messages", b"\x1f\x8b", content_encoding="gzip")
    assert reply.status == 415 and "gzip" in reply.text


@pytest.mark.parametrize("path", GENERATING)
def test_a_light_request_does_not_wait_for_heavy_ones(scripted, monkeypatch, path):
    release = threading.Event()
    monkeypatch.setattr(scripted.engine_client, "tokenize", lambda prompt: [release.wait(120)])
    with ThreadPoolExecutor(4) as pool:
        try:
            heavy = [pool.submit(scripted.request, "/tokenize", {"prompt": "a" * 2_000_000}) for _ in range(4)]
            wait_for(lambda: scripted.api.budget.held > BODY_WEIGHT * 8_000_000)
            assert scripted.request(path, GENERATING[path] | {"max_tokens": 1, "unknown": "a" * 5000}).status == 200
            assert not any(future.done() for future in heavy)
        finally:
            release.set()
