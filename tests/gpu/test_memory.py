"""The driver's own count of a server's memory, against the plan. Nothing else may use the GPU meanwhile."""

import contextlib
import ctypes
import itertools
import json
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests import tiny
from tests.runtime.deploy.test_planner import GEMMA_3_27B, QWEN3_5_27B
from tests.runtime.server.harness import Server, wait_for

pytestmark = pytest.mark.gpu
MIB = 1 << 20
SEEDS = itertools.count()
SHAPES = {
    path.parent.name: json.loads(path.read_text())
    for path in Path(__file__).parents[2].glob("benchmarks/*/config.json")
}
LLAMA_3_8B = SHAPES["llama-3-8b"]
TWENTY_BILLION = LLAMA_3_8B | {"num_hidden_layers": 48, "hidden_size": 6144, "intermediate_size": 16384}
TWENTY_BILLION |= {"num_attention_heads": 48, "vocab_size": 92544}


@contextlib.contextmanager
def growth():
    """Gives a list that holds the most MiB that the GPU's use has grown by."""
    nvml, gpu, memory = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p(), (ctypes.c_uint64 * 3)()
    assert not nvml.nvmlInit_v2() and not nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(gpu))

    def used():
        assert not nvml.nvmlDeviceGetMemoryInfo(gpu, memory)
        return memory[2] / MIB

    def watch():
        while not done.wait(0.005):
            peak[0] = max(peak[0], used() - before)

    before, peak, done = used(), [0.0], threading.Event()
    with ThreadPoolExecutor() as pool:
        watcher = pool.submit(watch)
        try:
            yield peak
        finally:
            done.set()
        watcher.result()
    wait_for(lambda: used() < before + 16, 30)  # the driver frees a dead process's memory a little later


def model_arguments(build, folder, shape, scheme, **overrides):
    from llmc.compiler.gen_config.config import gen_config

    tiny.save_tokenizer(folder / "checkpoint")
    (folder / "checkpoint/config.json").write_text(json.dumps(shape))
    gen_config(str(folder / "checkpoint"), folder, scheme)
    return [folder, "--model-lib", build.library(folder, "cuda", **overrides), "--random-weights", "--mode", "server"]


def planned(server, pattern):
    return float(re.search(pattern.replace("N", r"([\d,.]+)"), server.log)[1].replace(",", ""))


def send_at_once(server, count, prompt_tokens, new_tokens):
    def send(seed):
        prompt = random.Random(seed).choices(range(512), k=prompt_tokens)
        fields = {"temperature": 0.8, "top_p": 0.9, "presence_penalty": 0.1, "logprobs": 5, "ignore_eos": True}
        return server.complete(prompt, max_tokens=new_tokens, **fields).usage.completion_tokens

    with ThreadPoolExecutor(count) as pool:
        assert list(pool.map(send, itertools.islice(SEEDS, count))) == [new_tokens] * count


@pytest.mark.parametrize("utilization", [0.5, 0.95])
@pytest.mark.parametrize("scheme", ["q4f16_1", "q4f32_1"])
def test_the_peak_is_near_the_plan_and_within_the_budget(build, tmp_path, scheme, utilization):
    model = model_arguments(build, tmp_path, LLAMA_3_8B, scheme)
    flags = ["--device", "cuda", "--overrides", f"gpu_memory_utilization={utilization}"]
    with growth() as peak, Server(model, *flags, rigged=False) as server:
        total, budget = planned(server, "total +N MiB"), planned(server, "budget +N MiB")
        tokens, seq_indices = int(planned(server, "N tokens at")), int(planned(server, "max_num_sequence N, "))
        # The prefix cache keeps what these write, so afterwards every page is in use.
        for _ in range(0, tokens, 8 * 2048):
            send_at_once(server, 8, 2048, 1)
        send_at_once(server, seq_indices, 40, 100)
        send_at_once(server, 2, 4096, 4)
    print(f"{scheme} at {utilization}: peak {peak[0]:.0f}, plan {total:.0f}, budget {budget:.0f} MiB")
    assert total - 256 <= peak[0] <= min(budget, total + 256)


@pytest.mark.hopper
def test_the_copy_for_8_bit_activations_is_in_the_plan(build, tmp_path):
    model = model_arguments(build, tmp_path, LLAMA_3_8B, "q4f16_1", activation_dtype="int8")
    with growth() as peak, Server(model, "--device", "cuda", rigged=False) as server:
        total = planned(server, "total +N MiB")
        send_at_once(server, 4, 4096, 4)
        send_at_once(server, 128, 40, 20)
    print(f"8-bit activations: peak {peak[0]:.0f}, plan {total:.0f} MiB")
    assert total - 256 <= peak[0] <= total


