"""A format for each matrix."""

import json

import pytest
import safetensors

from llmc.compiler.convert.weights import convert_weight
from llmc.errors import LlmcError
from llmc.files import parse
from llmc.weight_format import FLOAT, MatrixFormat, WeightFormat
from llmc.weights import StoredWeights
from tests import foreign, parity, tiny

INT4, INT8 = MatrixFormat(element="int4"), MatrixFormat(element="int8")


def stated_version(folder):
    with safetensors.safe_open(folder / "weights.safetensors", "pt") as file:
        return file.metadata()["llmc_format_version"]


def test_a_whole_name_wins_and_then_the_longest_pattern():
    matrices = {"layers.*": INT8, "layers.*.down": FLOAT, "layers.3.down": INT4}
    format = WeightFormat(name="mixed", dtype="float16", default=INT4, matrices=matrices)
    names = ("head", "layers.3.up", "layers.13.down", "layers.3.down")
    assert [format.named(name) for name in names] == [INT4, INT8, FLOAT, INT4]


@pytest.mark.parametrize(
    ("fields", "said"),
    [({"element": "int4", "group": 8}, "groups of 32 or 16, not of 8"), ({"zeros": True}, "float matrix has neither")],
)
def test_a_format_without_a_kernel_is_refused(fields, said):
    with pytest.raises(LlmcError, match=said):
        parse(MatrixFormat, fields, "a config")


def test_weights_that_use_nothing_new_stay_in_format_1(build):
    folder = build("q4f16_1").folder
    assert stated_version(folder) == "1"
    assert json.loads((folder / "llmc-config.json").read_text())["format_version"] == 2


@pytest.mark.parametrize("device", parity.DEVICES)
@pytest.mark.parametrize(
    ("packing", "plain", "kind", "shards"),
    [
        ({"method": "awq"}, "mlp.down_proj", "down", 1),
        # Its rows must still take the order that `down` wants.
        ({"method": "gptq", "shuffled": True}, "mlp.gate_proj", "up", 2),
    ],
    ids=["awq", "gptq shuffled"],
)
def test_one_plain_matrix_leaves_the_others_quantized(build, tmp_path, device, packing, plain, kind, shards):
    model, plain = tiny.tiny_model("qwen2"), f"model.layers.1.{plain}"
    config, tensors = foreign.packed(model, **packing)
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(plain)}
    tensors[f"{plain}.weight"] = model.get_submodule(plain).weight.detach()
    source, folder = foreign.save(tmp_path / "in", config, tensors), tmp_path / "in-llmc"
    convert_weight(str(source), folder, None)  # the config follows the weights, so it needs them even to compile
    with foreign.built_from(build, source, device=device, shards=shards).executor() as executor:
        parity.assert_as_close_as_rounding_allows(executor, model, "float16", device == "cpu")
    weights, names = StoredWeights(folder), [f"layers.{n}.{k}" for n in (0, 1) for k in ("qkv", "out", "up", "down")]
    assert [name for name in names if f"{name}.codes" not in weights] == [f"layers.1.{kind}"]
    assert stated_version(folder) == "2"
