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
_INTEGRATED, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 18, 75, 76  # of the driver's CU_DEVICE_ATTRIBUTE


class Target(Frozen):
    device: Literal["cpu", "cuda"]
    arch: str
    machine: str  # the host processor's family, such as x86_64


class Gpu(NamedTuple):
    arch: str
    memory: int  # bytes
    uuid: str = ""  # the same in every container, whatever number the GPU has there
    integrated: bool = False  # it shares the host's memory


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
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    return tuple(_read_gpu(driver, number) for number in range(count.value))


def _read_gpu(driver: ctypes.CDLL, number: int) -> Gpu:
    def attribute(code: int) -> int:
        driver.cuDeviceGetAttribute(ctypes.byref(value := ctypes.c_int()), code, number)
        return value.value

    memory, uuid = ctypes.c_size_t(), ctypes.create_string_buffer(16)
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory), number)
    driver.cuDeviceGetUuid_v2(uuid, number)  # a MIG instance has its own
    arch = f"sm_{attribute(_CAPABILITY_MAJOR)}{attribute(_CAPABILITY_MINOR)}"
    return Gpu(arch, memory.value, uuid.raw.hex(), bool(attribute(_INTEGRATED)))


def sm_number(arch: str) -> int:
    return int(arch.removeprefix("sm_"))


def parse_device(text: str) -> tuple[str, tuple[int, ...]]:
    """`cuda:0,1` is ("cuda", (0, 1))."""
    match = re.fullmatch(r"(auto|cpu|cuda)(?::(\d+(?:,\d+)*))?", text.replace(" ", ""))
    if not match:
        raise LlmcError(f"unknown device {text!r}. Use auto, cpu, cuda, or GPUs by number, such as cuda:0,1.")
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
        raise LlmcError(f"unknown CUDA --arch {arch!r}. Give the GPU's compute capability, such as sm_80 or sm_90.")
    if int(match[1]) < OLDEST_SM:
        raise LlmcError(f"{arch} is too old: llmc needs sm_{OLDEST_SM} (Turing) or newer. Use --device cpu.")
    return f"sm_{match[1]}"
