"""`llmc.LLM` on the scripted engine: what it makes of its arguments, what it returns, and calls that race `close`."""

import asyncio
import base64
import pickle
import threading

import numpy as np
import pytest

import llmc
from llmc.cli.chat import Session
from llmc.runtime.llm import ClientThread
from tests.runtime import scripted

HELLO = {"role": "user", "content": "Hello"}
# [Output, Delta], with a logprob and a tool call, pickled by llmc 0.1.0.
RELEASED_PICKLE = base64.b64decode(
    "gASVhAEAAAAAAABdlCiMF2xsbWMucnVudGltZS5nZW5lcmF0aW9ulIwGT3V0cHV0lJOUKYGUTn2UKIwFaW5kZXiUSwCMDXByb21wdF90b2tlbnOU"
    "SwOMDWNhY2hlZF90b2tlbnOUSwCMBHRleHSUjAFhlIwJdG9rZW5faWRzlF2USwVhjAhsb2dwcm9ic5RdlGgBjAdMb2dwcm9ilJOUKEsFR7/wAAAA"
    "AAAASwVHv/AAAAAAAACGlIWUSwB0lIGUYYwKdG9vbF9jYWxsc5RdlGgBjAhUb29sQ2FsbJSTlCmBlE59lCiMAmlklIwBY5SMBG5hbWWUjAFmlIwJ"
    "YXJndW1lbnRzlIwCe32UdYaUYmGMDWZpbmlzaF9yZWFzb26UaBV1hpRiaAGMBURlbHRhlJOUKYGUTn2UKGgGSwBoCYwAlGgLSwWFlGgNKWgVXZSM"
    "F2xsbWMucnVudGltZS50b29sX2NhbGxzlIwJQ2FsbERlbHRhlJOUKEsAaCBoHGgedJSBlGFoImgVdYaUYmUu"
)


@pytest.fixture(scope="module")
def engine():
    return scripted.ScriptedEngine()


@pytest.fixture(scope="module")
def llm(text_model, engine):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("llmc.runtime.llm.EngineProcess", lambda: engine)
        patch.setattr("llmc.runtime.llm.prepare", lambda folder, **_: scripted.deployment(folder))
        made = llmc.LLM(text_model)
    with made:
        yield made


@pytest.mark.parametrize("method", ["generate", "chat", "stream", "tokenize", "detokenize"])
@pytest.mark.parametrize("value", [None, 3, b"text", {"a": 1}, [None], [1.5]], ids=repr)
def test_an_argument_of_the_wrong_kind_is_named(llm, method, value):
    with pytest.raises(llmc.RequestError, match=r"^(prompt|messages|text|tokens)\b"):
        getattr(llm, method)(value)


def test_arrays_and_iterators_do_for_lists(llm):
    def echoed(prompts):
        return [output.text for output in llm.generate(prompts, echo=True, max_tokens=0)]

    assert echoed(np.array([1, 2])) == echoed([np.array([1, 2])]) == ["<|im_start|><|im_end|>"]
    assert echoed(text for text in "ab") == ["a", "b"]
    options = {"temperature": 0, "max_tokens": 3}
    assert llm.chat(iter([HELLO]), **options) == llm.chat([(HELLO,)], **options) == llm.chat([HELLO], **options)
    assert llm.detokenize(list(np.array([1, 2]))) == "<|im_start|><|im_end|>"
    assert llm.generate([]) == []


def test_deltas_add_up_to_the_output(llm, engine):
    script = [*llm.tokenize('Well.\n<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'), 2]
    engine.rigs[1] = {"script": script}
    options = {"seed": 1, "tools": [{"function": {"name": "f"}}], "logprobs": True}
    (output,), deltas = llm.chat([HELLO], **options), list(llm.stream([HELLO], **options))
    assert [list(delta.token_ids) for delta in deltas] == [[token] for token in script] and output.token_ids == script
    assert "".join(delta.text for delta in deltas) == output.text == "Well."
    assert [entry for delta in deltas for entry in delta.logprobs] == output.logprobs
    assert [entry.token for entry in output.logprobs] == script[:-1]
    parts, (call,) = [part for delta in deltas for part in delta.tool_calls], output.tool_calls
    assert (
        (parts[0].name, "".join(part.arguments for part in parts)) == (call.name, call.arguments) == ("f", '{"a": 1}')
    )
    assert [delta.finish_reason for delta in deltas] == [None] * (len(script) - 1) + ["tool_calls"]


