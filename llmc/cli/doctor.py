"""`llmc doctor`"""

import ctypes
import importlib.metadata
import importlib.util
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import click

from llmc.errors import LlmcError

NCCL_SHARED_MEMORY = 1 << 30  # comfortable for eight ranks; a container's default is 64 MiB


class Finding(NamedTuple):
    name: str
    state: str
    remedy: str = ""  # if something is lacking


def _processor() -> Iterator[Finding]:
    from llmc.runtime.system.resources import available_host_memory, usable_cores
    from llmc.targets import cpu_archs

    arch = cpu_archs()[0]
    slow = "Without AVX2 the CPU kernels are several times slower. In a virtual machine, pass the host's CPU through."
    state = f"{arch}, {usable_cores()} cores, {available_host_memory() / 2**30:.1f} GiB available"
    yield Finding("Processor", state, slow if arch == "generic" else "")


def _packages() -> Iterator[Finding]:
    tvm = importlib.util.find_spec("tvm")
    if not (tvm and tvm.origin):
        yield Finding("TVM", "not found", "Run `pip install apache-tvm`.")
    elif (Path(tvm.origin).parent / "lib/libtvm_compiler.so").exists():
        yield Finding("TVM", importlib.metadata.version("apache-tvm"))
    else:
        state = f"{importlib.metadata.version('apache-tvm')}, runtime only"
        yield Finding("TVM", state, "This host can serve with --model-lib. To compile, reinstall apache-tvm.")
    if importlib.util.find_spec("torch"):
        yield Finding("torch", importlib.metadata.version("torch"))
    else:
        yield Finding("torch", "not found", "Serving does not need it. To convert weights, `pip install torch`.")


def _compilers() -> Iterator[Finding]:
    from llmc.compiler.kernels import cuda, tools

    def tool(name: str, find: Callable[[], str]) -> Finding:
        try:
            version = re.search(r"\d+\.\d+\.\d+", tools.run_tool([path := find(), "--version"]))
        except LlmcError as error:
            state, _, remedy = str(error).partition(". ")
            return Finding(name, state, remedy or "Reinstall it.")
        return Finding(name, f"{path} {version[0] if version else ''}")

    yield tool("C++ compiler", tools.cxx)
    yield tool("nvcc", cuda.nvcc)


def _open(*names: str) -> ctypes.CDLL | None:
    for name in names:
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    return None


def _driver() -> Iterator[Finding]:
    from llmc.targets import OLDEST_SM, cuda_gpus, sm_number

    version = ctypes.c_int()
    if not (driver := _open("libcuda.so.1")) or driver.cuDriverGetVersion(ctypes.byref(version)):
        yield Finding("NVIDIA driver", "not found", "To use a GPU, install it. In Docker, add --gpus all.")
    else:
        newer = "Libraries from nvcc 13 need driver 580 or newer. Update it, or compile with CUDA 12."
        state = f"for CUDA {version.value // 1000}.{version.value % 1000 // 10}"
        yield Finding("NVIDIA driver", state, newer if version.value < 13000 else "")
    if not cuda_gpus():
        yield Finding("GPUs", "none", "Models run on the CPU. If there is a GPU, check CUDA_VISIBLE_DEVICES.")
    for number, gpu in enumerate(cuda_gpus()):
        old = f"llmc needs sm_{OLDEST_SM} or newer. Use --device cpu." if sm_number(gpu.arch) < OLDEST_SM else ""
        yield Finding(f"cuda:{number}", f"{gpu.arch}, {gpu.memory >> 20:,} MiB", old)


def _gpu_libraries() -> Iterator[Finding]:
    from llmc.runtime.system.native import preload_nvidia

    preload_nvidia("cublas")
    preload_nvidia("nccl")
    major, minor, code = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if cublas := _open("libcublas.so.13", "libcublas.so.12"):
        cublas.cublasGetProperty(0, ctypes.byref(major))
        cublas.cublasGetProperty(1, ctypes.byref(minor))
        yield Finding("cuBLAS", f"{major.value}.{minor.value}")
    else:
        use = "On a GPU it speeds up long prompts, unless that is Hopper and the model is quantized"
        yield Finding("cuBLAS", "not found", f"{use}: `pip install nvidia-cublas`.")
    if nccl := _open("libnccl.so.2"):
        nccl.ncclGetVersion(ctypes.byref(code))
        yield Finding("NCCL", f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}")
    else:
        yield Finding("NCCL", "not found", "Shards on GPUs need it: `pip install nvidia-nccl-cu13`.")


def _folders() -> Iterator[Finding]:
    from llmc.files import cache_home, nearest_existing

    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    small = "Shards on GPUs may need more. In Docker, add --shm-size=1g; or set NCCL_SHM_DISABLE=1."
    yield Finding("/dev/shm", f"{free >> 20:,} MiB free", small if free < NCCL_SHARED_MEMORY else "")
    home = cache_home().absolute()
    existing = nearest_existing(home)
    if existing.is_dir() and os.access(existing, os.W_OK):
        yield Finding("Cache", f"{home}, {shutil.disk_usage(existing).free / 1e9:.1f} GB free")
    else:
        yield Finding("Cache", f"{home} cannot be written", "Set LLMC_HOME to a folder that you can write.")


@click.command("doctor", short_help="Report what this host has and lacks for llmc.")
def command() -> None:
    """Report the instruction set, compilers, driver, GPUs, libraries and folders, with a remedy for each lack.

    \b
    Example:
      llmc doctor
    """
    for check in (_processor, _packages, _compilers, _driver, _gpu_libraries, _folders):
        for name, state, remedy in check():
            click.echo(f"{'!' if remedy else ' '} {name:15}{state}" + (f"\n{'':17}{remedy}" if remedy else ""))
