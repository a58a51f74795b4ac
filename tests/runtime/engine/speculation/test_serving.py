"""Speculation through `llmc serve`, `llmc.LLM`, `llmc bench` and `llmc plan`."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import llmc as package
from llmc.runtime.messages.request import EngineRequest
from llmc.runtime.worker.library import Library
from tests import parity, predictable, tiny
from tests.commands import llmc, refused
from tests.predictable import CYCLE, Run, following
from tests.runtime.server.harness import Server, wait_for

PROMPT = following(70, 5)
ANSWER = following(PROMPT[-1], 30)
SCHEMA = {"type": "array", "items": {"type": "string", "maxLength": 40}, "minItems": 2, "maxItems": 3}


def serve(built, *flags):
    return Server([built.folder, "--model-lib", built.library], *flags, rigged=False)


@pytest.fixture(scope="module")
def plain(build):
    with serve(predictable.model(build)) as server:
        yield server


@pytest.fixture(scope="module")
def medusa(build):
    """Five heads that are always right, so a step gives six tokens."""
    flags = "--speculative-mode", "medusa", "--additional-models", predictable.heads(build, "right", shards=2)
    with serve(predictable.model(build, shards=2), *flags, "--overrides", "spec_draft_length=5") as server:
        yield server


def accepted_during(server, work):
    before = server.metrics()["accepted_tokens_total"]
    result = work(server)
    server.wait_until_idle()
    return result, server.metrics()["accepted_tokens_total"] - before


def test_two_published_heads_on_two_shards_answer_a_chinese_prompt(build, tmp_path):
    built, question = predictable.model(build, shards=2), "请介绍一下北京的历史。"
    heads = predictable.save_heads(tmp_path / "medusa-tiny", "right", heads=2, layers=1)
    flags = "--speculative-mode", "medusa", "--additional-models", str(heads)
    with serve(built, *flags) as server:
        reply = server.chat(question, temperature=0.0, top_p=0.1, max_tokens=60, ignore_eos=True)
        assert "Medusa heads" in server.log
        wait_for(lambda: server.metrics()["accepted_tokens_total"] > 0, 5)
    tokenizer = tiny.transformers.AutoTokenizer.from_pretrained(built.checkpoint)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    tokens = parity.greedy(tiny.reference(built.checkpoint), prompt["input_ids"], 60)
    assert reply.choices[0].message.content == tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("ending", ["stop token", "stop string", "max_tokens"])
def test_an_answer_ends_inside_a_run_of_accepted_tokens(plain, medusa, ending):
    """The first token comes with the prompt, and six more with each step. The third of the second six ends it."""
    decode = lambda tokens: plain.request("/detokenize", {"tokens": tokens}).json()["prompt"]  # noqa: E731
    fields = {"max_tokens": 30, "logprobs": 2} | {
        "stop token": {"stop_token_ids": [ANSWER[9]]},
        "stop string": {"stop": decode(ANSWER[9:10])},
        "max_tokens": {"max_tokens": 10},
    }[ending]
    ours, accepted = accepted_during(medusa, lambda server: server.complete(PROMPT, **fields))
    theirs = plain.complete(PROMPT, **fields)
    (choice,), (expected,) = ours.choices, theirs.choices
    assert accepted >= 7
    assert (choice.text, choice.finish_reason) == (expected.text, "length" if ending == "max_tokens" else "stop")
    assert choice.text == decode(ANSWER[: 10 if ending == "max_tokens" else 9])
    assert ours.usage.completion_tokens == theirs.usage.completion_tokens == 10
    assert choice.logprobs.tokens == expected.logprobs.tokens
    assert choice.logprobs.token_logprobs == pytest.approx(expected.logprobs.token_logprobs, abs=1e-4)
    assert medusa.streamed(PROMPT, **fields) == medusa.whole(PROMPT, **fields)


def test_a_grammar_holds_along_the_draft_tokens(plain, medusa):
    schema = {"type": "json_schema", "json_schema": {"name": "words", "schema": SCHEMA}}

    def answer(server):
        return server.chat(response_format=schema, temperature=1, seed=4, max_tokens=400).choices[0].message.content

    text, accepted = accepted_during(medusa, answer)
    assert text == answer(plain) and len(json.loads(text)) in (2, 3) and accepted > 0


def test_an_answer_that_was_drafted_is_cached_for_the_next_turn(plain, medusa):
    prompt, fields = following(200, 10), {"max_tokens": 40, "logprobs": 0}
    medusa.complete(prompt, **fields)
    prompt += following(prompt[-1], 40)
    ours, theirs = medusa.complete(prompt, **fields), plain.complete(prompt, **fields)
    assert ours.usage.prompt_tokens_details.cached_tokens == 48
    assert ours.choices[0].logprobs.token_logprobs == pytest.approx(theirs.choices[0].logprobs.token_logprobs, abs=1e-4)


def test_streams_outlive_a_rank_and_go_on_drafting(plain, medusa):
    fields = {"max_tokens": 3000, "ignore_eos": True, "temperature": 1, "seed": 3, "presence_penalty": 0.3}
    with ThreadPoolExecutor() as pool:
        generated = medusa.metrics()["generated_tokens_total"]
        stream = pool.submit(medusa.streamed, PROMPT, **fields)
        wait_for(lambda: medusa.metrics()["generated_tokens_total"] > generated + 20)
        os.kill(medusa.ranks[1], signal.SIGKILL)
        wait_for(lambda: medusa.metrics()["restarts_total"] == 1)
        accepted = medusa.metrics()["accepted_tokens_total"]
        assert stream.result() == plain.streamed(PROMPT, **fields)
    assert medusa.metrics()["accepted_tokens_total"] > accepted


def test_the_status_line_shows_acceptance(medusa):
    medusa.complete(PROMPT, max_tokens=30)
    wait_for(lambda: ", accepted " in medusa.log, 30)
    assert medusa.metrics()["guessed_tokens_total"] >= medusa.metrics()["accepted_tokens_total"] > 0


def test_the_python_api_takes_a_draft_model(build, plain):
    built, draft = predictable.model(build), predictable.model(build, seed=1)
    options = {"speculative_mode": "small_draft", "additional_models": f"{draft.folder},{draft.library}"}
    with package.LLM(
        built.folder, model_lib=built.library, device="cpu", overrides="spec_draft_length=3", **options
    ) as llm:
        (output,) = llm.generate(PROMPT, max_tokens=30, temperature=1, seed=9)
        assert llm._client.stats().totals.accepted_tokens > 0
    assert output.text == plain.complete(PROMPT, max_tokens=30, temperature=1, seed=9).choices[0].text


def test_bench_counts_every_token_of_a_step(build):
    built = predictable.model(build)
    flags = f"--speculative-mode medusa --additional-models {predictable.heads(build, 'right')}"
    sizes = "--overrides spec_draft_length=5 --batch-sizes 1 --prompt-tokens 8 --new-tokens 25 --rounds 1"
    printed = llmc(f"bench {built.folder} --model-lib {built.library} --device cpu {flags} {sizes} --json").stdout
    assert json.loads(printed)["results"][0]["tokens_per_step"] == 6


@pytest.mark.parametrize("mode", ["ngram", "small_draft", "medusa"])
def test_the_plan_counts_all_that_speculation_allocates(build, monkeypatch, mode):
    built, allocated = predictable.model(build), []
    draft = f"{built.folder},{built.library}"
    additional = {"ngram": None, "small_draft": draft, "medusa": predictable.heads(build, "right")}[mode]

    def allocate(library, size, host):
        allocated.append(size)
        return library._module.get_function("llmc_allocate", query_imports=True)(size, host)

    monkeypatch.setattr(Library, "allocate", allocate, raising=False)
    sizes = "max_total_seq_length=4096;spec_draft_length=4"
    with built.executor(overrides=sizes, speculative_mode=mode, additional_models=additional) as executor:
        at_start, plan = sum(allocated), executor.plan
        assert Run(executor, [EngineRequest(0, following(70, 2 * CYCLE), 30)]).stats.accepted_tokens > 0
    counted = sum(line.nbytes for line in plan.lines if line.name not in ("process", "alignment"))
    alignment = {"ngram": 0, "small_draft": 6 << 20, "medusa": 4 << 20}[mode]
    assert sum(allocated) == at_start == counted - alignment

    flags = f"--speculative-mode {mode}" + (f" --additional-models {additional}" if additional else "")
    foreseen = json.loads(llmc(f"plan {built.folder} --device cpu --overrides {sizes} {flags} --json").stdout)["lines"]
    assert [line for line in foreseen if line["name"] != "process"] == [
        line for line in plan.as_json()["lines"] if line["name"] != "process"
    ]


@pytest.mark.parametrize(("mode", "line"), [("small_draft", "draft model"), ("medusa", "Medusa heads")])
def test_the_plan_takes_what_is_not_converted_yet(build, tmp_path, mode, line):
    built = predictable.model(build)
    raw = predictable.save_heads(tmp_path, "right") if mode == "medusa" else built.checkpoint
    flags = f"--device-memory 8G --speculative-mode {mode} --additional-models {raw}"
    assert line in llmc(f"plan {built.folder} {flags}").stdout


def test_the_plan_checks_a_drafts_vocabulary_as_far_as_it_is_known(build, tmp_path, caplog):
    built = predictable.model(build)
    plan = f"plan {built.folder} --device-memory 8G --speculative-mode small_draft --additional-models"
    draft = shutil.copytree(built.folder, tmp_path / "draft")
    config = json.loads((draft / "llmc-config.json").read_text())
    (draft / "llmc-config.json").write_text(json.dumps(config | {"tokenizer_size": 77}))
    refused(f"{plan} {draft}", "has 77 tokens", "same vocabulary")

    config = json.loads((built.checkpoint / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 1024}))
    result = llmc(f"{plan} {tmp_path / 'config.json'}")
    assert "draft model" in result.stdout and "vocab_size is 1024" in result.stderr + caplog.text
