"""A server with LoRA adapters: choosing, loading and unloading them."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import llmc
from llmc.adapters import ADAPTER_FILE, Factors, adapter_rank, save_adapter
from llmc.runtime.deploy.deployment import prepare
from tests import adapters, tiny
from tests.runtime.server.harness import Server

PROMPT = list(range(100, 164))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def tuned(reference, folder):
    return {"base": reference} | adapters.three(reference, folder)


@pytest.fixture(scope="module")
def library(build):
    return build.library(build().folder, max_lora_rank=32)


@pytest.fixture(scope="module")
def lora_server(build, library, folder, tuned):
    flags = ["--lora-modules", f"narrow={folder / 'narrow'}", f"rs={folder / 'rs'}", "--served-model-name", "base"]
    flags += ["--allow-lora-updates", "--overrides", "max_loras=3"]
    with Server([build().folder, "--model-lib", library], *flags, environment={"LLMC_HOME": str(folder)}) as server:
        yield server


def expected_logprobs(model, prompt, tokens):
    logits = torch.from_numpy(tiny.reference_logits(model, [*prompt, *tokens]))[len(prompt) - 1 : -1]
    assert logits.argmax(1).tolist() == tokens
    return logits.log_softmax(1).amax(1).numpy()


def check(server, name, model, prompt=PROMPT):
    """Gives the number of cached tokens."""
    reply = server.complete(prompt, model=name, logprobs=0, max_tokens=4, ignore_eos=True)
    tokens = list(prompt)
    for logprob in reply.choices[0].logprobs.token_logprobs:
        logprobs = torch.from_numpy(tiny.reference_logits(model, tokens)[-1]).log_softmax(0)
        assert logprob == pytest.approx(float(logprobs.max()), abs=1e-3)
        tokens.append(int(logprobs.argmax()))
    assert (reply.model, len(tokens)) == (name, len(prompt) + 4)
    return reply.usage.prompt_tokens_details.cached_tokens


def update(server, verb, name, path=None, **fields):
    return server.request(f"/v1/{verb}_lora_adapter", {"lora_name": name, "lora_path": path and str(path)} | fields)


def test_a_prefix_is_shared_only_within_an_adapter(lora_server, tuned):
    names = ["base", "narrow", "rs"]
    assert [check(lora_server, name, tuned[name]) for name in names * 2] == [0, 0, 0, 48, 48, 48]


def test_models_are_listed_and_chosen_on_every_route(lora_server):
    assert [(model.id, model.parent) for model in lora_server.client.models.list()] == [
        ("base", None),
        ("narrow", "base"),
        ("rs", "base"),
    ]
    assert lora_server.request("/v1/completions", {"model": "narow", "prompt": "a"}).status == 404
    messages, greedy = [{"role": "user", "content": "Hi"}], {"temperature": 0}
    texts = {}
    for name in ("base", "rs"):
        chat = lora_server.client.chat.completions.create(model=name, messages=messages, max_tokens=16, **greedy)
        response = lora_server.client.responses.create(model=name, input=messages, max_output_tokens=16, **greedy)
        message = lora_server.request("/v1/messages", {"model": name, "messages": messages, "max_tokens": 16} | greedy)
        assert chat.model == response.model == message.json()["model"] == name
        texts[name] = chat.choices[0].message.content.strip()
        assert texts[name] == response.output_text.strip() == message.json()["content"][0]["text"].strip()
    assert texts["base"] != texts["rs"]


def test_loading_unloading_and_a_restart(lora_server, folder, tuned):
    server, prompt = lora_server, PROMPT[::-1]
    assert update(server, "load", "late", folder / "patterned").status == 200
    assert "slots" in update(server, "load", "fourth", folder / "rs").text
    models = {**tuned, "late": tuned["patterned"]}
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: check(server, name, models[name], prompt), ["base", "narrow", "rs", "late"]))

    with server.open(model="late", seed=server.rig(delay=0.05)):
        server.wait_until(sequences_running=1)
        assert update(server, "unload", "late").status == 200
        assert update(server, "load", "late", folder / "narrow").status == 409  # its slot is still in use
    server.wait_until_idle()
    assert server.request("/v1/completions", {"model": "late", "prompt": "a"}).status == 404
    assert update(server, "load", "late", folder / "rs").status == 200
    check(server, "late", tuned["rs"], prompt)
    assert update(server, "load", "late", folder / "absent", load_inplace=True).status == 400
    check(server, "late", tuned["rs"], prompt)
    assert update(server, "load", "late", folder / "narrow", load_inplace=True).status == 200
    check(server, "late", tuned["narrow"], prompt)  # neither the slot's old weights nor their pages
    for path in list(folder.rglob(ADAPTER_FILE)):
        shutil.rmtree(path.parent)
    os.kill(server.ranks[0], signal.SIGKILL)
    assert [check(server, name, tuned[model]) for name, model in (("rs", "rs"), ("late", "narrow"))] == [0, 0]
    assert update(server, "unload", "late").status == 200


def test_a_converted_adapter_with_a_changed_byte_is_refused(tmp_path):
    ones = np.ones((1, 4, 8), np.float32)
    save_adapter(tmp_path, {"layers.0.out": Factors(ones, ones[0].T, np.zeros(8, np.uint8))})
    assert adapter_rank(tmp_path) == 4
    data = bytearray((tmp_path / ADAPTER_FILE).read_bytes())
    data[-20] ^= 1
    (tmp_path / ADAPTER_FILE).write_bytes(data)
    with pytest.raises(llmc.LlmcError, match="damaged"):
        adapter_rank(tmp_path)


def test_bad_updates_change_nothing(lora_server, server, folder, reference):
    adapters.adapted(reference, folder / "wide", r=40, target_modules=["q_proj"])
    for name, path, words in [
        ("rs", folder / "rs", "loaded already"),
        ("base", folder / "rs", "base model"),
        ("new", folder / "absent", "does not exist"),
        ("new", folder / "wide", "max_lora_rank=40"),
        ("new\n", folder / "rs", "printable"),
    ]:
        reply = update(lora_server, "load", name, path)
        assert (reply.status, words in reply.text) == (400, True), reply.text
    assert update(lora_server, "unload", "new").status == 404
    assert len(lora_server.client.models.list().data) == 3
    assert update(server, "load", "new", folder / "rs").status == 403


def test_from_python(build, library, folder, tuned, monkeypatch):
    monkeypatch.setenv("LLMC_HOME", str(folder))
    options = {"lora_modules": {"rs": folder / "rs"}, "overrides": "max_loras=2"}
    with llmc.LLM(build().folder, model_lib=library, **options) as llm:
        llm.load_lora("narrow", folder / "narrow")
        for name in ("rs", "narrow", None):
            (output,) = llm.generate(PROMPT, model=name, temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
            expected = expected_logprobs(tuned[name or "base"], PROMPT, output.token_ids)
            np.testing.assert_allclose([entry.logprob for entry in output.logprobs], expected, atol=1e-3)
        llm.unload_lora("rs")
        with pytest.raises(llmc.RequestError, match="no adapter 'rs'"):
            llm.generate(PROMPT, model="rs")
    with pytest.raises(llmc.LlmcError, match=r"takes no adapters.*max_lora_rank=16"):
        prepare(build().folder, model_lib=build().library, **options)
