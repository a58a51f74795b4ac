"""A checkpoint's tensors, from safetensors or PyTorch files, read one at a time."""

import functools
import json
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # registers bfloat16 with numpy, for safetensors
import numpy as np
import safetensors

from llmc.compiler.checkpoint.source import Source
from llmc.errors import LlmcError
from llmc.files import read_json
from llmc.quantization.importer import Tensor

_READABLE = {"F64", "F32", "F16", "BF16", "I64", "I32", "I16", "I8", "U32", "U8", "BOOL"}
# safetensors cannot give these to numpy. An E8M0 is an exponent, and is read as one.
_BYTE_FLOATS = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E8M0": np.uint8}
_NOT_MODELS = ("weights.safetensors", "medusa_lm_head.safetensors")


def open_tensors(source: Source) -> dict[str, Tensor]:
    """Every file is checked here, so that a bad shard shows before any work is done."""
    paths, index = _weight_files(source)
    tensors: dict[str, Tensor] = {}
    holders: dict[str, Path] = {}
    for path in paths:
        for name, tensor in file_tensors(path).items():
            if index.get(name, path) != path:
                continue  # a stale copy, which saving over an older checkpoint can leave behind
            if holders.setdefault(name, path) != path:
                raise LlmcError(
                    f"both {holders[name]} and {path.name} hold {name}, and no index says which is right. "
                    "Remove the shards of the older save, or download the checkpoint again."
                )
            tensors[name] = tensor
    return tensors


def file_tensors(path: Path) -> dict[str, Tensor]:
    return dict(_safetensors(path) if path.suffix == ".safetensors" else _pickled(path))


def _weight_files(source: Source) -> tuple[list[Path], dict[str, Path]]:
    """The files and, if there is an index, the one that it gives for each tensor."""
    for single in ("model.safetensors", "pytorch_model.bin"):
        if path := source.find(single):
            return [path], {}
        if index := source.find(f"{single}.index.json"):
            return _shards(source, index)
    source.fetch("*.safetensors")  # GPTQ checkpoints often name the file after their settings
    names = sorted(path.name for path in source.folder.glob("*.safetensors") if path.name not in _NOT_MODELS)
    if len(names) == 1 or (names and all("-of-" in name for name in names)):
        return [path for name in names if (path := source.find(name))], {}
    raise LlmcError(
        f"{source.name} has no model.safetensors, pytorch_model.bin or index of their shards. Download its weights."
    )


def _shards(source: Source, index: Path) -> tuple[list[Path], dict[str, Path]]:
    listed = read_json(index).get("weight_map")
    if not isinstance(listed, dict) or not all(isinstance(name, str) for name in listed.values()):
        raise LlmcError(f"{index} has no weight_map of tensors to files. Download it again.")
    paths = listed_files(source, index, sorted(set(listed.values())))
    return paths, {name: source.folder / file for name, file in listed.items()}


def listed_files(source: Source, index: Path, names: list[str]) -> list[Path]:
    """The files that `index` names, all of which must be there."""
    if not all(name.isprintable() for name in names):
        raise LlmcError(f"{index} lists a file whose name has control characters. Download it again.")
    if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise LlmcError(f"{index} lists {outside[0]}, which is outside the checkpoint's folder. Download it again.")
    source.fetch(*names)
    if missing := [name for name in names if not source.find(name)]:
        raise LlmcError(f"{source.folder / missing[0]} is missing, though {index.name} lists it. Download it again.")
    return [source.folder / name for name in names]


def _safetensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    @functools.cache
    def header() -> tuple[int, dict[str, Any]]:
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            return 8 + size, json.loads(file.read(size))

    def read(name: str, dtype: str) -> np.ndarray:
        if dtype in _BYTE_FLOATS:
            start, entries = header()
            shape, offset = entries[name]["shape"], start + entries[name]["data_offsets"][0]
            return np.fromfile(path, np.uint8, math.prod(shape), offset=offset).view(_BYTE_FLOATS[dtype]).reshape(shape)
        if dtype not in _READABLE:
            raise LlmcError(f"{name} in {path} is {dtype}, which llmc cannot read. Use the model's 16-bit checkpoint.")
        # Opened anew for each tensor: closing unmaps the pages that were read, so they do not add up.
        with safetensors.safe_open(path, "np") as file:
            return file.get_tensor(name)

    try:
        with safetensors.safe_open(path, "np") as file:
            for name in file.keys():  # noqa: SIM118
                entry = file.get_slice(name)
                dtype = entry.get_dtype()
                yield name, Tensor(tuple(entry.get_shape()), functools.partial(read, name, dtype), dtype=dtype)
    except (safetensors.SafetensorError, OSError) as error:
        size = path.stat().st_size
        raise LlmcError(f"{path} is cut short or damaged ({size:,} bytes). Download it again.") from error


def _load_pickled(path: Path) -> dict[str, Any]:
    """With `weights_only`, which runs no code. Files from before PyTorch 1.6 cannot be mapped, and are read whole."""
    import pickle

    import torch

    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise LlmcError(
            f"{path} is damaged, or holds more than tensors, and loading that could run code. "
            "Download it again, as safetensors if you can."
        ) from error
    except Exception as error:  # torch reports a bad file with any of several types
        raise LlmcError(f"{path} is cut short or damaged. Download it again.") from error
    if not isinstance(state, dict):
        raise LlmcError(f"{path} is not a dictionary of tensors. Save the model with save_pretrained.")
    return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}


def _pickled(path: Path) -> Iterator[tuple[str, Tensor]]:
    import torch

    state = _load_pickled(path)
    kept = None if zipfile.is_zipfile(path) else state

    def read(name: str) -> np.ndarray:
        tensor = (kept or _load_pickled(path))[name].detach()
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return (tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor).numpy()

    for name, tensor in state.items():
        yield name, Tensor(tuple(tensor.shape), functools.partial(read, name))
