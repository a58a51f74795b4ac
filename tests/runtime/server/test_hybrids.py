"""Qwen3.5 as it is released, with a vision tower, through a server."""

import signal

import pytest

from tests import foreign, parity
from tests.compiler.families.test_hybrids import released
from tests.runtime.server.harness import Server
from tests.runtime.server.test_faults import undisturbed_streams


@pytest.fixture(scope="module")
def served(build, tmp_path_factory):
    """The server, and the model in transformers."""
    model, checkpoint = released("qwen3_5", tmp_path_factory.mktemp("qwen") / "model")
    built = foreign.built_from(build, checkpoint, "q0f32")
    flags = ["--overrides", "prefill_chunk_size=128", "--speculative-mode", "ngram"]
    with Server([built.folder, "--model-lib", built.library], *flags, overlap_scheduling=True) as server:
        yield server, model


def test_a_repeated_prompt_is_cached_and_gives_the_text_of_transformers(served):
    (server, model), prompt = served, list(range(100, 300))
    expected = server.request("/detokenize", {"tokens": parity.greedy(model, prompt, 6)}).json()["prompt"]
    first, again = (server.complete(prompt, max_tokens=6, n=n, ignore_eos=True) for n in (1, 3))
    assert [choice.text for choice in (*first.choices, *again.choices)] == [expected] * 4
    assert again.usage.prompt_tokens_details.cached_tokens == 192


@pytest.mark.parametrize(
    ("route", "key", "image"),
    [
        ("chat/completions", "messages", {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}),
        ("responses", "input", {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}),
        ("messages", "messages", {"type": "image", "source": {"type": "url", "url": "data:image/png;base64,AAAA"}}),
    ],
)
def test_an_image_gets_a_400_that_says_why(served, route, key, image):
    length = {"max_tokens": 1} if route == "messages" else {}
    reply = served[0].request(f"/v1/{route}", {key: [{"role": "user", "content": [image]}], **length})
    assert reply.status == 400 and "llmc does not run this model's vision tower" in reply.json()["error"]["message"]


def test_streams_resume_after_a_crash(served):
    with undisturbed_streams(served[0], at="decode", rank=0, fault=signal.SIGKILL):
        pass
