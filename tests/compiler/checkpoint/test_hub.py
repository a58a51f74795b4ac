"""The real Hub client against a mock Hub on loopback, which answers with the real one's statuses and headers."""

import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_api

from llmc.compiler.checkpoint.source import Source
from llmc.errors import LlmcError
from llmc.runtime.deploy import build_cache
from llmc.runtime.deploy.origins import model_origin

OLD, NEW = "a" * 40, "b" * 40
GATE = "Access to model org/model is restricted. You must have access to it and be authenticated to access it."
REVIEW = "Your request to access model org/model is awaiting a review from the repo authors."
NARROW = "Please enable access to public gated repositories in your fine-grained token settings."


class Hub(ThreadingHTTPServer):
    """Holds org/model. A refusal is (status, error code, message)."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.branches = {"main": OLD, "other": NEW}
        self.files = {commit: {"config.json": "{}", "vocab.json": f'{{"at": "{commit}"}}'} for commit in (OLD, NEW)}
        self.refusal = self.gate = None  # of everything; of the files, to all but the token "good"
        self.answering = threading.Event()
        self.answering.set()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if not hub.answering.is_set():
            return hub.answering.wait(30)
        if hub.refusal:
            return self.refuse(*hub.refusal)
        organization, name, action, revision, *file = (
            self.path.partition("?")[0].replace("/api/models", "").split("/")[1:]
        )
        if (organization, name) != ("org", "model"):
            return self.refuse(401, None, "Invalid username or password.")
        if (commit := hub.branches.get(revision, revision)) not in hub.files:
            return self.refuse(404, "RevisionNotFound", f"Invalid rev id: {revision}")
        files = hub.files[commit]
        if action == "revision":
            siblings = [{"rfilename": path} for path in files]
            self.reply(200, json.dumps({"id": "org/model", "sha": commit, "siblings": siblings}))
        elif action == "tree":
            entries = [
                {"type": "file", "path": path, "size": len(text), "oid": oid(text)} for path, text in files.items()
            ]
            self.reply(200, json.dumps(entries))
        elif hub.gate and self.headers["Authorization"] != "Bearer good":
            self.refuse(*hub.gate)
        else:
            self.reply(200, files[file[0]], {"X-Repo-Commit": commit, "ETag": f'"{oid(files[file[0]])}"'})

    do_HEAD = do_GET

    def refuse(self, status, code, message):
        self.reply(status, json.dumps({"error": message}), {"X-Error-Code": code, "X-Error-Message": message})

    def reply(self, status, text, headers=()):
        self.send_response(status)
        for key, value in {"Content-Length": len(text), **dict(headers)}.items():
            if value is not None:
                self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


def oid(text):
    return hashlib.sha1(text.encode()).hexdigest()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The client reads HF_ENDPOINT and its like when it is imported, so what it made of them is replaced."""
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("HF_TOKEN", "other")
        monkeypatch.setenv("LLMC_HOME", str(tmp_path / "llmc"))
        monkeypatch.chdir(tmp_path)
        yield server
        server.answering.set()
        server.shutdown()


def test_a_gated_model_opens_only_to_its_token(hub, monkeypatch, tmp_path):
    hub.gate = (401, "GatedRepo", GATE)
    command = [sys.executable, "-m", "llmc", "serve", "org/model", "--port", "0"]
    run = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, timeout=120)
    cause, remedy = run.stderr.splitlines()
    assert (run.returncode, cause) == (1, f"Error: org/model is gated: {GATE}")
    assert "https://huggingface.co/org/model" in remedy and "hf auth login" in remedy
    assert not (tmp_path / "llmc/models").exists()
    monkeypatch.setenv("HF_TOKEN", "good")
    assert Source("org/model").json("vocab.json") == {"at": OLD}


@pytest.mark.parametrize(
    ("name", "where", "refusal", "words"),
    [
        ("org/model", "gate", (403, "GatedRepo", REVIEW), "gated: .*awaiting a review"),
        ("org/model", "gate", (403, None, NARROW), "fine-grained token settings.\nCheck what your token may read"),
        ("org/model", "refusal", (401, None, "Invalid credentials in Authorization header"), "refused your token"),
        ("org/model", "refusal", (401, None, 'User Access Token "x" is expired'), "refused your token.*expired"),
        ("org/model", "refusal", (404, "RepoNotFound", "Repository not found"), "neither a folder nor a Hub model"),
        ("org/model", "refusal", (503, None, "Down for maintenance"), "answered 503.*\nTry again later"),
        ("org/typo", "gate", None, "neither a folder nor a Hub model"),
        ("HF://org/model/extra", "gate", None, "neither a folder nor a Hub model"),
        ("org/model@typo", "gate", None, "no branch, tag or commit 'typo'"),
    ],
)
def test_each_refusal_names_its_cause(hub, name, where, refusal, words):
    setattr(hub, where, refusal)
    for use in (Source, lambda name: build_cache.model_folder(name, None)):
        with pytest.raises(LlmcError, match=words):
            use(name)


