"""Hybrids, Gemma 4, latent attention, Mistral 3 and Olmo 3, in their releases' layouts against transformers."""

import copy
import json
import logging
import random

import pytest
import transformers

from llmc.compiler.convert.weights import convert_weight
from llmc.compiler.gen_config.config import read_config
from llmc.errors import LlmcError
from tests import foreign, gemma4, hybrids, latent, parity, tiny
from tests.commands import llmc
from tests.compiler.families.test_families import same_conversion

CASES = hybrids.CASES | gemma4.CASES | latent.CASES


def released(case, folder, four_bits=False):
    model_type, shape, layout = CASES[case]
    model = tiny.tiny_model(model_type, **shape)
    if four_bits:
        foreign.snap_to_four_bits(model)
    config, tensors = layout(model) if layout else (model.config.to_dict(), foreign.state_of(model))
    return model, foreign.save(folder, config, tensors)


def variants(shard_counts, is_quick):
    """`make test` has the quick ones."""
    for case in CASES:
        for shards in shard_counts:
            yield pytest.param(case, shards, "cpu", marks=[] if is_quick(case, shards) else [pytest.mark.soak])
            yield pytest.param(case, shards, "cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("case", "shards", "device"), list(variants((1, 2, 3), lambda case, shards: shards == (1 if " " in case else 3)))
)
def test_float32_logits_match(build, tmp_path, case, shards, device):
    model, checkpoint = released(case, tmp_path / "model")
    with foreign.built_from(build, checkpoint, "q0f32", device=device, shards=shards).executor() as executor:
        assert parity.largest_error(executor, model) < 1e-3


@pytest.mark.parametrize(("case", "shards", "device"), list(variants((1, 2), lambda *one: one == ("qwen3_5", 2))))
def test_four_bits_match(build, tmp_path, case, shards, device):
    model, checkpoint = released(case, tmp_path / "model", four_bits=True)
    built = foreign.built_from(build, checkpoint, "q4f16_1", device=device, shards=shards, embedding_bits=4)
    with built.executor() as executor:
        parity.assert_as_close_as_rounding_allows(executor, model, "float16", device == "cpu")


@pytest.mark.parametrize("case", [case for case in CASES if " " not in case])
def test_what_transformers_saves_converts_as_the_release_does(tmp_path, case):
    model, release = released(case, tmp_path / "release")
    model.save_pretrained(tmp_path / "saved")
    tiny.save_tokenizer(tmp_path / "saved")
    assert same_conversion(release, tmp_path / "saved")


@pytest.mark.soak
@pytest.mark.parametrize(
    "case", ["qwen3_5", "granitemoehybrid without experts", "gemma4", "gemma4 with experts", "deepseek_v3"]
)
def test_calibrating_beats_the_scheme_without_data(build, tmp_path, case):
    _, checkpoint = released(case, tmp_path / "model")
    text, reference = tmp_path / "text.txt", foreign.built_from(build, checkpoint, "q0f32").folder
    text.write_text(" ".join(random.Random(0).choices(tiny.TEXT.split(), k=4000)))

    def divergence(scheme, flags=""):
        common = f"{checkpoint} --quantization {scheme} --embedding-bits 8 -o {tmp_path / scheme}"
        llmc(f"convert_weight {common} {flags}")
        llmc(f"gen_config {common}")
        scoring = f"--text {text} --device cpu --windows 3 --window-size 100 --reference {reference} --json"
        return json.loads(llmc(f"eval {tmp_path / scheme} {scoring}").stdout)["kl"]

    assert divergence("q4f16_cal", f"--calibration-text {text}") < divergence("q4f16_1")


