"""Files that are damaged or edited before the server starts, or replaced while it runs."""

import json
import os
import shutil
import signal
import zlib

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from llmc.compiler.convert.weights import convert_weight
from llmc.config import ModelConfig
from llmc.errors import LlmcError
from llmc.runtime.deploy.deployment import Compiled, prepare
from llmc.runtime.frontend.processor import InputProcessor
from llmc.runtime.worker.checked_weights import open_weights
from llmc.weights import WEIGHTS_FILE, StoredWeights
from tests import tiny
from tests.runtime.server.harness import Server
from tests.runtime.server.test_structure import FORMAT

UP = "layers.1.up.weight"


@pytest.fixture
def folder(build, tmp_path):
    """The model, and its library for two shards."""
    built = build(shards=2)
    shutil.copy(built.library, shutil.copytree(built.folder, tmp_path / "model") / "lib.so")
    return tmp_path / "model"


def serve(folder, **options):
    return Server([folder, "--model-lib", folder / "lib.so"], rigged=False, **options)


def test_a_library_with_a_changed_byte_is_refused(folder):
    data = bytearray((folder / "lib.so").read_bytes())
    data[len(data) // 4] ^= 1
    (folder / "lib.so").write_bytes(data)
    with pytest.raises(LlmcError, match=r"lib\.so is damaged"):
        prepare(folder, model_lib=folder / "lib.so")


@pytest.mark.parametrize("text", ["", "{% for message in messages %}{{ mess"])
def test_a_template_that_is_cut_short_is_refused_at_the_start(folder, text):
    (folder / "chat_template.jinja").write_text(text)
    with pytest.raises(LlmcError, match=r"chat_template\.jinja: the chat template is"):
        InputProcessor(folder, ModelConfig.load(folder))


def overwrite(folder, at, data):
    with (folder / WEIGHTS_FILE).open("r+b") as file:
        file.seek(at)
        file.write(data)


def as_the_last_release_wrote(folder):
    with safe_open(folder / WEIGHTS_FILE, "np") as file:
        metadata = {key: value for key, value in file.metadata().items() if key != "llmc_crc32"}
    save_file(load_file(folder / WEIGHTS_FILE), folder / WEIGHTS_FILE, metadata)


def half_zeroed(folder):
    half = (folder / WEIGHTS_FILE).stat().st_size // 2
    overwrite(folder, half, bytes(half))


def with_nan(folder, name=UP):
    overwrite(folder, StoredWeights(folder).entries[name].extent.stop - 4, np.float32("nan").tobytes())


def overflowing(folder):
    as_the_last_release_wrote(folder)
    overwrite(folder, StoredWeights(folder).entries["norm.weight"].extent.start, np.full(128, 3e38, "f4").tobytes())


def check(folder, ranks=1):
    for place in range(ranks):
        with open_weights(Compiled(folder=folder, library=folder / "lib.so"), False, place, ranks):
            pass


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (half_zeroed, "does not match its checksum"),
        pytest.param(with_nan, f"{UP} does not match its checksum", marks=pytest.mark.soak),
        (overflowing, "gives logits that are not finite"),
    ],
)
def test_a_server_that_would_answer_wrongly_does_not_start(folder, damage, words):
    damage(folder)
    with serve(folder, wait=False) as server:
        assert server.process.wait(120) == 1
        assert words in server.log.splitlines()[-1] and "Traceback" not in server.log


def test_the_checksums_are_each_tensors_crc_32(folder):
    expected = {name: zlib.crc32(array.tobytes()) for name, array in load_file(folder / WEIGHTS_FILE).items()}
    assert StoredWeights(folder).checksums == expected


def test_a_flipped_bit_is_found_in_any_tensor_by_any_number_of_ranks(folder, monkeypatch):
    monkeypatch.setattr("llmc.runtime.worker.checked_weights.BLOCK_BYTES", 12_000)
    whole, draw = (folder / WEIGHTS_FILE).read_bytes(), np.random.default_rng(0)
    for name, entry in StoredWeights(folder).entries.items():
        at, ranks = int(draw.choice([entry.extent[0], entry.extent[-1]])), int(draw.integers(1, 9))
        overwrite(folder, at, bytes([whole[at] ^ 1 << draw.integers(8)]))
        with pytest.raises(LlmcError, match=f"damaged: {name} "):
            check(folder, ranks)
        overwrite(folder, at, whole[at : at + 1])
        check(folder, ranks)


@pytest.mark.parametrize("name", [UP, "embed.weight"])
def test_nan_is_found_with_or_without_checksums(folder, name):
    with_nan(folder, name)
    with pytest.raises(LlmcError, match=f"{name} does not match"):
        check(folder)
    as_the_last_release_wrote(folder)
    with pytest.raises(LlmcError, match=f"{name} holds NaN"):
        check(folder)


def test_a_running_server_keeps_the_files_that_it_started_with(folder, tmp_path):
    convert_weight(str(tiny.save_checkpoint(tmp_path / "checkpoint", seed=1)), tmp_path / "other", "q0f32")
    os.link(folder / WEIGHTS_FILE, tmp_path / "same file")
    with serve(folder) as server:
        want = server.whole(max_tokens=20)
        (folder / "lib.so").write_bytes(bytes(4096))  # in place, as cp does
        assert server.whole(max_tokens=20) == want and server.metrics()["restarts_total"] == 0

        (folder / "tokenizer.json").write_text("{}")
        os.replace(shutil.copy(tmp_path / "other" / WEIGHTS_FILE, tmp_path), folder / WEIGHTS_FILE)
        os.kill(server.ranks[0], signal.SIGKILL)
        server.wait_until(restarts_total=1)
        assert server.whole(max_tokens=20) == want
        assert json.loads(server.chat("<|im_end|>", response_format=FORMAT).choices[0].message.content)

        shutil.copyfile(folder / WEIGHTS_FILE, tmp_path / "same file")  # now nothing has the first weights
        assert server.whole(max_tokens=20) == want
        os.kill(server.ranks[0], signal.SIGKILL)
        server.wait_until(restarts_total=3)
        assert "has been overwritten since the start" in server.log and server.request("/health").status == 503


@pytest.mark.parametrize(("key", "value"), [("stop_token_ids", [2, 512]), ("tokenizer_size", 513)])
def test_an_id_that_is_edited_out_of_range_is_refused(text_model, tmp_path, key, value):
    tiny.edit_json(shutil.copytree(text_model, tmp_path / "model") / "llmc-config.json", **{key: value})
    with pytest.raises(LlmcError, match=f"llmc-config.json: {key} .* 51[12]"):
        ModelConfig.load(tmp_path / "model")


@pytest.mark.parametrize("name", ["chatml", "chatml_nosystem", "llama-3", "no such"])
def test_an_edit_of_conv_template_is_said_to_change_nothing(tmp_path, caplog, name):
    from tests.runtime import scripted

    folder = scripted.text_model(tmp_path, "chatml")
    tiny.edit_json(folder / "llmc-config.json", conv_template=name)
    InputProcessor(folder, ModelConfig.load(folder))
    assert (f"conv_template in llmc-config.json is {name!r}" in caplog.text) == ("chatml" not in name)
