"""TVM's runtime and disco, without its compiler and without torch.

`import tvm` would load the compiler library, and `import tvm_ffi` would load torch wherever it is installed. So this
module opens the two runtime libraries itself, and the rest of the runtime reaches them through `ffi`.
"""

import ctypes
import importlib
import os
import sys
from typing import Any

from llmc.errors import LlmcError
from llmc.runtime.system.native import package_folders


def _import_ffi_alone() -> None:
    os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")
    hidden = "torch" not in sys.modules
    if hidden:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("tvm_ffi")
    finally:
        if hidden:
            del sys.modules["torch"]


def _open_runtime() -> None:
    folders = package_folders("tvm")
    if not folders:
        raise LlmcError("TVM's runtime is not installed. Run `pip install apache-tvm`.")
    for name in ("libtvm_runtime.so", "libtvm_runtime_extra.so"):
        ctypes.CDLL(str(folders[0] / "lib" / name), ctypes.RTLD_GLOBAL)


def disco(name: str) -> Any:
    return ffi.get_global_func(f"runtime.disco.{name}")


_import_ffi_alone()
_open_runtime()
ffi = sys.modules["tvm_ffi"]
