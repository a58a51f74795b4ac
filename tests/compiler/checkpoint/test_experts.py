"""Checkpoints with experts: what is wrong with one is named, and converting takes the memory of one layer."""

import json
import tracemalloc
from pathlib import Path

import pytest
import torch

from llmc.compiler.convert.weights import convert_weight
from tests import foreign, tiny
from tests.commands import llmc, refused
from tests.compiler.families.test_families import CASES, GLM_EXPERTS, same_conversion, saved


@pytest.mark.parametrize(
    ("case", "changes", "words"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 9}, ["num_experts_per_tok = 9", "at most", "8"]),
        ("qwen3_moe", {"num_experts": 4}, ["num_experts = 4", "the same as num_local_experts"]),
        ("qwen3_moe", {"num_local_experts": 1024}, ["num_local_experts = 1024", "up to 512"]),
        ("qwen3_moe", {"num_local_experts": 64, "num_experts_per_tok": 33}, ["num_experts_per_tok = 33", "up to 32"]),
        ("qwen3_moe", {"num_local_experts": 4}, ["mlp.gate.weight is [8, 128]", "num_local_experts"]),
        ("qwen3_moe", {"moe_intermediate_size": 64}, ["gate_up_proj is [8, 192, 128]", "moe_intermediate_size"]),
        ("qwen3_moe", {"mlp_only_layers": "0"}, ["mlp_only_layers", "a list"]),
        ("qwen3_moe", {"decoder_sparse_step": 2}, ["no tensor model.layers.0.mlp.gate_proj.weight"]),
        ("qwen2_moe", {"num_experts": 4}, ["mlp.gate.weight is [8, 128]", "but num_experts "]),
        ("mixtral", {"intermediate_size": 64}, ["is [8, 192, 128]", "but intermediate_size "]),
        ("glm4_moe", {"n_group": 5}, ["12 experts", "5 equal groups"]),
        ("glm4_moe", {"topk_group": 1, "num_experts_per_tok": 4}, ["4 experts from 1 of 4 groups"]),
        ("glm4_moe", {"scoring_func": "softmax"}, ['scoring_func = "softmax"']),
        ("glm4_moe", {"n_shared_experts": 0}, ["shared_experts.down_proj.weight", "no place"]),
        ("gpt_oss", {"swiglu_alpha": 1.0}, ["swiglu_alpha = 1.0"]),
        ("granite", {"num_local_experts": 8}, ["num_local_experts = 8"]),
    ],
)
def test_a_config_that_does_not_fit_is_refused_by_name(tmp_path, case, changes, words):
    _, checkpoint = saved(case, tmp_path / "in")
    tiny.edit_json(checkpoint / "config.json", **changes)
    refused(f"convert_weight {checkpoint} --quantization q0f32 -o {tmp_path / 'out'}", *words)


def test_a_missing_expert_and_one_too_many_are_named(tmp_path):
    model = tiny.tiny_model("qwen3_moe", **CASES["qwen3_moe"][1])
    fused, name = foreign.state_of(model), "model.layers.1.mlp.experts.{}.up_proj.weight"
    apart, down = foreign.one_by_one(fused), "model.layers.1.mlp.experts.down_proj"
    for tensors, words in (
        ({key: value for key, value in apart.items() if key != name.format(5)}, [f"no tensor {name.format(5)}"]),
        (apart | {name.format(8): apart[name.format(0)]}, [name.format(8), "no place"]),
        (fused | {down: fused[down][:7]}, [f"{down} is [7, 128, 96]", "num_local_experts", "[8, 128, 96]"]),
    ):
        source = foreign.save(tmp_path / "in", model.config.to_dict(), tensors)
        refused(f"convert_weight {source} --quantization q0f32 -o {tmp_path / 'out'}", *words)


def test_glms_layer_for_further_tokens_is_left_out_but_no_other_is(tmp_path):
    _, plain = saved("glm4_moe", tmp_path / "plain")
    model = tiny.tiny_model("glm4_moe", **GLM_EXPERTS)
    tensors, config = foreign.state_of(model), model.config.to_dict()
    tensors |= {name.replace("layers.1.", "layers.2."): tensor for name, tensor in tensors.items()}
    longer = foreign.save(tmp_path / "longer", config, tensors)
    refused(f"convert_weight {longer} --quantization q0f32 -o {tmp_path / 'out'}", "layers.2.", "num_hidden_layers")
    tensors["model.layers.2.eh_proj.weight"] = torch.zeros(128, 256)
    assert same_conversion(plain, foreign.save(tmp_path / "drafting", config, tensors))


@pytest.mark.parametrize("layout", [dict, foreign.one_by_one], ids=["fused", "one by one"])
def test_memory_follows_one_layer(tmp_path, layout):
    peaks = []
    for layers in (2, 12):
        model = tiny.tiny_model("qwen3_moe", **CASES["qwen3_moe"][1], num_hidden_layers=layers)
        source = foreign.save(tmp_path / str(layers), model.config.to_dict(), layout(foreign.state_of(model)))
        tracemalloc.start()
        converted = convert_weight(str(source), tmp_path / "out", "q0f32")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < converted.size / 12


@pytest.mark.soak
@pytest.mark.parametrize(
    ("shape", "flags", "gigabytes"),
    [
        ("gpt-oss-20b", "--overrides tensor_parallel_shards=3", 14.35 / 3),
        ("qwen3-30b-a3b", "--quantization q4f16_1", 30.53 * 4.5 / 8),
    ],
)
def test_real_shapes_plan_at_the_size_of_their_weights(shape, flags, gigabytes):
    """gpt-oss has 19.1 billion weights of 4.5 bits in its experts, and 1.8 billion others of 16."""
    config = Path(__file__).parents[3] / "benchmarks" / shape / "config.json"
    planned = json.loads(llmc(f"plan {config} {flags} --device cuda --device-memory 24GB --json").stdout)
    (weights,) = (line["bytes"] for line in planned["lines"] if line["name"] == "weights")
    assert weights / 1e9 == pytest.approx(gigabytes, rel=0.03) and planned["kv_cache_tokens"] > 0


def test_an_mlc_folder_with_experts_is_refused_by_name(tmp_path):
    sizes = tiny.SHAPE | CASES["mixtral"][1]
    config = {"model_type": "mixtral", "quantization": "q4f16_1", "model_config": sizes}
    (tmp_path / "mlc-chat-config.json").write_text(json.dumps(config))
    refused(f"convert_weight {tmp_path} -o {tmp_path / 'out'}", "MLC-LLM's folders of mixtral", "original checkpoint")


def test_granites_multipliers_are_refused_beside_a_vision_encoder(tmp_path):
    text = tiny.SHAPE | CASES["granite"][1] | {"model_type": "granite"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "idefics3", "text_config": text}))
    refused(f"gen_config {tmp_path} --quantization q0f32 -o {tmp_path / 'out'}", "text_config.embedding_multiplier")
