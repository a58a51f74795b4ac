"""`llmc run_batch`: on the scripted engine, and as a real process that is killed."""

import json
import os
import random
import signal
from collections import Counter

import psutil
import pytest

from tests.commands import llmc, refused
from tests.runtime import scripted
from tests.runtime.server.harness import Command, wait_for


def line(name, route="/v1/completions", **body):
    body = {"prompt": f"Text {name}", "max_tokens": 2, "temperature": 0, "ignore_eos": True} | body
    return json.dumps({"custom_id": name, "method": "POST", "url": route, "body": body}, ensure_ascii=False)


def rows_of(path):
    return [json.loads(text) for text in path.read_text().splitlines()]


@pytest.fixture
def run(text_model, tmp_path, monkeypatch):
    """run(lines) gives the rows."""
    monkeypatch.setattr("llmc.runtime.client.engine_process.EngineProcess", scripted.ScriptedEngine)
    monkeypatch.setattr("llmc.runtime.deploy.deployment.prepare", lambda **_: scripted.deployment(text_model))
    monkeypatch.chdir(tmp_path)

    def run(lines, **saving):
        (tmp_path / "in").write_text("\n".join(lines), **{"errors": "surrogateescape"} | saving)
        llmc("run_batch m -i in -o out")
        return rows_of(tmp_path / "out")

    return run


def test_rows_hold_the_bodies_that_the_routes_give(run):
    from openai.types import Completion
    from openai.types.chat import ChatCompletion
    from openai.types.responses import Response

    chat = line("chat", "/chat/completions", messages=[{"role": "user", "content": "Hi"}], stream=True)
    rows = {row["custom_id"]: row for row in run([line(7), chat, line("r", "/v1/responses", input="Hi", prompt=None)])}
    assert all((row["response"]["status_code"], row["error"]) == (200, None) for row in rows.values())
    for name, kind in ((7, Completion), ("chat", ChatCompletion), ("r", Response)):
        assert kind.model_validate(rows[name]["response"]["body"]).usage.total_tokens > 2


@pytest.mark.parametrize(
    ("bad", "name", "words"),
    [
        (line("b")[:-9], "b", "not valid JSON"),
        ("[1]", None, "should be a JSON object"),
        (line("b", prompt="caf\udce9"), "b", "not valid JSON in UTF-8"),
        (line(None), None, "custom_id: should be a string"),
        (line("a", prompt="Again"), None, "'a' is that of line 1"),
        (line("b", "/v1/load_lora_adapter"), "b", "url: should be one of"),
        (line("b").replace("POST", "GET"), "b", "should be POST"),
        ('{"custom_id": "b", "url": "/v1/completions"}', "b", "body: should be an object"),
        (line("b", prompt=[5] * 5000), "b", "5000 tokens"),
        (line("b", "/v1/embeddings", input="a"), "b", "cannot embed"),
    ],
    ids=range(10),
)
def test_a_bad_line_gets_a_row_and_costs_nothing_else(run, bad, name, words):
    rows = run([line("a"), "", bad, line("c")])
    (failed,) = (row for row in rows if row["error"])
    assert (len(rows), failed["custom_id"], failed["response"]["status_code"]) == (3, name, 400)
    assert failed["error"]["message"].startswith("Line 3: ") and words in failed["error"]["message"]
    assert sorted(map(str, run([line("a"), "", bad, line("c")]))) == sorted(map(str, rows))


def test_a_line_over_the_limit_is_skipped_whole(run, monkeypatch):
    monkeypatch.setattr("llmc.runtime.server.batch.lines.MAX_BODY_BYTES", 1000)
    rows = run([line("a", prompt="é" * 5000), line("b")])
    assert {row["custom_id"]: row["response"]["status_code"] for row in rows} == {"a": 413, "b": 200}


@pytest.mark.parametrize(
    "saving", [{"encoding": "utf-8-sig", "newline": "\r\n"}, {"encoding": "utf-16"}, {"newline": "\r"}]
)
def test_files_as_people_save_them(run, saving):
    rows = run([line("é\u2028"), "  ", line("b") + " ", ""], **saving)
    assert sorted((row["custom_id"], row["error"]) for row in rows) == [("b", None), ("é\u2028", None)]