def test_the_pools_of_a_model_with_windows_stay_within_the_plan(build, tmp_path):
    model = model_arguments(build, tmp_path, GEMMA_3_27B, "q4f16_1", context_window_size=32768)
    with growth() as peak, Server(model, "--device", "cuda", rigged=False) as server:
        total, whole = planned(server, "total +N MiB"), int(planned(server, "holds N of that length"))
        send_at_once(server, 12, 8000, 20)  # more tokens than the window's pool has
        send_at_once(server, 128, 40, 20)
        assert planned(server, "window 1024 +[\\d,.]+ MiB +N tokens") < 12 * 8000 and whole >= 9
    print(f"windows: peak {peak[0]:.0f}, plan {total:.0f} MiB")
    assert total - 256 <= peak[0] <= total


@pytest.mark.parametrize(
    ("shape", "scheme"), [("qwen3-30b-a3b", "q4f16_1"), ("gpt-oss-20b", None), ("glm-4.7-flash", "q4f16_1")]
)
def test_experts_stay_within_the_plan_however_they_are_chosen(build, tmp_path, shape, scheme):
    model = model_arguments(build, tmp_path, SHAPES[shape], scheme)
    with growth() as peak, Server(model, "--device", "cuda", rigged=False) as server:
        total = planned(server, "total +N MiB")
        send_at_once(server, 4, 4096, 4)
        send_at_once(server, 128, 40, 20)
        same = server.complete([7] * 4096, max_tokens=2, ignore_eos=True)  # all its tokens choose the same experts
        assert same.usage.completion_tokens == 2
    print(f"{shape}: peak {peak[0]:.0f}, plan {total:.0f} MiB")
    assert total - 256 <= peak[0] <= total + 256


def test_the_states_of_a_hybrid_stay_within_the_plan(build, tmp_path):
    model = model_arguments(build, tmp_path, QWEN3_5_27B, "q4f16_1")
    with growth() as peak, Server(model, "--device", "cuda", "--speculative-mode", "ngram", rigged=False) as server:
        total, seq_indices = planned(server, "total +N MiB"), int(planned(server, "max_num_sequence N, "))
        send_at_once(server, 4, 4096, 20)
        send_at_once(server, seq_indices, 40, 20)
    print(f"hybrid: peak {peak[0]:.0f}, plan {total:.0f} MiB")
    assert total - 256 <= peak[0] <= total


def test_twenty_billion_weights_in_float32_serve_on_two_ranks_of_24_gb(build, tmp_path):
    model = model_arguments(
        build, tmp_path, TWENTY_BILLION, "q4f32_1", tensor_parallel_shards=2, prefill_chunk_size=512
    )
    overrides = "tensor_parallel_shards=2;prefill_chunk_size=512;gpu_memory_utilization=0.95;max_num_sequence=32"
    flags = ["--device", "cuda:0,0", "--device-memory", "24250MiB", "--overrides", overrides]
    with growth() as peak, Server(model, *flags, rigged=False) as server:
        assert planned(server, "tokens at N bytes") == 196_608
        total = planned(server, "total +N MiB")
        send_at_once(server, 32, 20, 3)
    print(f"two ranks: peak {peak[0]:.0f}, plan 2 x {total:.0f} MiB")
    # The ranks allocate alike, so each has half.
    assert total - 256 <= peak[0] / 2 <= 0.95 * 24250


@pytest.mark.parametrize(("mode", "shards"), [("small_draft", 1), ("ngram", 2)])
def test_speculation_stays_within_the_plan(build, tmp_path, mode, shards):
    """A draft has a library of its own, and trees have more graphs, for each of which NCCL keeps memory."""
    flags = ["--device", "cuda:" + ",".join("0" * shards), "--speculative-mode", mode]
    flags += ["--overrides", "gpu_memory_utilization=0.5;spec_draft_length=7;max_num_sequence=32"]
    if mode == "small_draft":
        with contextlib.suppress(pytest.skip.Exception):  # --compile-for stops a test at its first library
            shape = LLAMA_3_8B | {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192}
            draft, _, library, *_ = model_arguments(build, tmp_path / "draft", shape, "q4f16_1")
            flags += ["--additional-models", f"{draft},{library}"]
    model = model_arguments(build, tmp_path, LLAMA_3_8B, "q4f16_1", tensor_parallel_shards=shards)
    with growth() as peak, Server(model, *flags, rigged=False) as server:
        total = planned(server, "total +N MiB")
        send_at_once(server, 1, 2048, 3)
        send_at_once(server, 4, 20, 4)
    print(f"{mode} on {shards}: peak {peak[0] / shards:.0f}, plan {total:.0f} MiB")
    assert total - 256 <= peak[0] / shards <= total
