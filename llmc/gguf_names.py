"""Which GGUF file a path or a tag means, and the names of a split one's parts."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from llmc.errors import LlmcError

MAGIC = b"GGUF"
USUAL_TAG = "Q4_K_M"  # taken from a repository of many, as llama.cpp does
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# Files that lie beside models. With a type after it, `imatrix` only says how a model was quantized.
_COMPANION = re.compile(r"mmproj|imatrix(?!.*[-._]I?Q\d)|^mtp-", re.IGNORECASE)
_VARIANT = re.compile(r"[-._](UD|i1|imat|imatrix)[-._]", re.IGNORECASE)  # chosen only if the plain file is absent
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
    tagged = [name for name in tagged if not _VARIANT.search(name)] or tagged
    if wanted and len(tagged) == 1:
        return tagged[0]
    if wanted and tagged:
        raise LlmcError(
            f"{where} has several GGUF files for {tag or USUAL_TAG}: {', '.join(tagged[:12])}. "
            f"Give more of the name, as in {where}:{PurePosixPath(_PART.sub('', tagged[0])).stem}."
        )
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
