"""`llmc.LLM` and `llmc chat`."""

import asyncio
import errno
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import llmc
from tests.runtime.server.harness import Server, alive, children, wait_for

GREEDY = {"temperature": 0, "max_tokens": 8}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm(tiny_model) -> Iterator[llmc.LLM]:
    folder, _, library = tiny_model()
    with ThreadPoolExecutor(1) as pool:  # the engine must outlive the thread that asked for it
        made = pool.submit(llmc.LLM, folder, model_lib=library, mode="interactive").result()
    with made:
        yield made


def test_answers_equal_the_servers(llm: llmc.LLM, server: Server) -> None:
    prompts = ["The keeper", llm.tokenize("Hello, world")]
    outputs = llm.generate(prompts, n=2, temperature=1, seed=3, max_tokens=8)
    assert [output.index for output in outputs] == [0, 1, 2, 3]
    assert [(one.text, one.finish_reason) for one in outputs] == server.whole(prompts, n=2, temperature=1, seed=3)[0]
    want = server.chat(**GREEDY).choices[0].message.content
    assert [output.text for output in llm.chat([HELLO, HELLO], **GREEDY)] == [want, want]
    assert "".join(delta.text for delta in llm.stream(HELLO, **GREEDY)) == llm.chat(HELLO, **GREEDY)[0].text == want
    assert llm.generate([]) == []


def test_generation_runs_to_the_limit_by_default(llm: llmc.LLM) -> None:
    (output,) = llm.generate([5] * (llm.max_model_len - 20), ignore_eos=True)
    assert (len(output.token_ids), output.finish_reason) == (20, "length")


def test_leaving_a_stream_cancels_its_request(llm: llmc.LLM) -> None:
    before = llm._client.stats().totals.generated_tokens
    for _ in llm.stream("The", ignore_eos=True):
        break
    llm.generate("The", **GREEDY)
    assert llm._client.stats().totals.generated_tokens - before < llm.max_model_len - 1


def test_it_works_inside_an_event_loop_as_in_a_notebook_and_from_threads(llm: llmc.LLM) -> None:
    async def cell() -> str:
        return llm.generate("The", **GREEDY)[0].text

    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda _: asyncio.run(cell()), range(8)))
    assert texts == [llm.generate("The", **GREEDY)[0].text] * 8


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ("a", {"temprature": 0}, "Unknown option 'temprature'"),
        ("a", {"n": 0}, "n: "),
        ("", {}, "empty"),
        ("\ud83d", {}, "surrogate"),
    ],
    ids=range(4),
)
def test_mistakes_raise_errors_that_name_them(llm: llmc.LLM, prompt: str, options: dict, words: str) -> None:
    with pytest.raises(llmc.RequestError, match=words):
        llm.generate(prompt, **options)


def test_closing_ends_the_engine_and_calls_in_flight(tiny_model, tmp_path: Path) -> None:
    source, _, library = tiny_model()
    shutil.copy(Path(source) / "llmc-config.json", tmp_path)
    before = set(children(os.getpid()))
    llm = llmc.LLM(tmp_path, model_lib=library, random_weights=True)
    (engine,) = set(children(os.getpid())) - before
    with pytest.raises(llmc.RequestError, match="no tokenizer"):
        llm.generate("text")
    (output,) = llm.generate([1, 2, 3], max_tokens=3, ignore_eos=True)
    assert list(map(int, output.text.split())) == output.token_ids
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(llm.generate, [1], n=128, ignore_eos=True)
        wait_for(lambda: llm._client.stats().requests)
        llm.close()
        assert isinstance(call.exception(30), llmc.LlmcError)
    assert not alive(engine)
    with pytest.raises(llmc.LlmcError, match="closed"):
        llm.generate([1])


def test_a_plain_script_needs_no_main_guard_and_no_close(tiny_model, tmp_path: Path) -> None:
    folder, _, library = tiny_model()
    (tmp_path / "script.py").write_text(
        "import sys, llmc\n"
        f"llm = llmc.LLM({str(folder)!r}, model_lib={str(library)!r})\n"
        "print(len(llm.generate('The', max_tokens=5, ignore_eos=True)[0].token_ids))\n"
        "print({'torch', 'tvm', 'tvm_ffi', 'starlette'} & set(sys.modules))\n"
    )
    run = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=120)
    assert (run.returncode, run.stdout, run.stderr) == (0, "5\nset()\n", "")


def chat(model: list, typed: str, *flags: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "llmc", "chat", *model, *flags]
    return subprocess.run(command, input=typed, capture_output=True, encoding="utf-8", timeout=120)


def shown(text: str) -> str:
    return "".join(one for one in text if one in "\t\n" or not (one < " " or "\x7f" <= one <= "\x9f")) + "\n"


def test_chat_keeps_the_conversation_until_reset(llm: llmc.LLM, tiny_model) -> None:
    first = llm.chat(HELLO, **GREEDY)[0].text
    second = llm.chat([*HELLO, {"role": "assistant", "content": first}, *HELLO], **GREEDY)[0].text
    session = chat(tiny_model(), "/set temperature=0;max_tokens=8\nHello\nHello\n/reset\nHello\n/set top_p=7\n")
    assert first != second and session.stdout == shown(first) + shown(second) + shown(first)
    assert (session.returncode, session.stderr) == (1, "Error: top_p: Input should be less than or equal to 1.\n")


@pytest.mark.soak
def test_chat_answers_one_prompt(llm: llmc.LLM, tiny_model) -> None:
    options = "--prompt", "Hello", "--set", "temperature=0;max_tokens=8"
    assert chat(tiny_model(), "", *options).stdout == shown(llm.chat(HELLO, **GREEDY)[0].text)


def test_calls_end_if_no_process_can_be_started_for_a_restart(tiny_model, monkeypatch: pytest.MonkeyPatch) -> None:
    def refuse(module: str) -> None:
        raise OSError(errno.EMFILE, "Too many open files")

    folder, _, library = tiny_model()
    with llmc.LLM(folder, model_lib=library) as llm:
        monkeypatch.setattr("llmc.runtime.client.engine_process.EngineProcess", refuse)
        os.kill(llm._client._replicas.supervisors[0].process.pid, signal.SIGKILL)
        with pytest.raises(llmc.LlmcError, match=r"no process could be started.*Too many open files"):
            llm.generate("The", **GREEDY)
