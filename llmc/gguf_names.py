"""Which GGUF file a path or a tag means, and the names of a split one's parts."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from llmc.errors import LlmcError

MAGIC = b"GGUF"
USUAL_TAG = "Q4_K_M"  # taken from a repository of many, as llama.cpp does
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_COMPANION = re.compile(r"mmproj|imatrix|^mtp-", re.IGNORECASE)  # files that lie beside models
_OTHER_WEIGHTS = (".safetensors", "pytorch_model.bin", "pytorch_model.bin.index.json", "-cache.json")


def part_names(name: str) -> list[str]:
    """All the parts of the set that `name` is one of, or only itself."""
    if not (match := _PART.search(name)):
        return [name]
    return [_PART.sub(f"-{part:05}-of-{match[2]}", name) for part in range(1, max(1, int(match[2])) + 1)]


def choose(names: Iterable[str], where: str, tag: str = "", remote: bool = False) -> str | None:
    """The first part of the model that `tag` names. Without a tag, None unless the only weights there are GGUF."""
    names = list(names)
    models = [name for name in names if name.lower().endswith(".gguf")]
    models = sorted({part_names(name)[0] for name in models if not _COMPANION.search(PurePosixPath(name).name)})
    if not tag and (not models or any(name.endswith(_OTHER_WEIGHTS) for name in names)):
        return None
    if not tag and len(models) == 1:
        return models[0]
    wanted = re.escape((tag or USUAL_TAG * remote).lower().removesuffix(".gguf"))
    tagged = [name for name in models if re.search(rf"(^|[-._/]){wanted}\.gguf$", _PART.sub("", name.lower()))]
    if wanted and tagged:
        return min(tagged, key=lambda name: len(_PART.sub("", PurePosixPath(name).name)))  # Q4_K_M, not UD-Q4_K_M
    listed = ", ".join(models[:12]) + ", ..." * (len(models) > 12)
    remedy = f"Choose one by the end of its name, as in {where}:Q8_0." if remote else "Give the path of one."
    fault = f"has no GGUF file for {tag}" if tag else "has several GGUF files"
    raise LlmcError(f"{where} {fault}. " + (f"It has {listed}. {remedy}" if models else "It has none at all."))


def local_file(path: Path) -> Path | None:
    """The first part, if `path` is a GGUF file or a folder with one. Ollama's have no suffix."""
    try:
        if path.is_dir():
            name = choose((file.name for file in path.iterdir()), str(path))
            return path / name if name else None
        if path.suffix.lower() != ".gguf":
            with path.open("rb") as file:
                return path if file.read(len(MAGIC)) == MAGIC else None
    except OSError as error:
        raise LlmcError(f"cannot read {path}: {error.strerror}.") from error
    return path.with_name(part_names(path.name)[0])
