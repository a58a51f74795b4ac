"""Medusa's own files. Head H is `H.N.linear.weight` and `.bias` for each of its L layers, and then `H.L.weight`.

The names may start with `medusa_head.`. The config beside them is not read: published ones miscount their heads.
"""

import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from llmc.compiler.checkpoint.source import Source
from llmc.compiler.checkpoint.tensors import file_tensors, open_tensors
from llmc.config import CONFIG_FILE
from llmc.errors import LlmcError
from llmc.files import replacing
from llmc.heads import MODEL_TYPE, PUBLISHED_FILES
from llmc.quantization.importer import Tensor

if TYPE_CHECKING:
    import torch

_NAME = re.compile(r"(?:.*\bmedusa_head\.)?(\d{1,4}\.\d{1,4}\.(?:linear\.weight|linear\.bias|weight))")
_TENSOR_FILES = (".safetensors", ".pt", ".pth", ".bin")
_MODEL_FILES = ("model.safetensors", "pytorch_model.bin")


class PublishedHeads(NamedTuple):
    heads: int
    layers: int
    hidden_size: int
    vocab_size: int
    tensors: dict[str, Tensor]  # without the prefix


def means_heads(model: str, model_type: str | None) -> bool:
    """Whether a command is to take the heads in `model` rather than a model, which may lie beside them."""
    if model_type:
        return model_type == MODEL_TYPE
    path = Path(model).expanduser()
    if path.name in PUBLISHED_FILES:
        return True
    source = Source(model)
    if source.is_gguf:
        return False
    config = source.json("config.json")
    if "medusa_num_heads" in config and "num_attention_heads" not in config:
        return True
    files = {file.name for file in source.folder.iterdir()}
    return not files.isdisjoint(PUBLISHED_FILES) and not any(name.startswith(_MODEL_FILES) for name in files)


def read_heads(model: str) -> PublishedHeads:
    """`model` is a file of heads, their folder or Hub name, or a checkpoint that holds them."""
    found = {match[1]: tensor for name, tensor in _tensors(model).items() if (match := _NAME.fullmatch(name))}
    last_layers = [name for name in found if ".linear." not in name]
    if not last_layers:
        raise _no_heads(model)
    heads = 1 + max(int(name.partition(".")[0]) for name in found)
    layers, shape = int(last_layers[0].split(".")[1]), found[last_layers[0]].shape
    if len(shape) != 2 or 0 in shape or shape[1] % 8:
        raise LlmcError(f"{last_layers[0]} in {model} is {list(shape)}, not [vocabulary, a multiple of 8].")
    vocabulary, width = shape
    wanted: dict[str, tuple[int, ...]] = {}
    for head in range(heads):
        for layer in range(layers):
            wanted |= {f"{head}.{layer}.linear.weight": (width, width), f"{head}.{layer}.linear.bias": (width,)}
        wanted[f"{head}.{layers}.weight"] = (vocabulary, width)
        if missing := [name for name in wanted if name not in found]:
            raise LlmcError(f"the Medusa heads in {model} lack {missing[0]}. Download or save them again.")
    for name, tensor in found.items():
        if tensor.shape != wanted.get(name):
            expected = list(wanted[name]) if name in wanted else "no such tensor"
            raise LlmcError(
                f"{name} in {model} is {list(tensor.shape)}, where the other heads' tensors imply {expected}."
            )
    return PublishedHeads(heads, layers, width, vocabulary, found)


def write_heads(tensors: dict[str, "torch.Tensor"], folder: Path) -> Path:
    from safetensors.torch import save

    with replacing(file := folder / PUBLISHED_FILES[0]) as partial:
        partial.write_bytes(save(tensors, {"format": "pt"}))
    return file


def _tensors(model: str) -> dict[str, Tensor]:
    source, path = Source(model), Path(model).expanduser()
    names = [path.name] if path.is_file() and path.suffix in _TENSOR_FILES else PUBLISHED_FILES
    for name in names:
        if file := source.find(name):
            return file_tensors(file)
    converted = (source.folder / CONFIG_FILE).exists()
    if not source.find("config.json") and (converted or not any(source.folder.glob("*.safetensors"))):
        raise _no_heads(model)
    return open_tensors(source)


def _no_heads(model: str) -> LlmcError:
    return LlmcError(
        f"{model} has no Medusa heads: neither {' nor '.join(PUBLISHED_FILES)}, nor tensors named medusa_head.*. "
        "Give the heads' folder, or make some with `llmc train_medusa`."
    )
