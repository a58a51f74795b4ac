"""What `llmc serve` and `llmc chat` build, load and refuse as they start, and the server's flags."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import openai
import pytest
from click.testing import CliRunner

from llmc.cli import main
from llmc.compiler.gen_config.config import gen_config
from llmc.files import cache_home
from tests import tiny
from tests.commands import refused
from tests.runtime.server.harness import ROOT, Server
from tests.runtime.server.test_structure import FORMAT

HELLO = [{"role": "user", "content": "Hello"}]
HEAVY = re.compile(r"libtorch|libc10|libtvm_compiler|libtvm\.so|libLLVM")


def libraries(pid: int) -> str:
    return Path(f"/proc/{pid}/maps").read_text()


def test_the_check_for_heavy_libraries_can_tell() -> None:
    import tvm  # noqa: F401

    assert {"libtorch", "libtvm_compiler"} <= set(HEAVY.findall(Path("/proc/self/maps").read_text()))


def test_no_serving_process_loads_torch_or_the_compiler(tiny_model) -> None:
    with Server(tiny_model(2), rigged=False) as server:
        server.chat("<|im_end|>", response_format=FORMAT, logprobs=True, temperature=1)
        assert len(server.ranks) == 2 and all("libtvm_runtime" in libraries(pid) for pid in server.ranks)
        assert not any(HEAVY.search(libraries(pid)) for pid in (server.process.pid, *server.ranks))


@pytest.mark.soak
def test_a_checkpoint_is_built_once_however_many_ask_at_once(
    build, server: Server, tmp_path: Path, monkeypatch
) -> None:
    checkpoint, home = shutil.copytree(build().checkpoint, tmp_path / "my model"), tmp_path / "cache"
    home.mkdir()
    (home / "objects").symlink_to(cache_home() / "objects")  # the kernels need not be compiled again
    monkeypatch.setenv("LLMC_HOME", str(home))
    model, sources = [checkpoint, "--quantization", "q0f32"], sorted(checkpoint.iterdir())
    want = server.chat(max_tokens=8).choices[0].message.content

    def products() -> dict[Path, tuple[int, int]]:
        paths = [*home.glob("models/*/*"), *home.glob("libraries/*.so")]
        return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}

    with Server(model, rigged=False, wait=False) as first, Server(model, rigged=False, wait=False) as second:
        for each in (first, second):
            each.wait_until_serving()
            assert each.chat(max_tokens=8).choices[0].message.content == want
            assert not HEAVY.search(libraries(each.process.pid))
        logs, built = first.log + second.log, products()
    assert "Waiting for another llmc" in logs
    assert len(list(home.glob("models/*/"))) == len(list(home.glob("libraries/*.so"))) == 1
    assert logs.count("Compiling llama") == logs.count("bits a weight") == 1

    command = [sys.executable, "-m", "llmc", "chat", *model, "--device", "cpu", "--prompt", "Hello"]
    chat = subprocess.run([*command, "--set", "temperature=0;max_tokens=8"], capture_output=True, text=True, cwd=ROOT)
    assert (chat.returncode, chat.stderr) == (0, "")
    assert [*filter(str.isalnum, chat.stdout)] == [*filter(str.isalnum, want)]
    assert products() == built and sorted(checkpoint.iterdir()) == sources


def served_refusal(*model: str | Path) -> list[str]:
    with Server(model, rigged=False, wait=False) as server:
        assert server.process.wait(120) == 1
        return server.log.splitlines()


def chat_refusal(*model: str | Path) -> list[str]:
    """`llmc chat` makes the same checks before it starts any process, so it can run in this one."""
    result = CliRunner().invoke(main, ["chat", *map(str, model), "--device", "cpu"], catch_exceptions=False)
    assert result.exit_code == 1
    return result.output.splitlines()


REFUSALS = [chat_refusal, pytest.param(served_refusal, marks=pytest.mark.soak)]


def test_a_failed_build_is_explained_once_and_leaves_nothing(build, tmp_path: Path, monkeypatch) -> None:
    checkpoint = shutil.copytree(build().checkpoint, tmp_path / "model")
    tiny.edit_json(checkpoint / "config.json", model_type="abacus", architectures=["AbacusForCausalLM"])
    monkeypatch.setenv("LLMC_HOME", str(tmp_path / "cache"))
    lines = served_refusal(checkpoint)
    assert len(lines) <= 2 and lines[0].startswith("Error: ") and "abacus" in lines[0].lower()
    assert not list(tmp_path.glob("cache/models/*/*"))


@pytest.mark.parametrize("refusal", REFUSALS)
def test_a_library_for_another_config_is_refused_with_every_difference(build, tmp_path: Path, refusal) -> None:
    checkpoint = tiny.save_checkpoint(tmp_path / "checkpoint", hidden_size=64, num_hidden_layers=3)
    gen_config(str(checkpoint), tmp_path / "other", "q4f16_1")
    flags = "--model-lib", build().library, "--random-weights", "--overrides", "tensor_parallel_shards=2"
    cause, remedy = refusal(tmp_path / "other", *flags)
    for difference in ("hidden_size 128 vs 64", "layers 2 vs 3", "head_dim 32 vs 16", "tensor_parallel_shards 1 vs 2"):
        assert difference in cause
    assert '"q0f32" vs "q4f16_1"' in cause and "vocab_size" not in cause and "llmc compile" in remedy


@pytest.mark.parametrize(("content", "words"), [(None, "is missing"), (b"\x7fELF\x02\x01", "not a whole llmc model")])
@pytest.mark.parametrize("refusal", REFUSALS)
def test_a_library_that_is_absent_or_cut_short_is_named(build, tmp_path: Path, content, words: str, refusal) -> None:
    library = tmp_path / "lib.so"
    if content:
        library.write_bytes(content)
    (line,) = refusal(build().folder, "--model-lib", library)
    assert str(library) in line and words in line


@pytest.mark.parametrize("flag", ["--step-timeout", "--request-timeout"])
def test_a_timeout_must_be_a_number(flag: str) -> None:
    refused(f"serve no-such-folder/ --port 0 {flag} nan", flag, "not a number of seconds")


def test_a_port_in_use_is_named_before_anything_loads(server: Server) -> None:
    with Server(["no-such-folder/"], "--port", str(server.port), wait=False) as second:
        assert second.process.wait(120) == 1
        assert second.log.splitlines() == [
            f"Error: port {server.port} on 127.0.0.1 is in use. Stop what is using it, or choose another with --port."
        ]


def test_key_name_and_origins(tiny_model) -> None:
    flags = "--served-model-name", "org/small", "--allow-origins", "http://localhost:3000"
    with Server(tiny_model(), *flags, rigged=False, environment={"LLMC_API_KEY": "sesame"}) as server:
        for path in ("/v1/models", "/metrics"):
            for wrong in ("", "Bearer sesam", "Bearer sésame", "Basic sesame"):
                assert server.request(path, authorization=wrong).status == 401
        assert server.request("/tokenize", {"prompt": "a"}).status == 401
        assert server.request("/health").status == 200
        with pytest.raises(openai.AuthenticationError):
            server.complete()
        client = server.client.with_options(api_key="sesame")
        assert client.models.retrieve("org/small").id == client.models.list().data[0].id == "org/small"
        assert client.chat.completions.create(model="org/small", messages=HELLO, max_tokens=1).model == "org/small"
        with pytest.raises(openai.NotFoundError, match="org/small"):
            client.chat.completions.create(model="other", messages=HELLO)
        for origin, status in (("http://localhost:3000", 200), ("http://localhost:4000", 400)):
            asked = {"access_control_request_method": "POST", "access_control_request_headers": "authorization"}
            assert server.request("/v1/completions", None, "OPTIONS", origin=origin, **asked).status == status
        assert "sesame" not in server.log
