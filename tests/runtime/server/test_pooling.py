"""Real models that embed and rerank, through the openai and cohere clients, against sentence-transformers."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import cohere
import httpx
import numpy as np
import openai
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests import tiny
from tests.pooled import TEXTS
from tests.runtime.server.harness import Server, wait_for

MINILM, E5, MARCO = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)
INPUTS = [*TEXTS, "", "Café naïve 你好 🙂 [SEP] MIXED case", "query: how tall is the Eiffel Tower?"]
QUERY = "What is the capital of France?"


def serving(name):
    return Server([name], rigged=False)


def embed(server, inputs, **options):
    reply = server.client.embeddings.create(model="any", input=inputs, **options)
    assert [one.index for one in reply.data] == list(range(len(reply.data)))
    return np.array([one.embedding for one in reply.data], np.float32)


def assert_alike(ours, theirs):
    assert np.linalg.norm(ours, axis=1) == pytest.approx(1, abs=1e-5)
    assert (ours * theirs).sum(1).min() >= 0.999


@pytest.fixture(scope="module")
def minilm():
    with serving(MINILM) as server:
        yield server


@pytest.fixture(scope="module")
def model():
    return SentenceTransformer(MINILM, device="cpu")


def test_every_form_of_input_and_output(minilm, model):
    vectors = embed(minilm, INPUTS)  # the client asks for base64
    assert_alike(vectors, model.encode(INPUTS))
    np.testing.assert_array_equal(embed(minilm, INPUTS, encoding_format="float"), vectors)
    ids = model.tokenizer(INPUTS)["input_ids"]
    for inputs, rows in ((INPUTS[2], [2]), (ids[2], [2]), (ids, range(len(ids)))):
        np.testing.assert_array_equal(embed(minilm, inputs), vectors[rows])
    assert_alike(
        embed(minilm, INPUTS, dimensions=128), model.encode(INPUTS, truncate_dim=128, normalize_embeddings=True)
    )
    usage = minilm.client.embeddings.create(model="any", input=INPUTS).usage
    assert usage.prompt_tokens == usage.total_tokens == sum(map(len, ids))


def test_a_long_input_is_refused_by_index_unless_it_may_be_cut(minilm, model):
    inputs = ["Short.", tiny.TEXT * 3]
    with pytest.raises(openai.BadRequestError, match=r"input\[1\] has \d+ tokens, and the limit is 256"):
        embed(minilm, inputs)
    for asking in ({"truncate": True}, {"truncate_prompt_tokens": -1}):
        assert_alike(embed(minilm, inputs, extra_body=asking), model.encode(inputs))
    assert_alike(embed(minilm, tiny.TEXT * 5000, extra_body={"truncate": True}), model.encode([tiny.TEXT * 3]))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": []}, "input"),
        ({"input": [[101], []]}, "input[1] has no tokens"),
        ({"input": [[101], [30522]]}, "input[1] has a token id outside"),
        ({"input": [-1]}, "input[0] has a token id outside"),
        ({"input": ["a"] * 2049}, "2048"),
        ({"input": ["a", "b" * 10**6]}, "input[1] has 1000000 characters"),
        ({"input": "a", "dimensions": 385}, "384"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"input": "a", "prompt_name": "absent"}, "absent"),
        ({"input": "a", "truncate_prompt_tokens": 1}, "limit is 1"),
    ],
)
def test_bad_requests(minilm, fields, words):
    reply = minilm.request("/v1/embeddings", fields)
    assert (reply.status, words in reply.text) == (400, True), reply.text


def test_a_route_that_the_model_cannot_serve_names_those_that_it_can(minilm, scripted):
    pair = {"query": "a", "documents": ["b"]}
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
    for server, route, body, named in [
        (minilm, "/v1/chat/completions", chat, "/v1/embeddings"),
        (minilm, "/v1/messages", chat, "/v1/embeddings"),
        (minilm, "/v1/rerank", pair, "/v1/embeddings"),
        (scripted, "/v1/embeddings", {"input": "a"}, "/v1/chat/completions"),
        (scripted, "/rerank", pair, "/v1/chat/completions"),
    ]:
        reply = server.request(route, body)
        assert (reply.status, named in reply.text) == (400, True), reply.text


@pytest.mark.soak
def test_requests_survive_a_restart_with_the_same_bits(minilm):
    expected = embed(minilm, INPUTS)
    with ThreadPoolExecutor(3) as threads:
        futures = [threads.submit(embed, minilm, INPUTS * 10) for _ in range(3)]
        wait_for(lambda: minilm.metrics()["sequences_waiting"])
        os.kill(minilm.ranks[0], signal.SIGKILL)
        for future in futures:
            np.testing.assert_array_equal(future.result(), np.tile(expected, (10, 1)))
    assert minilm.metrics()["restarts_total"] == 1
    minilm.wait_until_idle()


@pytest.mark.real
def test_e5():
    with serving(E5) as server:
        assert_alike(embed(server, INPUTS), SentenceTransformer(E5, device="cpu").encode(INPUTS))


@pytest.mark.real
def test_a_reranker_through_coheres_clients():
    documents = [*TEXTS, "Paris is the capital of France.", "Lyon is a city in France."]
    expected = CrossEncoder(MARCO, device="cpu").predict([(QUERY, text) for text in documents])
    with serving(MARCO) as server, httpx.Client(trust_env=False) as transport:
        options = {"api_key": "none", "base_url": server.url, "httpx_client": transport}
        for client in (cohere.Client(**options), cohere.ClientV2(**options)):
            results = client.rerank(model="any", query=QUERY, documents=documents).results
            scores = [one.relevance_score for one in results]
            assert scores == sorted(scores, reverse=True)
            np.testing.assert_allclose(scores, expected[[one.index for one in results]], atol=0.01)  # of -11 to 9
            best = client.rerank(model="any", query=QUERY, documents=documents, top_n=2).results
            assert [one.index for one in best] == np.argsort(-expected)[:2].tolist()
        jinas = {"query": QUERY, "documents": [{"text": text} for text in documents], "top_n": 1}
        (first,) = server.request("/rerank", jinas).json()["results"]
        assert first["document"] == {"text": documents[expected.argmax()]}
        long = {"query": QUERY, "documents": ["Short.", tiny.TEXT * 9]}
        assert "documents[1] has" in server.request("/v2/rerank", long).text
        assert "query has" in server.request("/v2/rerank", {"query": tiny.TEXT * 9, "documents": ["Short."]}).text
        assert server.request("/v2/rerank", long | {"max_tokens_per_doc": 100}).json()["usage"]["total_tokens"] < 130
