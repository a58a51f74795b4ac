"""A library of interface 1 is stood in for by its metadata, as that release wrote it, in an ELF section."""

import json
import shutil
from pathlib import Path

import pytest

from llmc import LLM, LlmcError
from llmc.compiler.kernels.build import data_object
from llmc.config import ModelConfig
from llmc.metadata import SECTION, read_metadata
from llmc.runtime.deploy import build_cache
from llmc.runtime.deploy.deployment import prepare
from llmc.runtime.deploy.older_libraries import runnable
from llmc.targets import choose_target
from tests import tiny
from tests.commands import llmc

FIXTURES = Path(__file__).with_name("format_1")
MODEL, HEADS = FIXTURES / "two_shards", FIXTURES / "medusa"


def older_library(fixture, folder):
    """For this host's processor, so that what is built from it can run."""
    fields = json.loads((fixture / "library-metadata.json").read_text()) | {"target": choose_target("cpu").model_dump()}
    return shutil.move(data_object(SECTION, json.dumps(fields).encode(), folder), folder / f"{fixture.name}.so")


def test_older_libraries_are_rebuilt_with_a_notice_and_left_alone(tmp_path, capfd):
    library, heads = older_library(MODEL, tmp_path), older_library(HEADS, tmp_path)
    before, answer = library.read_bytes(), json.loads((MODEL / "answer.json").read_text())
    options = {"model_lib": library, "speculative_mode": "medusa", "additional_models": f"{HEADS},{heads}"}
    with LLM(MODEL, **options) as llm:
        question = [{"role": "user", "content": answer["question"]}]
        (output,) = llm.chat(question, temperature=0, max_tokens=len(answer["token_ids"]))
    assert output.token_ids == answer["token_ids"] and library.read_bytes() == before
    notices = capfd.readouterr().err
    assert all(f"{path} is from an earlier llmc" in notices for path in (library, heads))

    stated = json.loads((MODEL / "library-metadata.json").read_text())["overrides"]
    rebuilt = read_metadata(prepare(MODEL, model_lib=library).library)
    assert stated and {key: rebuilt.size(key) for key in stated} == stated
    assert "Medusa heads" in llmc(f"plan {MODEL} --speculative-mode medusa --additional-models {HEADS},{heads}").stdout


def test_sizes_that_the_config_has_been_given_since_are_followed(tmp_path, monkeypatch):
    folder, built = shutil.copytree(MODEL, tmp_path / "model"), []
    tiny.edit_json(folder / "llmc-config.json", tensor_parallel_shards=1)
    monkeypatch.setattr(build_cache, "library", lambda _, config, target, overrides: built.append((config, overrides)))
    runnable(older_library(MODEL, tmp_path), folder, ModelConfig.load(folder))
    ((config, overrides),) = built
    assert config.tensor_parallel_shards == 1 and overrides and "tensor_parallel_shards" not in overrides


def test_an_older_library_of_another_model_is_still_refused(tmp_path):
    with pytest.raises(LlmcError, match=r"built for something else.*\"gptq\""):
        prepare(FIXTURES / "gptq", model_lib=older_library(MODEL, tmp_path))


def test_without_a_compiler_it_is_refused_with_the_remedy(tmp_path, monkeypatch):
    library = older_library(MODEL, tmp_path)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(LlmcError, match=r"(?s)interface 1.*Run `llmc compile` again.*no-such-compiler was not found"):
        prepare(MODEL, model_lib=library)
