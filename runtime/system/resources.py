"""How much memory, and how many cores, a rank may count on."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from llmc.errors import LlmcError

MIB = 1 << 20
_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}
_CGROUPS = Path("/sys/fs/cgroup")


class DeviceMemory(NamedTuple):
    """One rank's share of its device, in bytes."""

    total: int
    free: int  # before the rank started
    overhead: int  # what the rank took by starting: a process, or a CUDA context with its libraries
    measured: bool  # whether `overhead` is more than an estimate


def parse_size(text: str) -> int:
    """Bytes, from the likes of 24250MiB, 24GB or 80G. A bare letter is binary, as in `docker --memory`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt])(i?b)?", text.strip().lower())
    size = float(match[1]) * (1000 if match[3] == "b" else 1024) ** _UNITS[match[2]] if match else 0
    if not 1 <= size < 2**63:
        raise LlmcError(f"cannot read the size {text!r}. Give a number and a unit, such as 24250MiB or 24GB.")
    return int(size)


def _own_cgroups(controller: str) -> Iterator[Path]:
    """This process's control groups and their ancestors, in either version's layout."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                relative = Path(name.lstrip("/"))
                yield from (_CGROUPS / controllers / folder for folder in (relative, *relative.parents))


def _field(path: Path, name: str) -> int:
    found = re.search(rf"^{name}:?\s+(\d+)", path.read_text(), re.MULTILINE)
    return int(found[1]) if found else 0


def available_host_memory() -> int:
    """What can be had without swapping, within every cgroup limit."""
    available = _field(Path("/proc/meminfo"), "MemAvailable") * 1024
    layouts = (
        ("memory.max", "memory.current", ("active_file", "inactive_file")),
        ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
    )
    for group in _own_cgroups("memory"):
        for limit, usage, reclaimable in layouts:
            with contextlib.suppress(OSError, ValueError):  # the other version's files, or the limit "max"
                left = int((group / limit).read_text()) - int((group / usage).read_text())
                available = min(available, left + sum(_field(group / "memory.stat", name) for name in reclaimable))
    return max(available, 0)


def resident_bytes() -> int:
    return _field(Path("/proc/self/status"), "RssAnon") * 1024


def usable_cores() -> int:
    """The cores we may run on, counting hyperthreads once, within any cgroup quota. LLMC_THREADS overrides it."""
    if chosen := os.environ.get("LLMC_THREADS"):
        if not (chosen.isascii() and chosen.isdigit() and 0 < int(chosen) <= 1024):
            raise LlmcError(f"LLMC_THREADS must be a whole number from 1 to 1024, not {chosen!r}.")
        return int(chosen)
    allowed = os.sched_getaffinity(0)
    cores = len(allowed)
    with contextlib.suppress(OSError):
        siblings = {Path(f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list").read_text() for n in allowed}
        cores = max(len(siblings), min(cores, 4))  # with so few, the second hyperthread still adds bandwidth
    for group in _own_cgroups("cpu"):
        for names in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
                cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores
