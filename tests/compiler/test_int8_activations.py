"""`activation_dtype=int8`, from the command line to the logits."""

import contextlib
import json
import shlex
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from llmc.cli import main
from llmc.config import ModelConfig
from llmc.errors import LlmcError
from llmc.runtime.deploy.deployment import prepare
from llmc.targets import choose_target
from tests import parity, tiny
from tests.commands import llmc, refused
from tests.conftest import Built

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
PLAN = f"plan {BENCHMARKS / 'llama-3-8b'} --quantization q4f16_1 --mode server"
SCHEDULE = [(150, 0, 0), (1, 70, 0), (1, 1, 0), (1, 1, 200), (1, 1, 1)]


def plan_for(config, device, arch):
    from llmc.compiler.compile import plan_library  # a GPU host may have only TVM's runtime

    return plan_library(config, choose_target(device, arch), {"activation_dtype": "int8"})[1]


def to_int8(rows):
    step = rows.abs().amax(-1, keepdim=True) / 127
    return (rows / step).round() * step


@contextlib.contextmanager
def plain_w8a8(model):
    """The layers' matrices round each token's input and each row of weights, with no rotation."""

    def product(module, inputs, _):
        return torch.nn.functional.linear(to_int8(inputs[0]), to_int8(module.weight), module.bias)

    with contextlib.ExitStack() as hooks:
        for module in model.base_model.modules():
            if isinstance(module, torch.nn.Linear):
                hooks.enter_context(module.register_forward_hook(product))
        yield


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("scheme", "model_type", "shards"),
    [("q4f16_1", "llama", 1), ("q4f16_1", "qwen2", 3), ("q8f16_1", "llama", 2), ("q4bf16_1", "gemma2", 1)],
)
def test_logits_are_as_close_to_transformers_as_8_bits_allow(build, scheme, model_type, shards):
    shape = {"model_type": model_type, "hidden_size": 256, "head_dim": 64}
    folder = build.converted(scheme, **shape)
    library = build.library(folder, "cuda", tensor_parallel_shards=shards, activation_dtype="int8")
    reference = tiny.reference(build.checkpoint(**shape), folder)
    with Built(None, folder, library, "cuda:" + ",".join("0" * shards)).executor() as executor:
        ours, exact = parity.compare(executor, reference, SCHEDULE)
        with plain_w8a8(reference):
            _, rounded = parity.compare(executor, reference, SCHEDULE)
    errors, yardstick = parity.token_errors(ours, exact), parity.token_errors(rounded, exact)
    assert 0.5 * yardstick.mean() < errors.mean() < 1.5 * yardstick.mean()  # far less would mean that it is off
    assert errors.max() < 2 * yardstick.max()


def test_the_plan_has_a_byte_for_each_weight_of_the_layers():
    line = f"{PLAN} --device-memory 80GiB --json --overrides tensor_parallel_shards=2;activation_dtype="
    usual, int8 = (json.loads(llmc(line + dtype).stdout) for dtype in ("auto", "int8"))
    usual_lines, lines = ({line["name"]: line["bytes"] for line in plan["lines"]} for plan in (usual, int8))
    assert (usual["activation_dtype"], int8["activation_dtype"]) == ("auto", "int8")
    assert lines.keys() - usual_lines.keys() == {"weights' INT8 copy"} and lines["weights"] == usual_lines["weights"]
    assert lines["weights' INT8 copy"] == pytest.approx(32 * 4096 * (6144 + 4096 + 3 * 14336) / 2, rel=0.002)
    assert int8["kv_cache_tokens"] < usual["kv_cache_tokens"] and int8["total_bytes"] <= int8["budget_bytes"]


def test_several_overrides_flags_add_up():
    flags = "--overrides activation_dtype=int8;max_num_sequence=4 --overrides kv_cache_dtype=fp8;max_num_sequence=8"
    plan = json.loads(llmc(f"{PLAN} --device-memory 80GiB --json {flags}").stdout)
    assert (plan["activation_dtype"], plan["kv_cache_dtype"], plan["max_num_sequence"]) == ("int8", "float8_e4m3fn", 8)


def test_vllms_flag_for_fp8_leads_to_it():
    refused(f"plan {BENCHMARKS / 'llama-3-8b'} --device-memory 80GiB --quantization fp8", "activation_dtype=int8")


def test_a_copy_that_does_not_fit_is_named_as_the_cause():
    line = f"{PLAN} --device-memory 12GiB --overrides activation_dtype=int8"
    result = CliRunner().invoke(main, shlex.split(line))
    assert result.exit_code and "activation_dtype=auto" in result.stderr.splitlines()[0]


def test_experts_routers_and_the_head_get_no_copy(tmp_path):
    llmc(f"gen_config {BENCHMARKS / 'qwen3-30b-a3b'} --quantization q4f16_1 -o {tmp_path}")
    config = ModelConfig.load(tmp_path)
    config = config.model_copy(
        update={"architecture": config.architecture.model_copy(update={"layers": config.architecture.layers[:1]})}
    )
    metadata = plan_for(config, "cuda", "sm_90")
    copies = [parameter.name for parameter in metadata.parameters if parameter.kind == "int8_copy"]
    assert copies == ["layers.0.qkv.int8_copy", "layers.0.out.int8_copy"]


@pytest.mark.parametrize(
    ("scheme", "device", "arch", "cause"),
    [
        ("q4f16_1", "cpu", None, "needs a GPU"),
        ("q4f16_1", "cuda", "sm_89", "Hopper.*sm_89"),
        ("q4f32_1", "cuda", "sm_90", "float16 or bfloat16.*q4f32_1"),
        ("q0f16", "cuda", "sm_90", "quantized matrices.*q0f16"),
    ],
)
def test_it_is_refused_where_it_would_do_nothing(build, scheme, device, arch, cause):
    config = ModelConfig.load(build.converted(scheme))
    with pytest.raises(LlmcError, match=f"activation_dtype=int8 .*{cause}"):
        plan_for(config, device, arch)


def test_steps_that_are_too_small_for_it_are_refused():
    line = f"{PLAN} --device-memory 80GiB --overrides activation_dtype=int8;prefill_chunk_size=64"
    refused(line, "activation_dtype=int8", "65 tokens", "prefill_chunk_size is 64")


def test_a_library_without_it_is_refused(build):
    built = build()
    with pytest.raises(LlmcError, match='activation_dtype "auto" vs "int8"'):
        prepare(built.folder, model_lib=built.library, overrides="activation_dtype=int8")


@pytest.mark.parametrize("dtype", ["fp8", "int4", ""])
def test_other_dtypes_are_refused(dtype):
    refused(f"{PLAN} --overrides activation_dtype={dtype}", "activation_dtype", "int8", repr(dtype))
