"""Libraries that do not suit this host's processor or GPUs, which are stood in for."""

import pytest

from llmc import targets
from llmc.config import ModelConfig
from llmc.errors import LlmcError
from llmc.metadata import read_metadata
from llmc.runtime.deploy import library_checks


def built_for(build, device, arch):
    return read_metadata(build().library).model_copy(update={"target": targets.choose_target(device, arch)})


def test_another_device_and_instruction_set_are_named_with_both_values(build, monkeypatch):
    built, metadata = build(), built_for(build, "cpu", "x86-64-v4-vnni")
    for module in (targets, library_checks):
        monkeypatch.setattr(module, "cpu_features", lambda: frozenset(targets.CPU_ARCHS["x86-64-v4"]))
    with pytest.raises(LlmcError, match=r'device "cpu" vs "cuda"; arch "x86-64-v4-vnni" vs "x86-64-v4".*avx512_vnni'):
        library_checks.check_library(built.library, metadata, ModelConfig.load(built.folder), {}, "cuda")


@pytest.mark.parametrize(
    ("present", "chosen", "shards", "result"),
    [
        (["sm_86"], (), 1, (0,)),
        (["sm_80", "sm_89", "sm_86"], (1,), 2, (1, 2)),
        (["sm_86"], (0, 0), 2, (0, 0)),
        ([], (), 1, 'device "cuda" vs "cpu"'),
        (["sm_80"], (), 1, 'arch "sm_86" vs "sm_80"'),
        (["sm_86", "sm_90"], (), 2, 'arch "sm_86" vs "sm_90"'),
        (["sm_86"], (), 2, "this host has 1"),
        (["sm_86"] * 3, (0, 1, 2), 2, "names 3 GPUs"),
    ],
)
def test_each_shard_gets_a_gpu_that_runs_the_library(build, monkeypatch, present, chosen, shards, result):
    monkeypatch.setattr(library_checks, "cuda_gpus", lambda: [targets.Gpu(arch, 0) for arch in present])
    arguments = build().library, built_for(build, "cuda", "sm_86"), chosen, shards
    if isinstance(result, str):
        with pytest.raises(LlmcError, match=result):
            library_checks.choose_gpus(*arguments)
    else:
        assert library_checks.choose_gpus(*arguments) == result