@pytest.mark.parametrize("inner", [{"model_type": "ministral3"}, {"model_type": "mistral"}, {}])
def test_mistral3_has_the_defaults_of_its_text_model(tmp_path, inner):
    def architecture(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read_config(str(tmp_path), "q0f32").architecture

    tiny.save_tokenizer(tmp_path)
    sparse = {"text_config": tiny.SHAPE | inner, "tie_word_embeddings": False}
    filled = transformers.Mistral3Config(**copy.deepcopy(sparse)).text_config.to_dict()
    assert architecture(sparse | {"model_type": "mistral3"}) == architecture(filled)
    with pytest.raises(LlmcError, match="helium"):
        architecture({"model_type": "mistral3", "text_config": tiny.SHAPE | {"model_type": "helium"}})


def test_older_olmo_configs_scale_rope_only_in_full_layers(tmp_path):
    _, checkpoint = released("olmo3", tmp_path)
    today = read_config(str(checkpoint), "q0f32").architecture
    tiny.edit_json(checkpoint / "config.json", rope_parameters=..., rope_theta=100.0, rope_scaling=hybrids.YARN)
    assert read_config(str(checkpoint), "q0f32").architecture == today


@pytest.mark.parametrize(
    ("case", "parts"),
    [
        ("qwen3_5", "MTP layers and vision tower"),
        ("mistral3", "vision tower"),
        ("lfm2", None),
        ("gemma4", "audio tower and vision tower"),
    ],
)
def test_converting_says_what_it_leaves_out(tmp_path, caplog, case, parts):
    _, checkpoint = released(case, tmp_path / "model")
    with caplog.at_level(logging.WARNING):
        convert_weight(str(checkpoint), tmp_path / "out", "q0f16")
    note = f"Note: only the text model is converted. llmc does not run this checkpoint's {parts}."
    assert [record.message for record in caplog.records if record.name.startswith("llmc")] == [note] * bool(parts)
    assert read_config(str(checkpoint), "q0f16").vision_left_out == bool(parts)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("qwen3_next", {"model_type": "qwen4_exp"}, "'qwen4_exp', which needs several residual streams"),
        ("qwen3_next", {"linear_conv_kernel_dim": 2}, "does not implement linear_conv_kernel_dim = 2"),
        ("qwen3_next", {"output_gate_type": "sigmoid"}, "does not implement output_gate_type"),
        ("qwen3_next", {"linear_key_head_dim": 96}, "key_dim: Input should be 32, 64 or 128"),
        (
            "qwen3_next",
            {"linear_num_value_heads": 4},
            r"in_proj_qkvz.weight is \[896, 128\], but a size of the recurrent",
        ),
        ("qwen3_next", {"layer_types": ["linear_attention"] * 3}, "at least one layer must have attention"),
        ("qwen3_next", {"layer_types": ["full_attention"]}, "a name for each of num_hidden_layers"),
        ("nemotron_h", {"moe_latent_size": 64}, "does not implement moe_latent_size = 64"),
        ("nemotron_h", {"hybrid_override_pattern": "ME*MX"}, "hybrid_override_pattern"),
        ("nemotron_h", {"time_step_limit": [0.0]}, "the least and the largest time step"),
        ("gemma4_unified with all keys", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_unified with all keys", {"num_kv_shared_layers": 3}, "layer 1 shares KV, and no layer before it"),
        ("gemma4_unified with all keys", {"per_layer_config": {"1": {"sliding_window": 9}}}, r"per_layer_config\.1"),
        ("gemma4_unified with all keys", {"attention_k_eq_v": False}, "has no tensor model.layers.1.self_attn.v_proj"),
        ("deepseek_v3", {"kv_lora_rank": 96}, r"kv_a_proj_with_mqa.weight is \[96, 128\], but kv_lora_rank or"),
        ("deepseek_v3", {"v_head_dim": 40}, "value_dim: Input should be a multiple of 32"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "does not implement scoring_func"),
        ("deepseek_v3", {"model_type": "deepseek_v32"}, "'deepseek_v32', which needs indexed attention"),
        ("lfm2", {"layer_types": ["conv", "full_attention", "mamba"]}, "It implements conv, full_attention"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, case, changes, message):
    _, checkpoint = released(case, tmp_path / "model")
    config = json.loads((checkpoint / "config.json").read_text())
    (checkpoint / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(LlmcError, match=message):
        convert_weight(str(checkpoint), tmp_path / "out", "q0f16")
