"""The sum over two ranks that share the GPU, through NCCL."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from llmc.compiler.kernels.signatures import ALL_REDUCE
from llmc.runtime.system.native import preload_nvidia
from tests.compiler.kernels import harness
from tests.compiler.kernels.harness import DTYPES, Build, Device, assert_same_bits, assert_within, precision

ROWS, WIDTH = (63, 64, 301), 4096  # the first is sent in float32


def terms(rows):
    """The ranks' terms reach beyond float16, and the residual would lose its last digits in 16 bits."""
    rng = np.random.default_rng(rows)
    sizes = np.where(np.arange(WIDTH) % 100, 1, 4e4)
    return (rng.normal(size=(3, rows, WIDTH)) * [[sizes], [sizes], [np.full(WIDTH, 1e3)]]).astype(np.float32)


def be_rank(build, path, rank, addresses):
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    preload_nvidia("nccl")
    device, sums = Device(build, path), []
    if rank == 0:
        addresses.put(address := str(device.new_address()))
    device.connect(addresses.get(timeout=60) if rank else address, rank, 2)
    for rows in ROWS:
        *own, residual = terms(rows)
        out, scratch = device.empty(residual.shape, np.float32), device.empty((2 * residual.size,), np.uint8)
        device.run(ALL_REDUCE, out, x=own[rank] + residual * (rank == 0), residual=residual, scratch=scratch)
        device.get(scratch)
        sums.append(device.get(out))
    return sums


@pytest.mark.parametrize("build", [Build("cuda", dtype).parameter() for dtype in ("float16", "bfloat16")])
def test_large_sums_round_the_terms_and_not_the_residual(build):
    context, path = multiprocessing.get_context("spawn"), harness.library_path(build)
    with context.Manager() as manager, ProcessPoolExecutor(2, context) as pool:
        addresses = manager.Queue()
        first, second = pool.map(be_rank, [build] * 2, [path] * 2, range(2), [addresses] * 2)
    for rows, ours, theirs in zip(ROWS, first, second, strict=True):
        assert_same_bits(ours, theirs)
        parts = terms(rows).astype(np.float64)
        rounding = precision(DTYPES[build.dtype]) * np.abs(parts[:2]).sum(0) * (rows > ROWS[0])
        assert_within(ours, parts.sum(0), rounding + 3e-7 * np.abs(parts).sum(0) + 1e-6, rows)
