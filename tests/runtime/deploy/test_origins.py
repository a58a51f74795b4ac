"""What tells the cache that a checkpoint has changed."""

import json

import pytest

from llmc.checkpoint_files import adapter_base
from llmc.runtime.deploy.origins import model_origin


def write_adapter(folder, **config):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("given", ["base", "base/model.safetensors.index.json", "adapter"])
def test_other_weights_give_another_identity(tmp_path, given):
    (tmp_path / "base").mkdir()
    for name in ("config.json", "model.safetensors.index.json", "model-1-of-1.safetensors"):
        (tmp_path / "base" / name).write_text("{}")
    write_adapter(tmp_path / "adapter", base_model_name_or_path=str(tmp_path / "base"))
    before = model_origin(str(tmp_path / given)).identity
    assert model_origin(str(tmp_path / given)).identity == before
    (tmp_path / "base/model-1-of-1.safetensors").write_text("other")
    assert model_origin(str(tmp_path / given)).identity != before


def test_a_file_beside_a_gguf_is_no_part_of_it(tmp_path):
    (file := tmp_path / "model.gguf").write_text("GGUF")
    before = model_origin(str(file)).identity
    (tmp_path / "log").write_text("Converting")
    assert model_origin(str(file)).identity == before


@pytest.mark.parametrize(("revision", "base"), [(None, "org/base"), ("v2", "org/base@v2"), ("unsloth", "org/base")])
def test_an_adapters_base_is_at_its_revision(tmp_path, revision, base):
    write_adapter(tmp_path, base_model_name_or_path="org/base", revision=revision)
    assert adapter_base(tmp_path, ["adapter_config.json"]) == base
