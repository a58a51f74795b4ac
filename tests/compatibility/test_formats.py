"""What users have stored keeps opening, and what comes from a later llmc is refused with the remedy."""

import json
import shutil
from array import array
from pathlib import Path

import numpy as np
import pytest

from llmc import LLM
from llmc.config import CONFIG_FILE, CONFIG_VERSION
from llmc.metadata import INTERFACE_VERSION
from llmc.runtime.messages.step import SamplingParams, Span
from llmc.weights import WEIGHTS_FILE, WEIGHTS_VERSION
from tests.commands import refused
from tests.compatibility.make_fixture import TOKENS
from tests.conftest import Built

HERE = Path(__file__).parent


@pytest.mark.parametrize("version", range(1, max(WEIGHTS_VERSION, CONFIG_VERSION) + 1))
def test_a_stored_model_gives_the_logits_that_transformers_did(build, version):
    folder = HERE / f"format_{version}"
    library, expected = build.library(folder), np.load(folder / "logits.npy")
    with Built(folder, folder, library, "cpu").executor() as executor:
        logits = executor.logits(
            [Span(0, TOKENS, 0, array("i", [0, 1]), SamplingParams(), sample=True, targets=TOKENS[1:])]
        )
    errors = np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 0.1 and errors.mean() < 0.04  # the CPU rounds inputs to 8 bits; a wrong order gives over 1
    with LLM(folder, model_lib=library) as llm:
        (output,) = llm.chat([{"role": "user", "content": "Hello"}], max_tokens=3, ignore_eos=True)
    assert len(output.token_ids) == 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_files_work_as_other_editors_save_them(build, tmp_path, encoding):
    folder, outputs = shutil.copytree(HERE / "format_1", tmp_path / "模型 a"), []
    for _ in range(2):
        with LLM(folder, model_lib=build.library(folder)) as llm:
            options = {"max_tokens": 4, "temperature": 0, "response_format": {"type": "json_object"}}
            outputs += llm.chat([{"role": "user", "content": "Hello"}], **options)
        for name in (CONFIG_FILE, "tokenizer.json", "chat_template.jinja"):
            (folder / name).write_text((HERE / "format_1" / name).read_text("utf-8"), encoding, newline="\r\n")
    assert outputs[0] == outputs[1]


def swap(path, old, new):
    data = path.read_bytes()
    assert data.count(old) == 1
    path.write_bytes(data.replace(old, new))


def test_what_a_later_llmc_wrote_is_refused(build, tmp_path):
    folder = shutil.copytree(HERE / "format_1", tmp_path / "model")
    library = Path(shutil.copy(build.library(folder), tmp_path))
    line = f"chat {folder} --model-lib {library} --prompt Hello"
    swap(library, b'"tvm_version":"0.27', b'"tvm_version":"0.99')
    refused(line, 'TVM "0.99" vs "0.27"', "llmc compile")

    swap(library, b'"interface_version":%d' % INTERFACE_VERSION, b'"interface_version":9')
    refused(line, "interface 9", "llmc compile")

    weights = folder / WEIGHTS_FILE
    header = weights.read_bytes()[:400]
    start = header.index(b'"llmc_format_version"')
    field = header[start : header.index(b'"1"', start) + 3]
    swap(weights, field, field.replace(b"1", b"9"))
    refused(f"chat {folder} --prompt Hello", "format 9", "Upgrade llmc")

    config = json.loads((folder / CONFIG_FILE).read_text()) | {"format_version": 9, "something_new": True}
    (folder / CONFIG_FILE).write_text(json.dumps(config))
    refused(f"compile {folder} -o {library}", "format 9", "Upgrade llmc")
