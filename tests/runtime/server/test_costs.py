"""A request's cost is known before it is paid, and all requests share one budget."""

import contextlib
import json
import random
import re
import threading
import tracemalloc

import pytest

from llmc.conv_templates import render
from llmc.errors import LlmcError
from llmc.runtime.frontend.tokenizer import any_of, load_tokenizer
from llmc.runtime.server.body import BODY_WEIGHT
from llmc.runtime.server.budget import Claim
from llmc.runtime.server.protocol import dumps, dumps_gradually
from tests import tiny
from tests.runtime.server.harness import wait_for
from tests.runtime.server.test_connections import GENERATING, read_until_closed

PROMPT = [7] * 3000


@pytest.fixture
def small_budget(monkeypatch):
    for name, size in {"BUDGET_BYTES": 4 << 20, "SMALL_CLAIM_BYTES": 256 << 10, "RESERVE_BYTES": 1 << 20}.items():
        monkeypatch.setattr(f"llmc.runtime.server.budget.{name}", size)


@pytest.mark.parametrize("path", GENERATING)
def test_queued_requests_count_against_the_budget_until_they_end(scripted, small_budget, path):
    seed, padded = scripted.rig(hold=True), GENERATING[path] | {"max_tokens": 1, "unknown": "a" * 250_000}
    with contextlib.ExitStack() as connections:
        for count in range(1, 6):
            connections.enter_context(scripted.send(path, padded | {"seed": seed}))
            wait_for(lambda: scripted.engine_client.stats().requests == count)  # noqa: B023
        refusal = scripted.request(path, padded)
        assert (refusal.status, refusal.headers["retry-after"]) == (429, "1")
        assert scripted.request("/tokenize", {"prompt": "a"}).status == 200
    scripted.unrig(seed)
    wait_for(lambda: scripted.api.budget.held == 0)
    assert scripted.request(path, padded).status == 200


@contextlib.contextmanager
def heavy_thread_taken(server):
    release = threading.Event()
    server.api._heavy_threads.submit(release.wait, 120)
    try:
        yield
    finally:
        release.set()


@pytest.mark.parametrize("by", ["previous_response_id", "reference"])
def test_what_a_small_body_names_in_the_store_counts_as_body(scripted, monkeypatch, by):
    seed = scripted.reciting(" lighthouse" * 100)
    first = scripted.request("/v1/responses", {"input": "a", "seed": seed}).json()
    second = scripted.request("/v1/responses", {"input": "b", "previous_response_id": first["id"], "seed": seed}).json()
    named = {"input": [{"id": one["output"][0]["id"]} for one in (first, second)]}
    body = named if by == "reference" else {"input": "c", by: second["id"]}
    monkeypatch.setattr("llmc.runtime.server.api.SMALL_BODY_BYTES", 2000)
    monkeypatch.setattr("llmc.runtime.server.api.INLINE_BYTES", 1000)
    with heavy_thread_taken(scripted), scripted.send("/v1/responses", body):
        wait_for(lambda: scripted.api.budget.held > BODY_WEIGHT * 2200)
        wait_for(lambda: scripted.api._heavy_threads._work_queue.qsize() == 1)
    wait_for(lambda: scripted.api.budget.held == 0)


def test_work_is_dropped_if_its_client_leaves_the_queue(scripted, monkeypatch):
    prompts = []
    monkeypatch.setattr(scripted.engine_client, "tokenize", lambda prompt: prompts.append(prompt.content) or [])
    with heavy_thread_taken(scripted):
        with scripted.send("/tokenize", {"prompt": "left", "unknown": "a" * 300_000}):
            wait_for(lambda: scripted.api.budget.held > BODY_WEIGHT * 300_000)
        wait_for(lambda: scripted.api.budget.held == 0)
    assert scripted.request("/tokenize", {"prompt": "stayed", "unknown": "a" * 300_000}).status == 200
    assert prompts == [["stayed"]]


def test_arriving_requests_cannot_end_an_answer(scripted, small_budget):
    seed, other = scripted.rig(hold=True), Claim(scripted.api.budget)
    with scripted.open(seed=seed, max_tokens=600, unknown="a" * 200_000) as running:
        wait_for(lambda: scripted.engine_client.stats().requests)
        other.set(5 << 20)  # the budget and its reserve
        try:
            assert scripted.request("/v1/completions", {"prompt": "a"}).status == 429
            scripted.unrig(seed)
            assert b'"completion_tokens":600' in read_until_closed(running)
        finally:
            other.set(0)


