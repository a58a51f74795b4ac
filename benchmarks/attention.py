"""Times the CUDA attention kernels alone, at real models' head shapes, with a 16-bit cache and an FP8 one.

python -m benchmarks.attention [--models ...] [--dtype float16] [--compile-for ARCH]

Each case is one layer, replayed as a CUDA graph over enough caches that L2 holds none of them.
"""

import argparse
import math
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import tvm_ffi

from llmc.abi import PAGE_TOKENS
from llmc.compiler.kernels import build, cuda
from llmc.compiler.kernels.signatures import ATTENTION, OPTIONAL
from llmc.compiler.kernels.sizes import AttentionSize, HeadShape
from llmc.metadata import FP8, ITEM_BYTES, round_up
from llmc.targets import choose_target

POOL_BYTES, CACHE_BYTES = 6 << 30, 256 << 20
ROUNDS = 5


class Model(NamedTuple):
    shape: HeadShape
    heads: int
    kv_heads: int
    window: int = 0
    normed: bool = False


MODELS = {
    "llama-3-8b": Model(HeadShape(128), 32, 8),
    "llama-3-8b-one-of-8-ranks": Model(HeadShape(128), 4, 1),
    "gemma-4-31b-sliding": Model(HeadShape(256), 32, 16, window=1024, normed=True),
    "gemma-4-31b-full": Model(HeadShape(512), 32, 4, normed=True),
    "glm-4.7-flash": Model(HeadShape(576, latent_dim=512), 20, 1),
    "deepseek-v3": Model(HeadShape(576, latent_dim=512), 128, 1),
}
# Sequences, new tokens of each, and their length with those.
STEPS = ((1, 1, 512), (1, 1, 8192), (1, 1, 65536), (32, 1, 8192), (1, 64, 512), (1, 64, 32768), (1, 2048, 8192))


