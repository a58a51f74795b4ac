"""Quantized checkpoints of the models with latent attention, whose `kv_b_proj` cannot keep its codes."""

import pytest

from llmc.compiler.convert.weights import convert_weight
from llmc.compiler.gen_config.config import gen_config
from llmc.weight_format import FLOAT
from tests import foreign, latent, parity, tiny
from tests.compiler.families.test_families import on_each_device


def packed(folder, **packing):
    model = tiny.tiny_model("deepseek_v3", **latent.DEEPSEEK | {"first_k_dense_replace": 2})
    return model, foreign.save(folder / "in", *foreign.packed(model, **packing))


def test_only_the_heads_matrices_are_unpacked_and_the_config_alone_says_so(tmp_path, caplog):
    _, source = packed(tmp_path, method="awq")
    format = convert_weight(str(source), tmp_path / "out", None).format
    kinds = ("query_in", "queries", "in", "keys", "values")
    assert [kind for kind in kinds if format.named(f"layers.1.latent.{kind}") == FLOAT] == ["keys", "values"]
    assert gen_config(str(source), tmp_path / "early", None).quantization == format and "Note" not in caplog.text


@pytest.mark.parametrize(("shards", "device"), on_each_device(3, soak=True))
def test_logits_match_the_dequantized_weights(build, tmp_path, shards, device):
    model, source = packed(tmp_path, method="gptq", shuffled=True)
    with foreign.built_from(build, source, device=device, shards=shards).executor() as executor:
        parity.assert_as_close_as_rounding_allows(executor, model, "float16", device == "cpu")