def test_a_request_of_many_choices_lets_a_later_one_pass(scripted):
    generations, seed = [], scripted.rig(hold=True)
    scripted.engine_client.on_submit.append(generations.append)
    try:
        with scripted.open(["a"] * 100, max_tokens=3, seed=seed) as many:
            wait_for(lambda: generations)
            with scripted.open(max_tokens=1) as light:
                wait_for(lambda: len(generations) == 2)
                scripted.unrig(seed)
                assert b'"completion_tokens":1,' in read_until_closed(light)
            assert b'"completion_tokens":300,' in read_until_closed(many)
    finally:
        scripted.engine_client.on_submit.pop()
    started = generations[1].choices[0].first_token_at
    assert sum(choice.first_token_at < started for choice in generations[0].choices) <= 16
    with scripted.open(["a"] * 100, seed=scripted.rig(delay=0.05)):
        scripted.wait_until(sequences_running=8, sequences_waiting=92)
    scripted.wait_until_idle()


def test_json_inside_strings_is_counted_too(scripted):
    def chat(*arguments):
        calls = [{"id": "a", "function": {"name": "f", "arguments": one}} for one in arguments]
        return {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": calls}]}

    many = json.dumps({"a": [{}] * 130_000})
    reply = scripted.request("/v1/chat/completions", chat('{"cut": "sho', many, many))
    assert reply.status == 400 and "arguments has 260005 objects and arrays" in reply.text
    reply = scripted.request("/v1/completions", {"prompt": "a", "guided_json": "[" * 2_000_000})
    assert reply.status == 400 and "2000000 characters" in reply.text


def test_choices_times_a_scored_echo_are_refused_before_any_is_run(scripted):
    before = scripted.metrics()["prompt_tokens_total"]
    reply = scripted.request("/v1/completions", {"prompt": PROMPT, "n": 128, "echo": True, "logprobs": 20})
    assert reply.status == 400 and "the limit is 1024" in reply.text
    assert scripted.metrics()["prompt_tokens_total"] == before


@pytest.mark.parametrize("fields", [{"logprobs": 20}, {"n": 8}])
def test_an_answer_that_waits_to_be_sent_counts_too(scripted, small_budget, fields):
    reply = scripted.request("/v1/completions", {"prompt": "a", "max_tokens": 4000, "ignore_eos": True} | fields)
    assert reply.status == 400 and "fewer prompts, choices or logprobs" in reply.text
    wait_for(lambda: scripted.api.budget.held == 0)


def test_a_reply_counts_until_its_client_has_read_it(scripted):
    prompt = scripted.tokenize(" lighthouse")[:1] * 3000
    with scripted.open(prompt, n=8, echo=True, logprobs=20, max_tokens=0, receive_buffer=4096) as slow:
        start = slow.recv(100)
        assert scripted.engine_client.stats().requests == 0 and scripted.api.budget.held > 10e6
        choices = json.loads((start + read_until_closed(slow)).partition(b"\r\n\r\n")[2])["choices"]
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in choices] == [3000] * 8
    wait_for(lambda: scripted.api.budget.held == 0)


def test_the_budget_is_no_less_than_what_waiting_requests_take(scripted):
    """The scripted engine runs in this process, so its copies are traced too."""
    seed, fields = scripted.rig(hold=True), {"n": 128, "stop": [f"stop {number}" for number in range(64)]}
    fields |= {"logit_bias": dict.fromkeys(range(500), 1), "bad_words": [f"word {number}" for number in range(500)]}
    scripted.whole(PROMPT, max_tokens=1, **fields | {"n": 1})
    tracemalloc.start()
    try:
        with scripted.open(PROMPT, seed=seed, **fields):
            wait_for(lambda: scripted.engine_client.stats().requests)
            taken, claimed = tracemalloc.get_traced_memory()[0], scripted.api.budget.held
    finally:
        tracemalloc.stop()
        scripted.unrig(seed)
    assert taken < claimed < 2e6
    scripted.wait_until_idle()


@pytest.mark.parametrize(
    ("path", "key"),
    [("/v1/completions", "logit_bias"), ("/v1/completions", "structured_outputs"), ("/v1/responses", "metadata")],
)
def test_an_object_of_many_bad_entries_gets_one_error_and_not_one_for_each(scripted, path, key):
    reply = scripted.request(path, GENERATING[path] | {key: {f"x{number}": [] for number in range(2000)}})
    assert reply.status == 400 and re.search(rf"{key}: should have at most \d+ \w+, not 2000", reply.text)


