"""AWQ, GPTQ and compressed-tensors checkpoints keep every value, and run on any number of shards."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from llmc.compiler.checkpoint.checkpoint import Checkpoint
from llmc.compiler.convert.weights import convert_weight
from llmc.compiler.gen_config.config import gen_config
from llmc.errors import LlmcError
from llmc.quantization.importer import Tensor
from tests import foreign, parity, tiny

MAKERS = {
    "awq": {"method": "awq"},
    "gptq": {"method": "gptq"},
    "gptq_shuffled": {"method": "gptq", "shuffled": True},
    "gptq_8": {"method": "gptq", "bits": 8},
    "compressed": {"method": "compressed-tensors", "symmetric": True},
    "compressed_asymmetric": {"method": "compressed-tensors"},
}
PACKINGS = {
    "awq": {"method": "awq", "group": 128},
    "gptq v1": {"method": "gptq", "group": 64},
    "gptq v1 symmetric, a group to a row": {"method": "gptq", "group": -1, "symmetric": True},
    "gptq v2": {"method": "gptq_v2"},
    "gptq shuffled": {"method": "gptq", "shuffled": True},
    "gptq 8 bits": {"method": "gptq_v2", "bits": 8},
    "compressed-tensors": {"method": "compressed-tensors", "group": 128, "symmetric": True},
    "compressed-tensors shuffled": {"method": "compressed-tensors", "shuffled": True},
}


def config_only(folder, packing):
    config = tiny.SHAPE | {"model_type": "llama", "quantization_config": packing}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def read(folder, packing, arrays):
    parts = {name: Tensor(array.shape, array.copy) for name, array in arrays.items()}
    return Checkpoint(config_only(folder, packing)).importer.read(parts, 32, 128, False)


def makers(case):
    tensors = load_file(Path(__file__).with_name("makers_packed.safetensors"))
    return {name.partition(".")[2]: array for name, array in tensors.items() if name.startswith(f"{case}.")}


@pytest.mark.parametrize("case", MAKERS)
def test_what_the_makers_packed_is_read_exactly(tmp_path, case):
    arrays = makers(case)
    matrix = read(tmp_path, foreign.packing_config(group=64, **MAKERS[case]), arrays)
    np.testing.assert_array_equal(matrix.dequantized(), arrays["expected"])


def test_a_gptq_zero_of_0_is_read_from_each_packer(tmp_path):
    """GPTQModel goes from v2 to v1 by subtracting 0x11111111 from each word."""
    zeros = torch.randint(3, (2, 32), generator=torch.Generator().manual_seed(0))
    v2 = foreign.words(zeros).numpy()
    for packing, words in (
        (foreign.packing_config("gptq_v2", 64), v2),
        (foreign.packing_config("gptq", 64, meta={"quantizer": ["gptqmodel:2.2.0"]}), v2 - np.int32(0x11111111)),
        (foreign.packing_config("gptq", 64), foreign.words((zeros - 1) % 16).numpy()),
    ):
        np.testing.assert_array_equal(
            read(tmp_path, packing, makers("gptq") | {"qzeros": words}).zeros[:, ::2], zeros.T
        )


@pytest.mark.parametrize("case", PACKINGS)
def test_stored_weights_are_the_checkpoints_own(tmp_path, case):
    model = tiny.tiny_model("qwen2")
    source = foreign.save(tmp_path / "in", *foreign.packed(model, **PACKINGS[case]))
    format = convert_weight(str(source), tmp_path / "out", None).format
    assert format.bits == PACKINGS[case].get("bits", 4)
    assert gen_config(str(source), tmp_path / "early", None).quantization == format  # so compile needs no weights
    model.save_pretrained(tmp_path / "plain")
    ours, tokens = tiny.reference(tmp_path / "plain", tmp_path / "out"), list(range(40))
    np.testing.assert_allclose(tiny.reference_logits(ours, tokens), tiny.reference_logits(model, tokens), atol=1e-4)


@pytest.mark.parametrize("device", parity.DEVICES)
@pytest.mark.parametrize(
    ("case", "shards"),
    [("awq", 1), ("awq", 2), ("gptq shuffled", 1), ("gptq shuffled", 2), ("gptq 8 bits", 2), ("compressed-tensors", 2)],
)
def test_logits_match_the_dequantized_weights(build, tmp_path, case, shards, device):
    model = tiny.tiny_model("qwen2", intermediate_size=384)  # two shards cut a group of 128
    source = foreign.save(tmp_path / "in", *foreign.packed(model, **PACKINGS[case]))
    with foreign.built_from(build, source, device=device, shards=shards).executor() as executor:
        parity.assert_as_close_as_rounding_allows(executor, model, "float16", device == "cpu")


def test_three_shards_take_shuffled_groups(build, tmp_path):
    model = tiny.tiny_model("qwen2")
    source = foreign.save(tmp_path / "in", *foreign.packed(model, "gptq", 64, shuffled=True))
    with foreign.built_from(build, source, shards=3).executor() as executor:
        parity.assert_as_close_as_rounding_allows(executor, model, "float16", True)


def test_an_old_gptq_folder_has_its_settings_apart_and_biases_of_zero(tmp_path):
    config, tensors = foreign.packed(tiny.tiny_model(), "gptq")
    convert_weight(str(foreign.save(tmp_path / "new", config, tensors)), tmp_path / "a", None)
    del config["quantization_config"]
    source = foreign.save(tmp_path / "old", config, tensors | {"model.layers.0.mlp.up_proj.bias": torch.zeros(256)})
    (source / "model.safetensors").rename(source / "gptq_model-4bit-32g.safetensors")
    (source / "quantize_config.json").write_text('{"bits": 4, "group_size": 32, "desc_act": false}')
    convert_weight(str(source), tmp_path / "b", None)
    assert (tmp_path / "a/weights.safetensors").read_bytes() == (tmp_path / "b/weights.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("packing", "scheme", "message"),
    [
        ({"quant_method": "bitsandbytes"}, None, 'quant_method = "bitsandbytes"'),
        (foreign.packing_config("awq") | {"version": "gemv"}, None, 'version = "gemv"'),
        (foreign.packing_config("gptq", bits=3), None, "bits = 3"),
        (foreign.packing_config("gptq", group=16), None, "group_size = 16"),
        (foreign.packing_config("marlin"), None, 'checkpoint_format = "marlin"'),
        (foreign.packing_config("compressed-tensors") | {"format": "float-quantized"}, None, "float-quantized"),
        (foreign.packing_config("awq"), "q4f16_cal", "would round it again"),
    ],
)
def test_other_packings_are_refused_by_name(tmp_path, packing, scheme, message):
    with pytest.raises(LlmcError, match=message):
        convert_weight(config_only(tmp_path, packing), tmp_path / "out", scheme)