@pytest.mark.parametrize(
    ("name", "commit"),
    [
        ("HF://org/model", OLD),
        ("hf://org/model/", OLD),
        ("https://huggingface.co/org/model", OLD),
        ("https://huggingface.co/org/model/tree/other", NEW),
        ("HF://org/model@other", NEW),
    ],
)
def test_serving_and_converting_read_names_alike(hub, tmp_path, name, commit):
    (tmp_path / "org").mkdir()  # which makes a plain org/model a mistyped folder
    hub.files[NEW]["quantize_config.json"] = "{}"
    assert Source(name).json("vocab.json") == {"at": commit}
    assert model_origin(name).default_quantization == {OLD: "auto", NEW: None}[commit]


def test_a_push_during_conversion_changes_nothing(hub):
    source = Source("org/model")
    hub.branches["main"] = NEW
    assert source.json("vocab.json") == {"at": OLD}


@pytest.mark.parametrize(("cause", "words"), [("offline", "Unset HF_HUB_OFFLINE"), ("silent", "timed out")])
def test_without_the_hub_the_cache_is_used_as_far_as_it_goes(hub, monkeypatch, cause, words):
    Source("org/model")
    if cause == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        hub.answering.clear()
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    source = Source("org/model")
    assert source.config() == {} and source.find("tokenizer.json") is None
    for missing in (lambda: source.find("vocab.json"), lambda: Source("org/never")):
        with pytest.raises(LlmcError, match=words):
            missing()


GGUF_FILES = ["m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf", "mmproj-Q8_0.gguf", "m.IQ4_NL.gguf", "config.json"]
GGUF_FILES += [f"m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [("", [1]), (":q4_k_m", [1]), (":UD-Q4_K_M", [0]), ("@main:Q8_0", [5, 6]), (":m.IQ4_NL.gguf", [3])],
)
def test_a_tag_chooses_among_gguf_files_and_only_those_are_fetched(hub, monkeypatch, tag, chosen):
    hub.files[OLD] = dict.fromkeys(GGUF_FILES, "GGUF")
    source, wanted = Source(f"org/model{tag}"), [GGUF_FILES[index] for index in chosen]
    assert [path.name for path in source.gguf_parts()] == wanted and source.find("config.json") is None
    assert sorted(path.name for path in source.folder.glob("*.gguf")) == wanted
    assert model_origin(f"org/model{tag}").default_quantization is None
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert [path.name for path in Source(f"org/model{tag}").gguf_parts()] == wanted


def test_a_tag_never_chooses_between_two_models(hub):
    names = ["m-Base-Q4_K_M.gguf", "m-Instruct-Q4_K_M.gguf", "m-imatrix-Q8_0.gguf", "imatrix.gguf"]
    hub.files[OLD] = dict.fromkeys(names, "GGUF")
    with pytest.raises(LlmcError, match=r"several GGUF files for Q4_K_M: m-Base-Q4_K_M.gguf, m-Instruct"):
        Source("org/model")
    assert [Source(f"org/model:{tag}").config_file.name for tag in ("Instruct-Q4_K_M", "Q8_0")] == names[1:3]


def test_a_tag_that_no_file_has(hub):
    hub.files[OLD] = {name: "GGUF" for name in GGUF_FILES[:4]}
    with pytest.raises(
        LlmcError, match=r"no GGUF file for Q4_NL\. It has m-Q4_K_M\.gguf, m-UD-Q4_K_M\.gguf, m\.IQ4_NL"
    ):
        Source("org/model:Q4_NL")
    assert Source("org/model:IQ4_NL").gguf_parts()[0].read_text() == "GGUF"


def test_a_cache_that_cannot_be_written(hub, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "file/hub"))
    with pytest.raises(LlmcError, match="HF_HOME chooses"):
        Source("org/model")


def test_a_mistyped_folder_on_a_host_without_the_client(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(LlmcError, match="smoll is not a folder"):
        build_cache.model_folder("smoll", None)


@pytest.mark.parametrize(
    ("config", "scheme"),
    [
        ({"quantization_config": None}, "auto"),
        ({"compression_config": {}}, None),
        ({"llm_config": {"quantization_config": {}}}, None),
    ],
)
def test_only_an_unquantized_checkpoint_gets_the_default_scheme(tmp_path, config, scheme):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert model_origin(str(tmp_path)).default_quantization == scheme
