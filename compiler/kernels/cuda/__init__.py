"""The CUDA back end: how its sources are compiled, and the scratch memory that its kernels take."""

import os
import shutil
import subprocess
from pathlib import Path

from llmc.abi import LORA_RANKS, LORA_TOKENS, MAX_LORA_SLOTS, MIN_INT8_TOKENS, lora_groups
from llmc.compiler.kernels.sizes import (
    AttentionSize,
    ExpertsSize,
    LinearSize,
    LoraSize,
    RecurrenceSize,
    SampleSize,
    int8_bytes,
)
from llmc.errors import LlmcError
from llmc.metadata import ITEM_BYTES
from llmc.targets import sm_number

WITHOUT_DTYPE = ("collectives", "device")  # sources that are compiled once for all dtypes

# These repeat constants of the sources, whose kernels refuse to run in too little.
_CUBLAS_WORKSPACE = 32 << 20
_MAX_GEMM_TOKENS = 256  # beyond this, a quantized matrix may be dequantized for cuBLAS
_MAX_SPLIT_BLOCKS = 512
_MAX_SPLIT_SUMS = 528 * 128 * 64
_MAX_SPLIT_TILES = 256
_MAX_RUNS = 128 * 8  # kMaxBlocks * kWarps of attention_decode_tma.cu
_CUT_JOB_BYTES = 32
_CHUNK_COEFFICIENTS = 40
_SLACK = 1024  # each piece is aligned


def nvcc() -> str:
    home = os.environ.get("CUDA_HOME")
    for name in [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]:
        if path := shutil.which(name):
            return path
    raise LlmcError("compiling for CUDA needs nvcc, which was not found. Install the CUDA toolkit, or set CUDA_HOME.")


def compile_command(arch: str, dtype: str, host: list[str]) -> list[str]:
    number = sm_number(arch)
    if dtype == "bfloat16" and number < 80:
        raise LlmcError(f"{arch} has no bfloat16. Convert with a float16 scheme, such as q4f16_1 or q0f16.")
    # `code=sm_` alone embeds the binary and no PTX, so the driver never compiles anything.
    features = f"{number}a" if number == 90 else number  # with Hopper's own instructions
    target = [f"-gencode=arch=compute_{features},code=sm_{features}", f"-DLLMC_ARCH={number}"]
    host_flags = ["-ccbin", host[0], "-Xcompiler=-fPIC,-fvisibility=hidden"]
    return [nvcc(), "-std=c++17", "-O3", "--expt-relaxed-constexpr", *target, *host_flags]


def link_flags() -> list[str]:
    """CUDA's runtime is linked in, so a GPU host needs only the driver."""
    # nvcc may be a link or a wrapper, so ask it where it lives.
    said = subprocess.run([nvcc(), "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True).stderr
    tops = [Path(line.removeprefix("#$ TOP=")) for line in said.splitlines() if line.startswith("#$ TOP=")]
    folders = [f"-L{top / name}" for top in tops for name in ("lib64", "lib")]
    return [*folders, "-lcudart_static", "-ldl", "-lrt", "-Wl,--exclude-libs,ALL"]


def activation_dtype(dtype: str) -> str:
    return dtype


def linear_scratch(size: LinearSize, dtype: str) -> int:
    item = ITEM_BYTES[dtype]
    partial_sums = _MAX_SPLIT_SUMS * 4
    if size.int8_copy:
        small_step = min(size.tokens, MIN_INT8_TOKENS - 1) * size.columns * item
        return max(small_step, int8_bytes(size.tokens, size.columns)) + partial_sums + _SLACK
    cublas = _CUBLAS_WORKSPACE + size.tokens * size.rows * (4 if size.float_out else item)
    if size.bits:
        cublas = cublas + size.rows * size.columns * item if size.tokens > _MAX_GEMM_TOKENS else 0
    return size.tokens * size.columns * item + max(partial_sums, cublas) + _SLACK


def head_linear_scratch(size: LinearSize, heads: int) -> int:
    return 0


def lora_scratch(size: LoraSize, dtype: str) -> int:
    blocks = max(lora_groups(size.tokens, MAX_LORA_SLOTS) * size.ranks // LORA_RANKS, _MAX_SPLIT_BLOCKS)
    per_token = (size.width + size.rows) * ITEM_BYTES[dtype] + 4
    return blocks * LORA_TOKENS * LORA_RANKS * 4 + size.tokens * per_token + _SLACK


def experts_scratch(size: ExpertsSize, dtype: str) -> int:
    pairs = size.tokens * size.top_k
    routing = size.experts * size.tokens * 4 + pairs * 8
    return routing + pairs * (size.inner + size.hidden) * ITEM_BYTES[dtype] + _SLACK


def attention_scratch(size: AttentionSize, dtype: str) -> int:
    """Partial results, of decoding or of prefill."""
    rows = max(_MAX_SPLIT_BLOCKS * 16, _MAX_SPLIT_TILES * (128 if size.cached_dim <= 256 else 64))
    if size.cached_dim <= 128:  # a run may leave 16 rows of the job that it starts in, and of the one that it ends in
        rows = max(rows, _MAX_RUNS * 2 * 16)
    return rows * (size.cached_dim + 4) * 4 + _MAX_RUNS * _CUT_JOB_BYTES + _SLACK


def recurrence_scratch(size: RecurrenceSize) -> int:
    return size.tokens * (size.conv_channels + size.heads * _CHUNK_COEFFICIENTS) * 4 + _SLACK


def sample_scratch(size: SampleSize) -> int:
    return 2 * size.rows * size.stride * 4 + _SLACK
