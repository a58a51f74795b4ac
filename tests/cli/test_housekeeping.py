"""`--help`, `llmc doctor`, `llmc cache`, and progress in a log."""

import fcntl
import re
import subprocess
import sys

import click
import pytest

from llmc import progress
from llmc.cli import COMMANDS, main
from llmc.runtime.deploy import build_cache
from llmc.targets import cpu_archs
from tests.commands import llmc, refused


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_whose_flags_exist(name):
    examples = re.findall(rf"^ +llmc {name}\b(.*)$", llmc(f"{name} --help").output, re.MULTILINE)
    flags = {flag for option in main.get_command(click.Context(main), name).params for flag in option.opts}
    assert examples and set(re.findall(r" (--?[a-z][\w-]*)", " ".join(examples))) <= flags


def test_help_imports_nothing_heavy():
    script = "import sys, llmc.cli; llmc.cli.main(['--help'], standalone_mode=False); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "llmc.cli.serve" in loaded and not {"numpy", "pydantic", "torch", "tvm_ffi", "rich"} & set(loaded)


def test_doctor_gives_a_remedy_for_each_lack(monkeypatch, tmp_path):
    assert re.search(rf"Processor +{cpu_archs()[0]}, .*\n(.*\n)*  C\+\+ compiler +/", llmc("doctor").output)
    (tmp_path / "file").touch()
    for name, value in {"CXX": "no-such-compiler", "CUDA_HOME": tmp_path, "LLMC_HOME": tmp_path / "file/cache"}.items():
        monkeypatch.setenv(name, str(value))
    lacks = dict(re.findall(r"^! (.{15}).*\n +(.+)$", llmc("doctor").output, re.MULTILINE))
    remedies = {name.strip(): remedy for name, remedy in lacks.items()}
    assert (
        "set CXX" in remedies["C++ compiler"] and "CUDA_HOME" in remedies["nvcc"] and "LLMC_HOME" in remedies["Cache"]
    )


def test_cache_lists_and_clears_only_what_llmc_built(build, monkeypatch, tmp_path):
    checkpoint = build().checkpoint
    monkeypatch.setenv("LLMC_HOME", str(tmp_path))
    assert llmc("cache list").output == f"0.0 MB in {tmp_path}\n"
    folder = build_cache.model_folder(str(checkpoint), "q4f16_1")
    (own := tmp_path / "models/my model").mkdir()
    (line, _) = llmc("cache list").output.splitlines()
    assert line.startswith(folder.name[:8]) and line.endswith(f"q4f16_1, {checkpoint}")

    refused("cache clear 12345678", "no entry 12345678")
    with folder.with_suffix(".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another llmc is building" in llmc("cache clear").output and folder.exists()
    llmc("cache clear")
    assert own.exists() and not folder.exists()


def test_a_log_gets_plain_lines_of_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    assert list(progress.tracked("abcd", "Work")) == list("abcd")
    assert capsys.readouterr().err == "Work\nWork: 25%\nWork: 50%\nWork: 75%\nWork: 100%\n"


def test_a_misspelt_command_gets_a_suggestion():
    refused("sevre model", "Did you mean serve?")