def test_pickles_of_the_first_release_load():
    output, delta = pickle.loads(RELEASED_PICKLE)
    assert isinstance(output, llmc.Output) and isinstance(delta, llmc.Delta)
    assert (output.text, output.logprobs[0].top, output.tool_calls[0].name) == ("a", ((5, -1.0),), "f")
    assert (delta.tool_calls[0].number, delta.tool_calls[0].arguments, delta.finish_reason) == (0, "{}", "tool_calls")


@pytest.mark.parametrize("moment", ["before it is queued", "once the loop has stopped"])
def test_a_call_that_races_close_raises(monkeypatch, moment):
    monkeypatch.setattr(ClientThread, "_open", lambda *_: asyncio.sleep(0))
    thread, queue, errors = ClientThread(None, None), asyncio.run_coroutine_threadsafe, []

    def overtaken(work, loop):
        monkeypatch.undo()
        if moment == "once the loop has stopped":
            monkeypatch.setattr(loop, "close", lambda: None)
        thread.close()
        return queue(work, loop)

    def call():
        with pytest.raises(llmc.LlmcError) as caught:
            thread.call(work := asyncio.sleep(0))
        work.close()
        errors.append(str(caught.value))

    monkeypatch.setattr(asyncio, "run_coroutine_threadsafe", overtaken)
    caller = threading.Thread(target=call, daemon=True)
    caller.start()
    caller.join(30)
    monkeypatch.undo()
    thread._loop.close()
    assert errors == ["This LLM has been closed."]


def test_reasoning_comes_apart_in_python_and_in_the_terminal(text_model, monkeypatch, capsys):
    engine = scripted.ScriptedEngine()
    monkeypatch.setattr("llmc.runtime.llm.prepare", lambda *_, **__: scripted.deployment(text_model))
    monkeypatch.setattr("llmc.runtime.llm.EngineProcess", lambda: engine)
    with llmc.LLM("tiny", chat_template="qwen3", reasoning_parser="auto") as llm:
        thought = llm.tokenize("<think>Hm.</think>")
        engine.rigs[1] = {"script": [*thought, *llm.tokenize("Yes."), 2]}
        (output,), deltas = llm.chat([HELLO], seed=1), list(llm.stream([HELLO], seed=1))
        Session(llm, None, {"seed": 1}).answer("Hello")
    assert (output.reasoning, output.text, output.reasoning_tokens) == ("Hm.", "Yes.", len(thought))
    assert "".join(delta.reasoning for delta in deltas) == "Hm."
    assert capsys.readouterr() == ("Yes.\n", "Hm.\n\n")


def test_one_prompts_error_can_leave_the_others_their_outputs(llm):
    prompts, options = [[5, 6], [7] * 5000, [], [8]], {"max_tokens": 3, "n": 2, "seed": 1, "ignore_eos": True}
    outputs = llm.generate(prompts, return_errors=True, **options)
    assert [output.index for output in outputs] == list(range(8))
    assert [len(output.token_ids) for output in outputs] == [3, 3, 0, 0, 0, 0, 3, 3]
    assert [output.error and output.error.param for output in outputs] == [None] * 2 + ["prompt"] * 4 + [None] * 2
    assert pickle.loads(pickle.dumps(outputs))[2].error.code == "context_length_exceeded"
    good, bad = llm.chat([[HELLO], [{"role": "nobody"}]], return_errors=True, max_tokens=2)
    assert (good.error, bad.error.param) == (None, "messages")
    with pytest.raises(llmc.RequestError, match="5000 tokens"):
        llm.generate(prompts, **options)
    with pytest.raises(llmc.RequestError, match="temperature"):
        llm.generate(prompts, return_errors=True, temperature=-1)
