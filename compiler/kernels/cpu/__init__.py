"""The CPU back end: how its sources are compiled, and the scratch memory that its kernels take."""

from llmc.compiler.kernels.sizes import AttentionSize, ExpertsSize, LinearSize, SampleSize

ARCH_FLAGS = {
    "x86-64-v4-vnni": ["-march=x86-64-v4", "-mprfchw", "-mavx512vnni"],
    "x86-64-v4": ["-march=x86-64-v4", "-mprfchw"],
    "x86-64-v3": ["-march=x86-64-v3"],
    "generic": [],
}
WITHOUT_DTYPE = ("collectives", "device", "gather_rows", "pool")  # sources that are compiled once for all dtypes
ALIGNMENT = 256  # of each piece of scratch
SEGMENT_KEYS = 128
SPLIT_TOKENS = 4  # how many tokens at the full context can have their attention split by segment


def compile_command(arch: str, dtype: str, host: list[str]) -> list[str]:
    # Were the compiler free to fuse products and sums, tiles of different sizes could round differently.
    return [*host, "-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-math-errno", *ARCH_FLAGS[arch]]


def link_flags() -> list[str]:
    return ["-Wl,-z,nodelete"]  # the pool's threads outlive a module that is dropped


def activation_dtype(dtype: str) -> str:
    return "float32"


def linear_scratch(size: LinearSize, dtype: str) -> int:
    block_bytes = 80 if size.bits else 256  # 64 inputs as int8 with scales and offsets, or as floats
    return size.tokens * (size.columns // 64) * block_bytes + ALIGNMENT


def experts_scratch(size: ExpertsSize, dtype: str) -> int:
    return 0


def attention_scratch(size: AttentionSize, dtype: str) -> int:
    """Queries and the list of work are needed. The kernel splits long contexts as far as the rest allows."""
    needed = size.tokens * (size.heads * size.cached_dim * 4 + 64) + 2 * ALIGNMENT
    partials = size.heads * -(-size.context // SEGMENT_KEYS) * (size.cached_dim * 4 + 64)
    return needed + min(size.tokens, SPLIT_TOKENS) * (partials + ALIGNMENT)


def sample_scratch(size: SampleSize) -> int:
    return size.rows * size.stride * 4 + ALIGNMENT
