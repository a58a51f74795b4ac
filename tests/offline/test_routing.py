"""Timings on random weights are fair only if those route evenly, and count only the experts that are read."""

import contextlib
import json

import pytest

from benchmarks import routing
from llmc.compiler.gen_config.config import gen_config
from llmc.metadata import read_metadata
from llmc.offline.routing import ROUTER_LOGITS
from llmc.runtime.deploy.deployment import prepare
from llmc.runtime.executor.executor import Executor
from llmc.targets import choose_target
from tests import tiny
from tests.commands import llmc
from tests.compiler.nn.test_experts import QWEN3

DEEP = tiny.SHAPE | {"model_type": "qwen3_moe", "num_hidden_layers": 12, "vocab_size": 8192}
DEEP |= {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 32, "norm_topk_prob": True}


@pytest.mark.parametrize("tied", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_random_weights_route_about_evenly(tmp_path, tied):
    from llmc.compiler.compile import compile_library

    (tmp_path / "config.json").write_text(json.dumps(DEEP | {"tie_word_embeddings": tied}))
    config, library = gen_config(str(tmp_path), tmp_path / "out", "q4f16_1"), tmp_path / "lib.so"
    compile_library(config, choose_target("cpu"), library, capture=ROUTER_LOGITS.format("*"))
    deployment = prepare(tmp_path / "out", model_lib=library, random_weights=True, overrides="max_num_sequence=16")
    with contextlib.closing(Executor(deployment)) as executor:
        one, sixteen = (routing.measure(executor, batch, shorten=16) for batch in (1, 16))
    assert sixteen["even"] == pytest.approx(41.2, abs=0.05) and sixteen["worst_layer"] > 0.95 * sixteen["even"]
    assert one["touched"] == 4 and one["new"] > 3.5


def test_bench_counts_the_experts_that_a_step_reads(build):
    built = build(model_type="qwen3_moe", **QWEN3)
    flags = "--device cpu --prompt-tokens 16 --new-tokens 4 --rounds 1 --batch-sizes 1,2 --json"
    results = json.loads(llmc(f"bench {built.folder} --model-lib {built.library} {flags}").stdout)["results"]
    sizes = {parameter.name: parameter.nbytes for parameter in read_metadata(built.library).parameters}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    others, cache = sum(sizes.values()) - experts - sizes["embed"], 18 * (2 * 2 * 2 * 32 * 4)
    # Of 8 experts a token takes 2, and the next token shares half of one with it on average.
    expected = [others + cache + experts * 2 / 8, others + 2 * cache + experts * 3.5 / 8]
    assert [result["bytes_per_step"] for result in results] == expected
