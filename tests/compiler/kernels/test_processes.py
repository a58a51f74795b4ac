"""The CPU's threads, and its collectives between processes."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from llmc.compiler.kernels.signatures import ALL_GATHER, ALL_REDUCE, EMBED, GATHER_ROWS
from llmc.targets import cpu_archs
from tests.compiler.kernels.harness import THREADS, Build, Device, assert_same_bits, device_for, library_path
from tests.compiler.kernels.matrices import random_matrix

BUILD = Build(cpu_archs()[0], "float16")


def terms(rank: int, shape: tuple[int, int]) -> np.ndarray:
    return np.random.default_rng([rank, *shape]).normal(size=shape).astype(np.float32)


def exchange(device: Device, rank: int, ranks: int) -> None:
    for shape in [(1, 4), (3, 576), (7, 10004), (1, 100000)] + [(2, 8)] * 200:
        parts = [terms(peer, shape) for peer in range(ranks)]
        total, gathered = device.empty(shape, np.float32), device.empty((shape[0], ranks, shape[1]), np.float32)
        device.run(ALL_REDUCE, total, x=parts[rank], scratch=device.empty((256,), np.uint8))
        device.run(ALL_GATHER, gathered, x=parts[rank], row_bytes=4 * shape[1], scratch=device.empty((256,), np.uint8))
        assert_same_bits(device.get(total), sum(parts[1:], parts[0]))
        assert_same_bits(device.get(gathered), np.stack(parts, 1))


def look_up_in_shards(device: Device, rank: int, ranks: int) -> None:
    """Each rank holds 32 rows of a table, and the residual enters the sum once."""
    tables = [random_matrix(device, np.random.default_rng(peer), "q8", 32, 64) for peer in range(ranks)]
    vocab = 32 * ranks - 5
    ids, residual = np.arange(vocab, dtype=np.int32), terms(0, (vocab, 64))
    part, total = device.empty(residual.shape, np.float32), device.empty(residual.shape, np.float32)
    device.run(
        EMBED, part, ids=ids, last_tokens=ids, table=tables[rank].arguments, vocab=vocab, residual=residual, summed=True
    )
    device.run(ALL_REDUCE, total, x=part, residual=residual, scratch=device.empty((256,), np.uint8))
    expected = np.concatenate([table.weights for table in tables])[:vocab] + residual
    np.testing.assert_allclose(device.get(total), expected, atol=1e-6)


def be_rank(path: str, address: str, rank: int, ranks: int, absent: int) -> None:
    device = Device(BUILD, Path(path), threads=1)
    device.connect(address, rank, ranks)
    if rank == absent:
        print("connected", flush=True)
        sys.stdin.read()
    exchange(device, rank, ranks)
    look_up_in_shards(device, rank, ranks)


@contextmanager
def started(address: object, ranks: int, absent: int = -1) -> Iterator[list["subprocess.Popen[str]"]]:
    """The `absent` rank connects, and then waits for its input to close."""
    program = f"import sys; sys.modules['torch'] = None; from {__name__} import be_rank"  # torch is slow to load
    calls = [f"be_rank{(str(library_path(BUILD)), str(address), rank, ranks, absent)}" for rank in range(ranks)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    root = Path(__file__).parents[3]
    group = [
        subprocess.Popen([sys.executable, "-c", f"{program}; {call}"], cwd=root, text=True, **pipes) for call in calls
    ]
    try:
        yield group
    finally:
        for process in group:
            process.kill()
            process.wait()


def states(process: int | str, name: str = "") -> list[str]:
    """The scheduler's state of each thread with this name: S while it sleeps."""
    lines = [path.read_text() for path in Path(f"/proc/{process}/task").glob("*/stat")]
    return [line.rpartition(") ")[2][0] for line in lines if name in line]


def falls_asleep(process: int | str, name: str = "") -> bool:
    for _ in range(3000):
        if set(states(process, name)) == {"S"}:
            return True
        time.sleep(0.01)
    return False


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_every_rank_gets_the_same_bits(ranks: int, tmp_path: Path) -> None:
    (tmp_path / "shared").touch()
    with started(tmp_path / "shared", ranks) as group:
        for process in group:
            assert (process.communicate()[1], process.returncode) == ("", 0)


def test_waiting_ranks_sleep_and_name_a_dead_one() -> None:
    with started(device_for(BUILD).new_address(), 3, absent=1) as group:
        assert group[1].stdout and group[1].stdout.readline() == "connected\n"
        assert falls_asleep(group[0].pid) and falls_asleep(group[2].pid)
        group[1].kill()
        for process in (group[0], group[2]):
            assert "rank 1 has died" in process.communicate()[1]


def test_collectives_need_a_connection(tmp_path: Path) -> None:
    device = device_for(BUILD)
    with pytest.raises(RuntimeError, match=r"cannot open .*missing"):
        device.connect(str(tmp_path / "missing"), 0, 2)
    with pytest.raises(RuntimeError, match="before the ranks were connected"):
        exchange(device, 0, 1)


@pytest.mark.parametrize("threads", [2, 70, THREADS])
def test_the_pool_does_each_item_and_then_sleeps(threads: int) -> None:
    device, rng = device_for(BUILD), np.random.default_rng(0)
    device.open(0, 1)
    others = len(states(os.getpid(), "llmc-kernels"))
    device.open(0, threads)
    assert len(states(os.getpid(), "llmc-kernels")) == others + threads - 1
    x = terms(0, (100, 8))
    for count in rng.integers(1, 5000, 300):
        rows, out = rng.integers(0, 100, count, np.int32), device.empty((int(count), 8), np.float32)
        device.run(GATHER_ROWS, out, x=x, words=8, rows=rows)
        assert_same_bits(device.get(out), x[rows])
    assert falls_asleep(os.getpid(), "llmc-kernels")
