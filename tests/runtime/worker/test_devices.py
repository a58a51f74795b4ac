"""How a rank names and measures its GPU, which is stood in for."""

import subprocess

import pytest

from llmc.runtime.worker import identity, memory
from llmc.targets import Gpu, cuda_gpus

GIB = 1 << 30


def name_in_container(monkeypatch, uuids, gpu, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(identity, "cuda_gpus", lambda: [Gpu("sm_90", 0, uuid) for uuid in uuids])
    return identity.device_name(gpu)


def test_gpus_are_told_apart_by_uuid_and_not_by_number(monkeypatch):
    first = name_in_container(monkeypatch, ["aa"], 0, "0")
    assert name_in_container(monkeypatch, ["bb"], 0, "0") != first
    assert name_in_container(monkeypatch, ["bb", "aa"], 1, "0,1") == first


@pytest.mark.parametrize(("integrated", "free"), [(True, 100), (False, 2)])
def test_a_page_cache_counts_as_free_on_a_gpu_that_shares_the_hosts_memory(monkeypatch, integrated, free):
    monkeypatch.setattr(memory, "available_host_memory", lambda: 100 * GIB)
    share = memory.of_gpu(2 * GIB, 120 * GIB, integrated, sharers=1, estimated_overhead=GIB)
    assert (share.total, share.free - share.overhead) == (120 * GIB, free * GIB)


@pytest.mark.gpu
def test_the_uuid_is_the_one_that_nvidia_smi_lists():
    listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=True).stdout
    assert len(cuda_gpus()[0].uuid) == 32 and cuda_gpus()[0].uuid in listed.replace("-", "")
