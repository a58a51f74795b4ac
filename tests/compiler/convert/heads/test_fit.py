"""`llmc train_medusa`."""

import json

import numpy as np
import pytest
from safetensors.torch import load_file

from llmc.compiler.convert.heads.fit import vocabulary_rows
from llmc.runtime.messages.request import EngineRequest
from llmc.weights import StoredWeights
from tests import predictable, tiny
from tests.commands import llmc, refused
from tests.predictable import Run, following


def train(built, output):
    return f"train_medusa {built.folder} --model-lib {built.library} --device cpu -o {output}"


def test_trained_heads_have_the_published_layout_and_guess_right(build, tmp_path):
    built, raw, heads = predictable.model(build), tmp_path / "raw", tmp_path / "heads"
    llmc(f"{train(built, raw)} --heads 2 --layers 2 --tokens 3000 --epochs 30")
    shapes = {name: tensor.shape for name, tensor in load_file(raw / "medusa_lm_head.safetensors").items()}
    assert shapes == {name: tensor.shape for name, tensor in predictable.head_tensors("random", 2, 2).items()}
    assert json.loads((raw / "config.json").read_text()).items() >= {("medusa_num_heads", 2), ("medusa_num_layers", 2)}

    llmc(f"convert_weight {raw} --quantization q0f32 -o {heads}")
    last = tiny.Tokenizer.from_file(str(built.folder / "tokenizer.json")).encode("\n").ids[-1]
    options = {"speculative_mode": "medusa", "additional_models": f"{heads},{build.library(heads)}"}
    with built.executor(overrides="spec_draft_length=2", **options) as executor:
        run = Run(executor, [EngineRequest(0, [400, 300, last], 61)])  # its chat prompts end with that token too
    assert run.tokens[0] == following(last, 61)
    assert run.stats.accepted_tokens >= 36  # of 40


@pytest.mark.parametrize("scheme", ["q0f32", "q4f16_1"])
@pytest.mark.parametrize("tied", [False, True])
def test_heads_start_from_the_models_own_projection(tmp_path, scheme, tied):
    tiny.save_checkpoint(tmp_path, tie_word_embeddings=tied)
    llmc(f"convert_weight {tmp_path} --quantization {scheme} -o {tmp_path}/out")
    rows, stored = np.array([3, 500, 77]), tiny.stored_weights(tmp_path / "out")
    expected = stored["embed.weight" if tied else "head.weight"][rows]
    np.testing.assert_array_equal(vocabulary_rows(StoredWeights(tmp_path / "out"), rows, 128), expected)


def test_bad_input_is_refused_before_the_work(build, tmp_path):
    built, prompts = predictable.model(build), tmp_path / "prompts.txt"
    refused(train(built, built.checkpoint), "holds a model")
    refused(train(built, built.folder), "holds a model")
    refused(f"{train(built, tmp_path)} --tokens {10**12}", "do not fit in memory", "--tokens")
    refused(f"{train(built, tmp_path)} --prompts {prompts}", "cannot read")
    prompts.write_text("\n \n")
    refused(f"{train(built, tmp_path)} --prompts {prompts}", "no prompts")
    prompts.write_text("Hello\n" + "北" * 5000)
    refused(f"{train(built, tmp_path)} --prompts {prompts}", "the limit is 4095")
    assert list(tmp_path.iterdir()) == [prompts]