def test_a_text_that_cannot_fit_is_not_encoded_whole(text_model, monkeypatch):
    tokenizer, lengths = load_tokenizer(text_model), []
    for text in (tiny.TEXT * 400, " lighthouse" * 30_000, "\N{GIRAFFE FACE}" * 140_000):
        count = len(tokenizer.encode(text, add_special_tokens=False))
        assert tokenizer.fewest_tokens(text, 1000) > 1000 and tokenizer.fewest_tokens(text, len(text) // 9) <= count
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **rest: lengths.append(len(text)) or encode(text, **rest))
    assert tokenizer.fewest_tokens("x7" * 500_000, 120_000) > 120_000 and 0 < sum(lengths) < 200_000


@pytest.mark.parametrize(
    ("limit", "value", "body"),
    [("MAX_SECONDS", 0.05, "{% for other in messages %}{% endfor %}."), ("MAX_CHARACTERS", 1 << 20, "{{ rules }}")],
)
def test_a_template_is_stopped_if_its_cost_is_a_product_of_sizes(monkeypatch, limit, value, body):
    monkeypatch.setattr(f"llmc.conv_templates.jinja.{limit}", value)
    with pytest.raises(LlmcError, match="Send fewer messages"):
        render("{% for message in messages %}" + body + "{% endfor %}", [{}] * 100_000, rules="a" * 1000)


def test_the_text_of_tokens_has_a_limit(scripted, monkeypatch):
    monkeypatch.setattr("llmc.runtime.server.protocols.openai.MAX_DETOKENIZED_BYTES", 1 << 20)
    reply = scripted.request("/detokenize", {"tokens": [0] * 100_000})
    assert reply.status == 400 and "1 MiB" in reply.text


def test_the_trie_of_control_tokens_matches_as_a_plain_list_does():
    draw = random.Random(0)
    for _ in range(200):
        strings = ["".join(draw.choices("<|a.", k=draw.randint(1, 4))) for _ in range(draw.randint(1, 12))]
        plain = "|".join(map(re.escape, sorted(strings, key=len, reverse=True)))
        text = "".join(draw.choices("<|a.b", k=60))
        assert any_of(strings).findall(text) == re.findall(plain, text)


@pytest.mark.parametrize("count", [0, 1, 64, 65, 200])
def test_json_written_gradually_is_the_same(count):
    def value():
        return {"a": [{"b": ({"c": [at]} for at in range(count)), "d": {}}, {}], "é": [], "f": [1, {"g": None}]}

    assert "".join(dumps_gradually(value())) == dumps(value())


def test_any_part_of_the_output_is_a_stop_whatever_tokens_spell_it(scripted):
    draw, pieces = (
        random.Random(0),
        ["the", " sea", "\N{GIRAFFE FACE}", "é", "\n", "<|im_start|>", "<|endoftext|>", "<|"],
    )
    for _ in range(30):
        parts = draw.choices(pieces, k=8)
        first = draw.randrange(8)
        stop = "".join(parts[first : first + draw.randint(1, 3)])
        stop = stop[: draw.randint(1, len(stop))] if stop == parts[first] else stop
        shown = [part for part in parts if len(part) < 9 or part in stop or part.startswith(stop)]
        seed = scripted.reciting(*parts, " and more")
        for ask in (scripted.whole, scripted.streamed):
            assert ask(seed=seed, stop=stop, max_tokens=99)[0] == [("".join(shown).partition(stop)[0], "stop")]


def test_a_grammar_that_allows_only_a_stop_outranks_min_tokens(scripted):
    fields = {"guided_choice": ["a"], "stop_token_ids": scripted.tokenize("a"), "min_tokens": 5}
    assert scripted.whole(**fields) == ([("", "stop")], 1)


@pytest.mark.parametrize(
    ("schema", "status"),
    [
        ({"multipleOf": 2**31}, 400),
        ({"multipleOf": 1.000003}, 400),
        ({"allOf": [{"multipleOf": 1009}, {"multipleOf": 991}]}, 400),
        ({"anyOf": [{"multipleOf": 1009}, {"multipleOf": 991}]}, 200),
        ({"multipleOf": 10**9}, 200),
        ({"multipleOf": 0.25}, 200),
    ],
)
def test_a_divisor_that_would_hold_up_every_other_grammar_is_refused(scripted, schema, status):
    reply = scripted.request("/v1/completions", {"prompt": "a", "guided_json": {"type": "number"} | schema})
    assert (reply.status, "multipleOf can be" in reply.text) == (status, status == 400)
