"""Runs the commands in the README and the docs as they are written, but for the port.

LLMC_TEST_INSTALL names a virtual environment to take llmc from. LLMC_TEST_WHEEL names a wheel to deploy.
"""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from tests.runtime.server.harness import ROOT, wait_for

INSTALL = Path(os.environ.get("LLMC_TEST_INSTALL", sys.prefix))


def block(page, start):
    """The page's one shell block that begins with `start`."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (text,) = (text for text in blocks if text.startswith(start))
    return text


def environment(install, **more):
    return os.environ | {"PATH": f"{install / 'bin'}:{os.environ['PATH']}", "PYTHONPATH": ""} | more


def run_all_but_serve(script, folder, install):
    """Runs a block up to its last line, `llmc serve`, and gives that line."""
    *steps, serve = script.splitlines()
    subprocess.run(["sh", "-ec", "\n".join(steps)], cwd=folder, env=environment(install, PIP_COMPILE="0"), check=True)
    return serve


@contextlib.contextmanager
def serving(serve, folder, install, **variables):
    """Runs the line `serve`, and gives its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["/bin/sh", "-c", f"exec {serve} --port {port}"]
    with subprocess.Popen(command, cwd=folder, env=environment(install, **variables)) as server:

        def listening():
            assert server.poll() is None
            with socket.socket() as client:
                return client.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_for(listening, 500)
            yield port
        finally:
            server.terminate()
    assert server.returncode == 0


def answer(port):
    http = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=http)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    reply = client.chat.completions.create(model="any", messages=question, temperature=0, max_tokens=20)
    return reply.choices[0].message.content


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    """The folder in which the README's three steps have run, and the line that serves what they built."""
    (folder := tmp_path_factory.mktemp("a new user") / "模型").mkdir()
    return folder, run_all_but_serve(block("README.md", "llmc convert_weight"), folder, INSTALL)


def test_the_pipeline_answers_the_openai_client(pipeline):
    folder, serve = pipeline
    with serving(serve, folder, INSTALL) as port:
        assert "Paris" in answer(port)


@pytest.mark.skipif("LLMC_TEST_WHEEL" not in os.environ, reason=".ci/run gives it a wheel")
def test_a_host_without_torch_or_a_compiler_serves_what_the_pipeline_built(pipeline, tmp_path):
    (folder, _), wheel, host = pipeline, Path(os.environ["LLMC_TEST_WHEEL"]), tmp_path / "host"
    (folder / wheel.name).symlink_to(wheel)
    subprocess.run([sys.executable, "-m", "venv", host], check=True)
    serve = run_all_but_serve(block("docs/commands.md", "pip install --no-deps"), folder, host)
    with serving(serve, folder, host, PATH=str(host / "bin")) as port:
        assert "Paris" in answer(port)
    assert not [*host.glob("lib/*/site-packages/torch"), *host.rglob("libtvm_compiler.so")]


def test_one_command_serves_a_hub_name_to_curl(tmp_path):
    with serving(block("README.md", "llmc serve").strip(), tmp_path, INSTALL) as port:
        command = block("README.md", "curl").replace(":8000", f":{port}")
        reply = subprocess.run(["sh", "-c", command], env=os.environ | {"no_proxy": "*"}, capture_output=True)
    assert "Paris" in json.loads(reply.stdout)["choices"][0]["message"]["content"]


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = (page.parent / name if name else page).read_text()
            headings = [title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", target, re.MULTILINE)]
            assert not anchor or anchor in headings, (page.name, name, anchor)