def test_a_second_run_answers_only_what_is_missing_mended_or_new(run, tmp_path):
    first = run([line("a"), line("b", max_tokens=-1), line("c"), line("d")])
    kept = [row for row in first if row["custom_id"] in "ab"]
    lost = next(row for row in first if row["custom_id"] == "d") | {"response": {"status_code": 500}}
    lost["error"] = {"code": "server_error", "message": "Line 2: lost"}
    long = next(row for row in first if row["custom_id"] == "c") | {"response": {"status_code": 400}}
    long["error"] = {"code": "context_length_exceeded", "message": "Line 5: long"}
    (tmp_path / "out").write_text("".join(json.dumps(row) + "\n" for row in (*kept, lost, long)) + '{"id":"ba\0\0')
    second = run([line("new"), line("d"), line("a"), line("b"), line("c")])
    assert sorted((row["custom_id"], row["error"]) for row in second) == [(name, None) for name in (*"abcd", "new")]
    assert second[0] == next(row for row in first if row["custom_id"] == "a")


def test_an_error_names_its_line_also_after_lines_have_moved(run):
    run([line("a"), line("b", max_tokens=-1)])
    rows = run([line("new"), line("a"), line("b", max_tokens=-1)])
    assert [row["error"]["message"][:7] for row in rows if row["error"]] == ["Line 3:"]


def test_no_file_is_spoilt_by_the_wrong_command(run, tmp_path):
    run([line("a")])
    (tmp_path / "other").write_text(line("a", max_tokens=3))
    (tmp_path / "list").write_text(json.dumps([json.loads(line("a"))], indent=1))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    refused("run_batch m -i other -o out", "'a' is for another request or model")
    refused("run_batch another -i in -o out", "another request or model")
    refused("run_batch m -i in -o in", "is not the output of this batch")
    refused("run_batch m -i list -o new", "has no request", "Line 1")
    refused("run_batch m -i missing -o new", "cannot read missing")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def write_batch(path, count):
    """One line in a hundred is bad."""
    rng = random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            text = line(f"n{number}", prompt=rng.choices(range(512), k=20), max_tokens=1)
            file.write((text if number % 100 else rng.choice([text[:-20], line(f"n{number}", top_p=7)])) + "\n")


def command_for(built, folder):
    files = ["-i", folder / "in", "-o", folder / "out"]
    return Command("-m", "llmc", "run-batch", "--model", built.folder, "--model-lib", built.library, *files)


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.soak)])
def test_a_batch_that_is_killed_halfway_ends_with_each_id_once(build, tmp_path, number):
    write_batch(tmp_path / "in", 10_000)
    with command_for(build(), tmp_path) as first:
        wait_for(lambda: (tmp_path / "out").exists() and (tmp_path / "out").stat().st_size > 2_500_000)
        os.kill(first.process.pid, number)
        assert first.process.wait(60) and "Traceback" not in first.log
    with command_for(build(), tmp_path) as second:
        assert second.process.wait(200) == 0
        assert "results already" in second.log and "9,900 answers and 100 errors" in second.log
    assert Counter(row["custom_id"] for row in rows_of(tmp_path / "out")) == {f"n{at}": 1 for at in range(10_000)}


@pytest.mark.soak
def test_ten_times_the_lines_take_no_more_memory(build, tmp_path):
    def peak(count):
        (folder := tmp_path / str(count)).mkdir()
        write_batch(folder / "in", count)
        with command_for(build(), folder) as command:
            own, most = psutil.Process(command.process.pid), 0
            while command.process.poll() is None:
                try:
                    most = max(most, sum(one.memory_info().rss for one in (own, *own.children())))
                    own.wait(0.05)
                except psutil.Error:
                    continue
            assert f"{count // 100:,} errors" in command.log
        return most

    short, long = peak(10_000), peak(100_000)
    print(f"peak memory: {short / 1e6:.0f} MB and {long / 1e6:.0f} MB")
    assert long < 1.03 * short
