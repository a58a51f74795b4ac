"""The memory plan, through `llmc plan` and against what a rank really allocates."""

import json
import math
import re
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from llmc.cli import main
from llmc.compiler.gen_config.config import read_config
from llmc.errors import LlmcError
from llmc.runtime.deploy.engine_config import EngineConfig
from llmc.runtime.deploy.planner import make_plan
from llmc.runtime.messages.request import check_fits
from llmc.runtime.messages.step import window_span
from llmc.runtime.system import resources
from llmc.runtime.system.resources import MIB, DeviceMemory, parse_size
from llmc.runtime.worker.library import Library
from llmc.targets import choose_target
from tests.runtime.engine import test_states, test_windows

TWENTY_BILLION = {"model_type": "llama", "num_hidden_layers": 48, "hidden_size": 6144, "intermediate_size": 16384}
TWENTY_BILLION |= {"num_attention_heads": 48, "num_key_value_heads": 8, "vocab_size": 92544}
TWENTY_BILLION |= {"max_position_embeddings": 32768}
TWO_LAYERS = TWENTY_BILLION | {"num_hidden_layers": 2}


def plan(folder, shape, *flags):
    (folder / "config.json").write_text(json.dumps(shape))
    return CliRunner().invoke(main, ["plan", str(folder / "config.json"), *flags])


def test_a_float32_cache_is_priced_at_four_bytes_a_value(tmp_path):
    overrides = "tensor_parallel_shards=2;prefill_chunk_size=512;gpu_memory_utilization=0.95;max_num_sequence=32"
    flags = ["--quantization", "q4f32_1", "--mode", "server", "--device-memory", "24250MiB", "--overrides", overrides]
    planned = json.loads(plan(tmp_path, TWENTY_BILLION, *flags, "--json").stdout)
    lines = {line["name"]: line for line in planned["lines"]}

    assert planned["kv_bytes_per_token"] == 48 * 2 * 4 * 128 * 4 == 196_608
    weights = 48 * 6144 * (8192 + 6144 + 3 * 16384) + 2 * 92544 * 6144
    assert lines["weights"]["bytes"] == pytest.approx(weights * (0.5 + 4 / 32) / 2, rel=0.001)
    assert lines["KV cache"]["bytes"] == planned["kv_cache_tokens"] * 196_608
    assert sum(line["bytes"] for line in lines.values()) == planned["total_bytes"]
    assert 0 <= 0.95 * 24250 * MIB - planned["total_bytes"] < 16 * 196_608
    assert {name for name in lines if lines[name]["estimate"]} == {"context, cuBLAS, NCCL", "graphs and kernels"}


@pytest.mark.parametrize(("shards", "heads_on_each"), [(1, 2), (2, 1), (8, 1)])
def test_copies_of_kv_heads_are_counted(tmp_path, shards, heads_on_each):
    flags = ["--quantization", "q4f16_1", "--device-memory", "8G", "--overrides", f"tensor_parallel_shards={shards}"]
    planned = json.loads(plan(tmp_path, TWO_LAYERS | {"num_key_value_heads": 2}, *flags, "--json").stdout)
    assert planned["kv_bytes_per_token"] == 2 * 2 * heads_on_each * 128 * 2
    assert (planned["padding_share"] > 0.01) == (shards == 8)


def test_each_gpu_named_is_a_shard_as_in_serving(tmp_path):
    flags = ["--quantization", "q4f16_1", "--device-memory", "8G", "--device", "cuda:0,1", "--json"]
    assert json.loads(plan(tmp_path, TWO_LAYERS, *flags).stdout)["tensor_parallel_shards"] == 2


def test_the_shard_count_that_a_refusal_offers_fits(tmp_path):
    """With 8 KV heads, 5 to 7 shards hold as much cache each as 4 do."""
    flags = ["--quantization", "q4f16_1", "--device-memory", "8G", "--overrides"]
    refusal = plan(tmp_path, TWO_LAYERS, *flags, "max_total_seq_length=3000000")
    assert refusal.exit_code == 1 and "tensor_parallel_shards=8 or so" in refusal.stderr
    assert plan(tmp_path, TWO_LAYERS, *flags, "max_total_seq_length=3000000;tensor_parallel_shards=8").exit_code == 0


