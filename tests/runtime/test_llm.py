"""`llmc.LLM` without an engine: what it makes of its arguments, and calls that race `close`."""

import asyncio
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import llmc
from llmc.runtime.llm import ClientThread

HELLO = {"role": "user", "content": "Hello"}


@pytest.fixture
def llm():
    """Gives back the prompts that it would run."""
    processor = SimpleNamespace(
        completion=lambda request, _: request.prompt[0],
        chat=lambda request, _: request.messages[0].text,
        detokenize=list,
    )
    llm = object.__new__(llmc.LLM)
    llm._client, llm._run = SimpleNamespace(processor=processor, supervisor=SimpleNamespace(limits=None)), list
    return llm


@pytest.mark.parametrize("method", ["generate", "chat", "stream", "tokenize", "detokenize"])
@pytest.mark.parametrize("value", [None, 3, b"text", {"a": 1}, [None], [1.5]], ids=repr)
def test_an_argument_of_the_wrong_kind_is_named(llm, method, value):
    with pytest.raises(llmc.RequestError, match=r"^(prompt|messages|text|tokens)\b"):
        getattr(llm, method)(value)


def test_arrays_and_iterators_do_for_lists(llm):
    assert llm.generate(np.array([1, 2])) == llm.generate([np.array([1, 2])]) == [[1, 2]]
    assert llm.generate(text for text in "ab") == ["a", "b"]
    assert llm.chat(iter([HELLO])) == llm.chat([(HELLO,)]) == ["Hello"]
    assert llm.detokenize(list(np.array([1, 2]))) == [1, 2]
    assert llm.generate([]) == []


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
