"""Calls a back end's exports with numpy arrays, moving them only the way a worker does."""

import contextlib
import functools
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import pytest
import tvm_ffi

from llmc.compiler.kernels.arguments import Op
from llmc.compiler.kernels.build import ObjectStore, backend, build_objects, link
from llmc.compiler.kernels.sizes import Formats, HeadShape
from llmc.targets import choose_target, cpu_archs
from llmc.weight_format import MatrixFormat

DTYPES = {"float16": np.dtype("float16"), "bfloat16": np.dtype(ml_dtypes.bfloat16), "float32": np.dtype("float32")}
TOKEN_COUNTS = (1, 2, 8, 9, 16, 17, 33, 64, 65, 300, 600)
ARENA_BYTES = 1 << 30
GUARD_BYTES = 256
THREADS = 3
_FOLDER = tempfile.TemporaryDirectory(prefix="llmc-kernels-")


class Build(NamedTuple):
    arch: str  # a CPU instruction set, or "cuda" for this host's card
    dtype: str
    head_dim: int = 64
    formats: tuple[MatrixFormat, ...] = ()  # in place of the usual ones
    latent_dim: int = 0
    fp8: bool = False

    @property
    def head_shape(self) -> HeadShape:
        return HeadShape(self.head_dim, latent_dim=self.latent_dim, fp8=self.fp8)

    @property
    def name(self) -> str:
        options = [
            "-latent" * bool(self.latent_dim),
            "-fp8" * self.fp8,
            f"-{len(self.formats)}formats" * bool(self.formats),
        ]
        return f"{self.arch}-{self.dtype}-{self.head_dim}{''.join(options)}"

    def parameter(self) -> Any:
        """`make test` has every build for this host's best instruction set. Each of the others would take as long to
        compile, so it has their float16 with a usual and an odd head size, and `make soak` has the rest."""
        sampled = self.arch == cpu_archs()[0] or (self.dtype == "float16" and self.head_dim in (64, 80))
        marks = [pytest.mark.gpu] if self.arch == "cuda" else [] if sampled else [pytest.mark.soak]
        return pytest.param(self, id=self.name, marks=marks)


def builds(dtypes: tuple[str, ...] = tuple(DTYPES), gpu: bool = True) -> list[Any]:
    """Each instruction set that this host runs, and CUDA, in each dtype."""
    return [Build(arch, dtype).parameter() for arch in cpu_archs() + ["cuda"] * gpu for dtype in dtypes]


@functools.cache
def library_path(build: Build) -> Path:
    target = choose_target("cuda") if build.arch == "cuda" else choose_target("cpu", build.arch)
    path = Path(_FOLDER.name) / f"{build.name}.so"
    store, formats = ObjectStore(target, path.parent), Formats(build.formats, build.formats)
    objects = build_objects(target, build.dtype, [build.head_shape], store, formats=formats)
    link(target, objects, path)
    return path


class Array(NamedTuple):
    """An array on the device. Bytes of 0xFF follow it, which no kernel may change."""

    tensor: tvm_ffi.Tensor
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Device:
    """An open library. `device.pack(...)` calls `llmc_pack`, first uploading any numpy arguments."""

    def __init__(self, build: Build, path: Path | None = None, threads: int = THREADS) -> None:
        self.build = build
        self.is_cpu = build.arch != "cuda"
        self.module = tvm_ffi.load_module(str(path or library_path(build)))
        self.backend = backend(choose_target("cpu" if self.is_cpu else "cuda"))
        self.stored = DTYPES[build.dtype]
        self.act = DTYPES[self.backend.activation_dtype(build.dtype)]
        self.open(0, threads)
        self._arena = self.allocate(ARENA_BYTES, False)
        self._used = 0

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = self.module.get_function(f"llmc_{name}", query_imports=True)

        def argument(value: Any) -> Any:
            value = self.put(value) if isinstance(value, np.ndarray) else value
            return value.tensor if isinstance(value, Array) else value

        return lambda *arguments: function(*map(argument, arguments))

    def run(self, op: Op, out: Array, **values: Any) -> None:
        getattr(self, op.symbol)(*(value for _, value in op.bind(values)), out)

    def clear(self) -> "Device":
        """Forget every array."""
        self._used = 0
        return self

    @contextlib.contextmanager
    def temporaries(self) -> Iterator[None]:
        """Forget the arrays that are made inside."""
        used = self._used
        yield
        self._used = used

    def put(self, array: np.ndarray) -> Array:
        data = np.concatenate([np.frombuffer(array.tobytes(), np.uint8), np.full(GUARD_BYTES, 0xFF, np.uint8)])
        offset = self._used
        self._used += -(-data.size // 256) * 256
        self.copy(tvm_ffi.from_dlpack(data), self._view(offset, data.shape, data.dtype), data.size)
        return Array(self._view(offset, array.shape, array.dtype), offset, array.shape, array.dtype)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Filled with 0xFF, which is NaN in each float type and -1 in int32."""
        return self.put(
            np.full(int(np.prod(shape)) * np.dtype(dtype).itemsize, 0xFF, np.uint8).view(dtype).reshape(shape)
        )

    def get(self, array: Array) -> np.ndarray:
        size = int(np.prod(array.shape)) * array.dtype.itemsize
        data = np.empty(size + GUARD_BYTES, np.uint8)
        self.copy(self._view(array.offset, data.shape, data.dtype), tvm_ffi.from_dlpack(data), data.size)
        self.record(0)
        self.wait(0)
        assert (data[size:] == 0xFF).all(), "a kernel wrote beyond an array"
        return data[:size].view(array.dtype).reshape(array.shape)

    def _view(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tvm_ffi.Tensor:
        return self.view(self._arena, offset, tvm_ffi.Shape(shape), tvm_ffi.dtype(dtype.name))


_open_device = functools.cache(Device)


def device_for(build: Build) -> Device:
    return _open_device(build).clear()


def precision(dtype: np.dtype[Any]) -> float:
    """The relative error to allow a value of this type; float32's has room for long sums."""
    return max(float(ml_dtypes.finfo(dtype).eps), 2e-6)


def assert_within(actual: np.ndarray, expected: np.ndarray, allowed: np.ndarray | float, what: object = "") -> None:
    assert actual.shape == expected.shape
    wrong = ~(np.abs(actual.astype(np.float64) - expected) <= allowed)
    if wrong.any():
        at = tuple(map(int, np.argwhere(wrong)[0]))
        limit = np.broadcast_to(allowed, wrong.shape)[at]
        pytest.fail(
            f"{what}: {wrong.sum()} of {wrong.size} wrong; at {at}, {actual[at]} for {expected[at]} ± {limit:.2g}"
        )


def assert_same_bits(first: np.ndarray, second: np.ndarray) -> None:
    np.testing.assert_array_equal(first.view(f"u{first.itemsize}"), second.view(f"u{second.itemsize}"))


def normed(x: np.ndarray, weight: np.ndarray | None, bias: np.ndarray | None, eps: float) -> np.ndarray:
    """The reference RMS norm or, with a bias, layer norm."""
    x = x.astype(np.float64)
    if weight is None:
        return x
    if bias is not None:
        x = x - x.mean(-1, keepdims=True)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight + (0 if bias is None else bias)


def activate(x: np.ndarray, activation: str) -> np.ndarray:
    if activation == "relu2":
        return np.maximum(x, 0) ** 2
    if activation == "gelu":
        return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2
    if activation == "silu":
        return x * (1 + np.tanh(x / 2)) / 2
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2 if activation == "gelu_tanh" else x