GEMMA_3_27B = {"model_type": "gemma3_text", "num_hidden_layers": 62, "hidden_size": 5376, "intermediate_size": 21504}
GEMMA_3_27B |= {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128, "sliding_window": 1024}


def test_windows_let_gemma_3_hold_three_times_as_many_long_sequences(tmp_path):
    flags = ["--quantization", "q4f16_1", "--mode", "server", "--device-memory", "80G", "--json", "--overrides"]
    planned = json.loads(plan(tmp_path, GEMMA_3_27B, *flags, "context_window_size=32768").stdout)
    in_a_layer = 2 * 16 * 128 * 2  # bytes of a token
    (window,) = planned["kv_windows"]
    assert (planned["kv_bytes_per_token"], window["bytes_per_token"]) == (10 * in_a_layer, 52 * in_a_layer)
    cache = sum(line["bytes"] for line in planned["lines"] if line["name"].startswith("KV cache"))
    assert cache == planned["kv_cache_tokens"] * 10 * in_a_layer + window["tokens"] * 52 * in_a_layer
    assert 0 <= planned["budget_bytes"] - planned["total_bytes"] < 16 * 62 * in_a_layer

    if_all_were_kept, sequences = cache // (62 * in_a_layer), planned["full_context_sequences"]
    assert planned["kv_cache_tokens"] >= 3 * if_all_were_kept and sequences >= 3 * (if_all_were_kept // 32768) > 0
    assert sequences * 32768 <= planned["kv_cache_tokens"] and sequences * (1024 + 32) <= window["tokens"]


QWEN3_5_27B, GEMMA_4_31B, GLM_4_7_FLASH = (
    json.loads((Path(__file__).parents[3] / "benchmarks" / name / "config.json").read_text())
    for name in ("qwen3.5-27b", "gemma-4-31b", "glm-4.7-flash")
)
SERVER = ["--quantization", "q4f16_1", "--mode", "server", "--device-memory", "80G", "--json"]


def test_layers_that_share_kv_take_no_cache(tmp_path):
    shape = GEMMA_4_31B | {"num_hidden_layers": 12, "num_kv_shared_layers": 6, "hidden_size_per_layer_input": 256}
    planned = json.loads(plan(tmp_path, shape, *SERVER).stdout)
    (window,) = planned["kv_windows"]
    assert (planned["kv_bytes_per_token"], window["bytes_per_token"]) == (4 * 2 * 512 * 2, 5 * 16 * 2 * 256 * 2)


@pytest.mark.parametrize("shards", [1, 3])
def test_latent_attention_caches_one_latent_and_one_key(tmp_path, shards):
    flags = [*SERVER, "--overrides", f"tensor_parallel_shards={shards}"]
    planned = json.loads(plan(tmp_path, GLM_4_7_FLASH | {"num_hidden_layers": 2}, *flags).stdout)
    assert planned["kv_bytes_per_token"] == 2 * (512 + 64) * 2


def test_recurrent_states_share_the_memory_with_snapshots_and_pages(tmp_path):
    from llmc.compiler.compile import plan_library

    (tmp_path / "config.json").write_text(json.dumps(QWEN3_5_27B | {"num_hidden_layers": 4}))
    metadata = plan_library(read_config(str(tmp_path), "q4f16_1"), choose_target("cuda", "sm_90"))[1]

    def planned(mebibytes, **settings):
        memory = DeviceMemory(mebibytes * MIB, mebibytes * MIB, 0, measured=True)
        made = make_plan(metadata, EngineConfig(mode="server", gpu_memory_utilization=1, **settings), memory)
        assert made.total <= made.budget
        return made.as_json()

    roomy = planned(80_000)
    state, lines = 3 * 48 * 4 * (128 * 128 + 3 * 384), {line["name"]: line["bytes"] for line in roomy["lines"]}
    assert (roomy["state_bytes"], roomy["kv_bytes_per_token"], roomy["kv_cache_dtype"]) == (state, 4096, "float16")
    assert (lines["recurrent states"], lines["state snapshots"]) == (128 * state, 512 * state)
    others = sum(lines.values()) - lines["KV cache"] - 640 * state
    for spare in (20, 300, 1000, 3000):  # the mode's batch gives way, and every pool gets a share
        tight = planned(others // MIB + spare)
        assert tight["max_num_sequence"] < 128 or spare == 3000
        assert tight["state_snapshots"] > 0 and tight["kv_cache_tokens"] * 4096 > spare * MIB / 3
        again = planned(others // MIB + spare, max_total_seq_length=tight["kv_cache_tokens"])
        assert again["kv_cache_tokens"] == tight["kv_cache_tokens"]
    with pytest.raises(LlmcError, match=r"(?s)Try .*max_num_sequence=16.*recurrent states .* 128 of 9.6 MiB"):
        planned(others // MIB + 100, max_num_sequence=128)


@pytest.fixture(scope="module")
def metadata(tmp_path_factory):
    from llmc.compiler.compile import plan_library  # a GPU host collects this file too

    folder = tmp_path_factory.mktemp("shape")
    (folder / "config.json").write_text(json.dumps(TWO_LAYERS))
    return plan_library(read_config(str(folder), "q4f16_1"), choose_target("cuda", "sm_90"))[1]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    total=st.integers(1000, 12000),
    taken=st.floats(0, 0.6),
    share=st.floats(0.05, 1),
    mode=st.sampled_from(["local", "interactive", "server"]),
    tokens=st.none() | st.integers(1, 500_000),
    windows=st.sampled_from([(0,), (0,), (1024, 0), (4096,), (0, 128, 4096)]),
)
def test_a_plan_fits_or_is_refused_with_settings_that_do(metadata, total, taken, share, mode, tokens, windows):
    metadata = with_windows(metadata, *windows)
    memory = DeviceMemory(total * MIB, int(total * MIB * (1 - taken)), 600 * MIB, measured=True)
    engine_config = EngineConfig(mode=mode, gpu_memory_utilization=share, max_total_seq_length=tokens)
    try:
        made = make_plan(metadata, engine_config, memory)
    except LlmcError as error:
        assert "KV cache" in str(error) and "Try " in str(error)
        for key, value in re.findall(r"(max_\w+|gpu_memory_utilization)=([\d.]+)", str(error)):
            make_plan(metadata, EngineConfig(**engine_config.model_dump() | {key: json.loads(value)}), memory)
    else:
        assert made.total <= min(share * memory.total, memory.free)
        assert made.limits.pages * 16 >= min(
            tokens or 1, math.inf if 0 in windows else made.limits.max_num_sequence * 32768
        )
        for pool in made.limits.window_pools:  # the longest sequence can run
            assert pool.pages >= min(made.limits.pages, window_span(pool.window) + 2048 // 16)
        again = engine_config.model_copy(update={"max_total_seq_length": made.as_json()["kv_cache_tokens"]})
        assert make_plan(metadata, again, memory).total <= made.budget  # the size that a plan prints can be asked for


def with_windows(metadata, *windows):
    (group,) = metadata.cache_groups
    groups = [group.model_copy(update={"kind": "window" if size else "full", "window": size}) for size in windows]
    return metadata.model_copy(update={"cache_groups": tuple(groups)})


@pytest.mark.parametrize("windows", [(1024, 0), (1024,)])
def test_memory_to_spare_lets_a_window_keep_as_many_tokens_as_any_layer(metadata, windows):
    memory = DeviceMemory(80 << 30, 80 << 30, 0, measured=True)
    planned = make_plan(with_windows(metadata, *windows), EngineConfig(mode="interactive"), memory).as_json()
    assert planned["kv_cache_tokens"] == planned["kv_windows"][0]["tokens"] == 32768
    assert planned["kv_bytes_per_token"] == 2 * 2 * 8 * 128 * 2
    assert sum(line["name"].startswith("KV cache") for line in planned["lines"]) == len(windows)


def test_a_batch_that_leaves_no_room_for_a_cache_is_named(metadata):
    roomy = make_plan(metadata, EngineConfig(mode="server"), DeviceMemory(80 << 30, 80 << 30, 0, measured=True))
    size = sum(line.nbytes for line in roomy.fixed)
    memory, engine_config = DeviceMemory(size, size, 0, measured=True), {"mode": "server", "gpu_memory_utilization": 1}
    with pytest.raises(LlmcError, match="Try max_num_sequence=64"):
        make_plan(metadata, EngineConfig(**engine_config), memory)
    assert make_plan(metadata, EngineConfig(**engine_config, max_num_sequence=64), memory).limits.pages * 16 >= 1024


def test_room_for_only_a_useless_cache_is_refused_unless_that_size_is_asked_for(metadata):
    def planned(tokens, **settings):
        size = sum(line.nbytes for line in roomy.fixed) + tokens * roomy.as_json()["kv_bytes_per_token"]
        engine_config = EngineConfig(gpu_memory_utilization=1, **settings)
        return make_plan(metadata, engine_config, DeviceMemory(size, size, 0, measured=True)).limits

    roomy = make_plan(metadata, EngineConfig(), DeviceMemory(80 << 30, 80 << 30, 0, measured=True))
    with pytest.raises(LlmcError, match="Try max_total_seq_length=64 or less"):
        planned(64)
    for limits, remedy in [
        (planned(64, max_total_seq_length=64), "holds 64, .* raise max_total_seq_length"),
        (planned(2048), "holds 2048, .* give llmc more memory"),
        (roomy.limits, "holds 8192, .* raise max_total_seq_length"),
    ]:
        with pytest.raises(LlmcError, match=remedy):
            check_fits(10_000, 1, limits, "prompt")


def test_a_cache_that_cannot_fit_is_refused_before_weights_load(build, monkeypatch):
    monkeypatch.setattr("llmc.runtime.worker.worker.Worker.load", lambda *_: pytest.fail("it loaded"))
    refused = pytest.raises(LlmcError, match=r"(?s)Try max_total_seq_length=\d+ or less.*KV cache +[\d,.]+ MiB")
    with refused, build().executor(overrides="max_total_seq_length=100000000", device_memory="4G"):
        pass


@pytest.mark.parametrize(
    "shape", [{}, test_windows.MODELS["mixed"], test_states.MODELS["delta net"]], ids=["plain", "windows", "states"]
)
def test_a_rank_allocates_what_was_planned_and_nothing_later(build, monkeypatch, shape):
    from tests import parity, tiny

    allocated = []

    def allocate(library, size, host):
        allocated.append(size)
        return library._module.get_function("llmc_allocate", query_imports=True)(size, host)

    monkeypatch.setattr(Library, "allocate", allocate, raising=False)
    built = build(**shape)
    drafts = "ngram" if shape is test_states.MODELS["delta net"] else "disable"  # for the journal
    with built.executor(mode="server", overrides="max_total_seq_length=4096", speculative_mode=drafts) as executor:
        at_start = sum(allocated)
        parity.compare(executor, tiny.reference(built.checkpoint))
        ours = sum(line.nbytes for line in executor.plan.lines if line.name not in ("process", "alignment"))
    assert sum(allocated) == at_start == ours


@pytest.mark.parametrize(
    ("limit", "usage", "stat"),
    [
        ("memory.max", "memory.current", "inactive_file"),
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ],
)
def test_a_cgroup_limit_bounds_the_memory_but_its_page_cache_does_not(tmp_path, monkeypatch, limit, usage, stat):
    for name, text in {limit: 300 * MIB, usage: 250 * MIB, "memory.stat": f"anon 5\n{stat} {100 * MIB}"}.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(resources, "_own_cgroups", lambda _: [tmp_path])
    assert resources.available_host_memory() == 150 * MIB


def test_sizes_read_as_people_write_them():
    sizes = {"24250MiB": 24250 << 20, "24GB": 24 * 10**9, " 80g": 80 << 30, "1.5 GiB": 3 << 29}
    assert {text: parse_size(text) for text in sizes} == sizes
    for text in ("24250", "0GB", "0.0001k", "9" * 400 + "G", "-1GB", "lots"):
        with pytest.raises(LlmcError, match="such as 24250MiB"):
            parse_size(text)