class Bench:
    def __init__(self, library: Path, dtype: str) -> None:
        self.module, self.dtype, self.used = tvm_ffi.load_module(str(library)), dtype, 0
        self.call("open", 0, 1)
        self.pool = self.call("allocate", POOL_BYTES, False)

    def call(self, name: str, *arguments: Any) -> Any:
        return self.module.get_function(f"llmc_{name}")(*arguments)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        start, self.used = self.used, self.used + round_up(math.prod(shape) * ITEM_BYTES[dtype], 256)
        return self.call("view", self.pool, start, tvm_ffi.Shape(shape), tvm_ffi.dtype(dtype))

    def put(self, values: Any, dtype: str, shape: tuple[int, ...] | None = None) -> Any:
        """With `shape`, the values are repeated to fill it."""
        array = np.ascontiguousarray(values, getattr(ml_dtypes, dtype, dtype))
        start, tensor = self.used, self.empty(shape or array.shape, dtype)
        source, filled = tvm_ffi.from_dlpack(array.reshape(-1).view(np.uint8)), 0
        while left := math.prod(shape or array.shape) * array.itemsize - filled:
            count = min(left, filled or array.nbytes)
            rest = self.call("view", self.pool, start + filled, tvm_ffi.Shape([count]), tvm_ffi.dtype("uint8"))
            self.call("copy", tensor if filled else source, rest, count)
            filled += count
        return tensor

    def seconds(self, model: Model, sequences: int, count: int, length: int) -> float:
        self.used, shape, random = 0, model.shape, np.random.default_rng(0)
        if model.window:  # the pages behind it are never read
            length = min(length, round_up(model.window + count, PAGE_TOKENS))
        noise, tokens, cache_dtype = random.normal(size=1 << 16), sequences * count, FP8 if shape.fp8 else self.dtype
        tables = random.permutation(sequences * length // PAGE_TOKENS).reshape(sequences, -1)
        layer_shape = (tables.size, *shape.page_shape(model.kv_heads))
        layers = min(32, max(2, CACHE_BYTES // math.prod(layer_shape)))
        calls = round_up(16 if count < 1024 else 4, layers)  # enough to hide the graph's launch
        indices = np.arange(length - count, length)
        batch = {
            "positions": np.tile(indices, sequences),
            "slots": (tables[:, indices // PAGE_TOKENS] * PAGE_TOKENS + indices % PAGE_TOKENS).ravel(),
            "tree_masks": np.zeros((tokens, 2)),
            "sequence": [(number * count, count, length, number * tables.shape[1]) for number in range(sequences)],
            "pages": tables.ravel(),
        }
        norm = {"weight": self.put(np.full(shape.head_dim, 1.0), "float32"), "eps": 1e-6}
        size = AttentionSize(tokens, sequences, model.heads, model.kv_heads, shape.cached_dim, length)
        arguments = {
            "qkv": self.put(noise, self.dtype, (tokens, model.heads + 2 * model.kv_heads, shape.head_dim)),
            "kv_source": "keys" if shape.latent_dim else "projected",
            "heads": model.heads,
            **shape._asdict(),
            "query_norm": norm if model.normed else None,
            "key_norm": norm if model.normed or shape.latent_dim else None,
            "value_norm": model.normed,
            "rope": self.put([0.5**0.5], "float32", (tokens, 2, (shape.head_dim - shape.latent_dim) // 2)),
            "batch": {name: self.put(values, "int32") for name, values in batch.items()},
            "cache": self.put(noise, cache_dtype, (layers, *layer_shape)),
            "scale": shape.head_dim**-0.5,
            "window": model.window,
            "scratch": self.empty((cuda.attention_scratch(size, self.dtype),), "uint8"),
        }
        out = self.empty((tokens, model.heads, shape.head_dim), self.dtype)

        def attend() -> None:
            for call in range(calls):
                bound = ATTENTION.bind(arguments | {"layer": call % layers})
                self.call("attention", *(value for _, value in bound), out)

        attend()  # a graph cannot load kernels
        self.call("begin_graph")
        attend()
        graph, times = self.call("end_graph"), []
        for _ in range(ROUNDS):
            start = time.perf_counter()
            self.call("run_graph", graph)
            self.call("record", 0)
            self.call("wait", 0)
            times.append(time.perf_counter() - start)
        return float(np.median(times)) / calls


def rate(model: Model, sequences: int, count: int, length: int, seconds: float) -> str:
    """Of the cache's bytes in decoding, and of the products that the mask leaves otherwise."""
    shape, seen = model.shape, np.minimum(np.arange(length - count, length) + 1, model.window or length).sum()
    if count == 1:
        token_bytes = math.prod(shape.page_shape(model.kv_heads)) // PAGE_TOKENS * (1 if shape.fp8 else 2)
        return f"{sequences * seen * token_bytes / seconds / 1e9:,.0f} GB/s"
    flops = 2 * sequences * seen * model.heads * (shape.head_dim + (shape.latent_dim or shape.head_dim))
    return f"{flops / seconds / 1e12:,.0f} TFLOPS"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--dtype", choices=("float16", "bfloat16"), default="float16")
    parser.add_argument("--compile-for", metavar="ARCH", help="only compile the kernels, into llmc's cache")
    options = parser.parse_args()
    pairs = {
        name: [MODELS[name]._replace(shape=MODELS[name].shape._replace(fp8=fp8)) for fp8 in (False, True)]
        for name in options.models
    }
    with tempfile.TemporaryDirectory() as folder:
        target, library = choose_target("cuda", options.compile_for), Path(folder, "kernels.so")
        shapes, unused = {model.shape for pair in pairs.values() for model in pair}, (op.symbol for op in OPTIONAL)
        store = build.ObjectStore(target, Path(folder))
        build.link(target, build.build_objects(target, options.dtype, shapes, store, tuple(unused)), library)
        if options.compile_for:
            return
        bench = Bench(library, options.dtype)
    print("| Model | Sequences | New tokens | Length | 16 bits, µs | Its rate | FP8, µs | Its rate | Ratio |")
    print("|---" * 9 + "|")
    for name, pair in pairs.items():
        for step in STEPS:
            times = [bench.seconds(model, *step) for model in pair]
            cells = [f"{t * 1e6:,.1f} | {rate(model, *step, t)}" for model, t in zip(pair, times, strict=True)]
            print("|", " | ".join(map(str, (name, *step, *cells))), f"| {times[0] / times[1]:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
