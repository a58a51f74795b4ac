"""The CPU back end: how its sources are compiled, and the scratch memory that its kernels take."""

from llmc.compiler.kernels.sizes import AttentionSize, ExpertsSize, LinearSize, LoraSize, RecurrenceSize, SampleSize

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


def _input_bytes(columns: int, bits: int, fp8: bool) -> int:
    return columns // 64 * (96 if bits and not fp8 else 256)  # 64 inputs as int8 with scales and offsets, or as floats


def linear_scratch(size: LinearSize, dtype: str) -> int:
    return size.tokens * _input_bytes(size.columns, size.bits, size.fp8) + ALIGNMENT


def head_linear_scratch(size: LinearSize, heads: int) -> int:
    return heads * linear_scratch(size, "float32")


def lora_scratch(size: LoraSize, dtype: str) -> int:
    return size.tokens * (size.width + size.ranks + size.rows) * 4 + 3 * ALIGNMENT


def experts_scratch(size: ExpertsSize, dtype: str) -> int:
    """Each pair of a token and an expert has two inputs and its places in four lists, whichever expert it is."""
    inputs = _input_bytes(size.hidden, size.up_bits, size.fp8) + _input_bytes(size.inner, size.down_bits, size.fp8)
    return size.tokens * size.top_k * (inputs + 48) + 6 * ALIGNMENT


def attention_scratch(size: AttentionSize, dtype: str) -> int:
    """Queries and the list of work are needed. The kernel splits long contexts as far as the rest allows."""
    needed = size.tokens * (size.heads * size.cached_dim * 4 + 64) + 2 * ALIGNMENT
    partials = size.heads * -(-size.context // SEGMENT_KEYS) * (size.cached_dim * 4 + 64)
    return needed + min(size.tokens, SPLIT_TOKENS) * (partials + ALIGNMENT)


def recurrence_scratch(size: RecurrenceSize) -> int:
    return 0


def sample_scratch(size: SampleSize) -> int:
    return size.rows * size.stride * 4 + ALIGNMENT
