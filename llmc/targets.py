"""The devices and instruction sets that a library can be built for, and which of them this host has."""

import ctypes
import difflib
import functools
import platform
import re
from pathlib import Path
from typing import Literal, NamedTuple

from llmc.errors import LlmcError
from llmc.files import Frozen

_V3 = ("avx2", "fma", "f16c", "bmi1", "bmi2", "movbe", "abm")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
# What each needs, as /proc/cpuinfo spells it. The fastest comes first.
CPU_ARCHS = {"x86-64-v4-vnni": (*_V4, "avx512_vnni"), "x86-64-v4": _V4, "x86-64-v3": _V3, "generic": ()}
_CPU_ALIASES = {"x86-64-v2": "generic", "x86-64": "generic"}  # the best kernels that fit
OLDEST_SM = 75


class Target(Frozen):
    device: Literal["cpu", "cuda"]
    arch: str
    machine: str  # the host processor's family, such as x86_64


class Gpu(NamedTuple):
    arch: str
    memory: int  # bytes


@functools.cache
def cpu_features() -> frozenset[str]:
    found = re.search(r"^flags\s*:(.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return frozenset(found[1].split() if found else ())


def cpu_archs() -> list[str]:
    """The instruction sets that this host runs, the fastest first."""
    return [arch for arch, needs in CPU_ARCHS.items() if cpu_features().issuperset(needs)]


@functools.cache
def cuda_gpus() -> tuple[Gpu, ...]:
    """The visible GPUs. Asks the driver, without making a context."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ()
    count, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    gpus, memory = [], ctypes.c_size_t()
    for gpu in range(count.value):
        driver.cuDeviceGetAttribute(ctypes.byref(major), 75, gpu)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
        driver.cuDeviceGetAttribute(ctypes.byref(minor), 76, gpu)
        driver.cuDeviceTotalMem_v2(ctypes.byref(memory), gpu)
        gpus.append(Gpu(f"sm_{major.value}{minor.value}", memory.value))
    return tuple(gpus)


def sm_number(arch: str) -> int:
    return int(arch.removeprefix("sm_"))


def parse_device(text: str) -> tuple[str, tuple[int, ...]]:
    """`cuda:0,1` is ("cuda", (0, 1))."""
    match = re.fullmatch(r"(auto|cpu|cuda)(?::(\d+(?:,\d+)*))?", text.replace(" ", ""))
    if not match:
        raise LlmcError(f"unknown device {text!r}. Use auto, cpu, cuda, or cards by number, such as cuda:0,1.")
    return match[1], tuple(map(int, match[2].split(","))) if match[2] and match[1] == "cuda" else ()


def choose_target(device: str = "auto", arch: str | None = None) -> Target:
    """Fill in what the user left open from what this host has."""
    kind, gpus = parse_device(device)
    if kind == "auto":
        kind = "cuda" if (arch.startswith("sm") if arch else cuda_gpus()) else "cpu"
    if kind == "cpu":
        return Target(device="cpu", arch=_cpu_arch(arch), machine=platform.machine())
    return Target(device="cuda", arch=_cuda_arch(arch, gpus[0] if gpus else 0), machine=platform.machine())


def _cpu_arch(arch: str | None) -> str:
    if arch in (None, "native"):
        return cpu_archs()[0]
    names = [*CPU_ARCHS, *_CPU_ALIASES] if platform.machine() == "x86_64" else ["generic"]
    if arch not in names:
        near = difflib.get_close_matches(arch, names, 1)
        raise LlmcError(f"unknown CPU --arch {arch!r}. " + (f"Try {near[0]}." if near else f"Use {', '.join(names)}."))
    return _CPU_ALIASES.get(arch, arch)


def _cuda_arch(arch: str | None, gpu: int) -> str:
    if arch is None or arch == "native":
        if gpu >= len(cuda_gpus()):
            raise LlmcError(
                f"CUDA device {gpu} was not found. Use --device cpu, or `llmc compile --device cuda --arch sm_90` "
                "to build for a GPU on another host."
            )
        arch = cuda_gpus()[gpu].arch
    if not (match := re.fullmatch(r"sm_?(\d{2,3})a?", arch)):
        raise LlmcError(f"unknown CUDA --arch {arch!r}. Give the card's compute capability, such as sm_80 or sm_90.")
    if int(match[1]) < OLDEST_SM:
        raise LlmcError(f"{arch} is too old: llmc needs sm_{OLDEST_SM} (Turing) or newer. Use --device cpu.")
    return f"sm_{match[1]}"
