"""Finds native libraries inside Python packages."""

import contextlib
import ctypes
import importlib.util
from pathlib import Path


def package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec.submodule_search_locations if spec else None) or ()]


def preload_nvidia(name: str) -> None:
    """Open each version of a library that NVIDIA's wheels have installed, so that the model library finds its own."""
    for folder in package_folders("nvidia"):
        for path in sorted(folder.glob(f"*/lib/lib{name}.so.*")):
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(path))
