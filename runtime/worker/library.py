"""An open model library: its functions, and the memory of the device that it runs on."""

import ctypes
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from llmc.errors import LlmcError
from llmc.metadata import ALIGNMENT, ITEM_BYTES, round_up
from llmc.runtime.deploy.deployment import Compiled
from llmc.runtime.system.native import preload_nvidia
from llmc.runtime.worker.tvm_runtime import ffi

Tensor = Any  # tvm_ffi's
_DEVICE_TYPES = {"cpu": 1, "cuda": 2}  # DLPack's
_POOLED = 2  # the VM wants an allocator, though the library's functions never call it


class Functions(NamedTuple):
    """The Relax functions; see compiler/graph.py."""

    step: Any
    features: Any
    logits: Any
    sample: Any
    encode: Any  # None in a text model
    vm: Any  # they do not keep it alive


class Library:
    """Each of the library's `llmc_<name>` exports is the attribute `<name>`; see kernels/common/exports.cc."""

    def __init__(self, compiled: Compiled, device_index: int, threads: int) -> None:
        self.metadata = compiled.metadata
        device = self.metadata.target.device
        if device == "cuda":
            preload_nvidia("cublas")
        self._module = _load(compiled)
        try:
            self.open(device_index, threads)
        except RuntimeError as error:
            raise LlmcError(f"{error}.") from error
        self._devices = (_DEVICE_TYPES[device], device_index, _POOLED, _DEVICE_TYPES["cpu"], 0, _POOLED)

    def __getattr__(self, name: str) -> Any:
        function = self._module.get_function(f"llmc_{name}", query_imports=True)
        setattr(self, name, function)
        return function

    def functions(self, instrument: Callable[..., None] | None = None) -> Functions:
        """On a VM of their own, which calls `instrument` before and after each kernel."""
        vm = self._start_vm(self._module)
        if instrument:
            vm["set_instrument"](instrument)
        encode = vm["encode"] if self.metadata.encoder else None
        if self.metadata.pooled:
            return Functions(vm["step"], None, None, None, None, vm)
        return Functions(vm["step"], vm["features"], vm["logits"], vm["sample"], encode, vm)

    def lend_kernels(self, compiled: Compiled) -> Any:
        """The VM of a library that has no kernels. With this one's, it also has its stream, threads and ranks."""
        module = _load(compiled)
        module.import_module(self._module)
        return self._start_vm(module)

    def part(self, base: Tensor, offset: int, shape: tuple[int, ...], dtype: str) -> Tensor:
        """A view that starts `offset` bytes into `base`."""
        return self.view(base, offset, ffi.Shape(shape), ffi.dtype(dtype))

    def write(self, array: np.ndarray, to: Tensor) -> None:
        self.copy(np.ascontiguousarray(array).reshape(-1).view(np.uint8), to, array.nbytes)

    def read(self, tensor: Tensor) -> np.ndarray:
        """A float32 tensor's values, once the work queued before it is done."""
        array = np.empty(tuple(tensor.shape), np.float32)
        self.copy(tensor, array, array.nbytes)
        self.finish()
        return array

    def finish(self) -> None:
        self.record(3)
        self.wait(3)

    def _start_vm(self, module: Any) -> Any:
        vm = module["vm_load_executable"]()
        vm["vm_initialization"](*self._devices)
        return vm


def _load(compiled: Compiled) -> Any:
    """As `ffi.load_module`, which goes by the path's suffix. A pinned path has none."""
    path = compiled.library
    try:
        module = ffi.get_global_func("ffi.Module.load_from_file.so")(str(compiled.pinned(path)), "so")
    except RuntimeError as error:
        raise LlmcError(f"cannot load {path}: {error}. Run `llmc compile` again on this host.") from error
    ffi.get_global_func("ffi.ModuleGlobalsAdd")(module)  # never unloaded: its threads and tensors outlive it
    return module


def host_bytes(tensor: Tensor) -> memoryview:
    """The memory of a uint8 tensor on the host."""
    return memoryview((ctypes.c_char * tensor.shape[0]).from_address(tensor.data_ptr())).cast("B")


class Arena:
    """Hands out parts of one allocation, in order."""

    def __init__(self, library: Library, base: Tensor) -> None:
        self._library, self._base, self._used = library, base, 0

    def take(self, shape: tuple[int, ...], dtype: str = "uint8") -> Tensor:
        tensor = self._library.part(self._base, self._used, shape, dtype)
        self._used += round_up(math.prod(shape) * ITEM_BYTES[dtype], ALIGNMENT)
        return tensor
