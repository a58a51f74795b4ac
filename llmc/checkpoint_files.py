"""What converting and the caches must agree on about a checkpoint's files."""

import hashlib
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from llmc import gguf_names
from llmc.errors import LlmcError
from llmc.files import read_json
from llmc.hub import ADAPTER_CONFIG, CONFIG, hub_name

_NO_REVISION = (None, "", "unsloth")  # Unsloth has written its own name there


def digest(*parts: Any) -> str:
    """A name for whatever is made from these parts."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()[:24]


def stamps(path: Path) -> list[tuple[str, int, int]]:
    """They change when a checkpoint does. `path` is its folder or any of its files."""
    if gguf := gguf_names.local_file(path):
        files = list(map(gguf.with_name, gguf_names.part_names(gguf.name)))
    else:
        folder = path if path.is_dir() else path.parent
        files = [*sorted(folder.iterdir()), *sorted(folder.glob("[0-9]*_*/*"))]  # and sentence-transformers' modules
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()]


def adapter_base(folder: Path, names: Collection[str]) -> str | None:
    """The base model, if a checkpoint is only a PEFT adapter. `names` are its files, downloaded or not."""
    has_weights = any(name.startswith(("model.", "model-", "pytorch_model")) for name in names)
    if ADAPTER_CONFIG not in names or (CONFIG in names and has_weights):
        return None
    config = read_json(path := folder / ADAPTER_CONFIG)
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not (base and isinstance(base, str)):
        raise LlmcError(f"{path} does not name its base model. Give that as MODEL, with --lora-adapter.")
    return f"{base}@{revision}" if revision not in _NO_REVISION and hub_name(base) else base
