"""What can be known of a checkpoint without converting it: whether it has changed, and its default scheme."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from llmc import gguf_names
from llmc.checkpoint_files import adapter_base, stamps
from llmc.config import MLC_CONFIG
from llmc.errors import LlmcError
from llmc.files import read_json
from llmc.hub import CONFIG, Snapshot, hub_name
from llmc.pooling import MODULES_FILE, default_scheme, pools
from llmc.quantization.importer import CONFIG_KEYS, SIDE_FILES
from llmc.quantization.schemes import AUTO, SCHEMES

SOURCE_CONFIGS = (CONFIG, MLC_CONFIG)


class Origin(NamedTuple):
    folder: Path
    names: Collection[str]  # of its files
    config: Path | None  # a JSON or GGUF file
    identity: Any  # changes when any of its files does

    @property
    def default_quantization(self) -> str | None:
        """The scheme for when the user names none; None if it is quantized already."""
        if self.config is None:
            return AUTO
        if self.config.suffix != ".json":  # GGUF
            return None
        config = read_json(self.config)
        parts = (config, config.get("text_config"), config.get("llm_config"))
        stated = any(part.get(key) is not None for part in parts if isinstance(part, dict) for key in CONFIG_KEYS)
        if stated or self.config.name == MLC_CONFIG or any(self.config.with_name(one).exists() for one in SIDE_FILES):
            return None
        pooled = pools(config, self.folder) or pools(config, self.config.parent)
        return default_scheme(config.get("model_type")) if pooled else AUTO

    def default_scheme(self, dtype: str | None) -> str | None:
        """Likewise. One who asks for a float type gets the weights in that type, as from vLLM."""
        if dtype and self.default_quantization:
            return next(name for name, scheme in SCHEMES.items() if (scheme.bits, scheme.dtype) == (0, dtype))
        return self.default_quantization


def model_origin(model: str) -> Origin:
    """Like `find_origin`, but an adapter stands for its merge into the base that it names."""
    own = find_origin(model)
    if not (name := adapter_base(own.folder, own.names)):
        return own
    base = find_origin(name)
    return own._replace(config=base.config, identity=(own.identity, base.identity))


def find_origin(name: str) -> Origin:
    path = Path(name).expanduser()
    return _local(path) if path.exists() else _on_hub(name)


def _local(path: Path) -> Origin:
    folder, found = path if path.is_dir() else path.parent, stamps(path)
    named = path if path.suffix == ".json" and path.is_file() and not path.name.endswith(".index.json") else None
    config = gguf_names.local_file(path) or named or _config_in(folder)
    return Origin(folder, [name for name, *_ in found], config, (path.resolve(), found))


def _on_hub(model: str) -> Origin:
    """A snapshot's folder is named after its commit."""
    if not (name := hub_name(model)):
        kind = "file" if model.endswith(".gguf") else "folder"
        raise LlmcError(f"the {kind} {model} does not exist. Give a converted model, a checkpoint or a Hub name.")
    snapshot = Snapshot(name)
    folder = snapshot.folder
    if snapshot.gguf:
        return Origin(folder, (), folder / snapshot.gguf, (folder.parents[1].name, folder.name, snapshot.gguf))
    snapshot.fetch(*SIDE_FILES, MODULES_FILE)
    return Origin(folder, snapshot.files, _config_in(folder), (name.partition("@")[0], folder.name))


def _config_in(folder: Path) -> Path | None:
    return next((folder / name for name in SOURCE_CONFIGS if (folder / name).exists()), None)
