"""Where a checkpoint's files are: in a folder, or on the Hugging Face Hub."""

from pathlib import Path
from typing import Any

from llmc.config import CONFIG_FILE, MLC_CONFIG
from llmc.errors import LlmcError
from llmc.files import read_json
from llmc.hub import CONFIG, Snapshot, hub_name

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


class Source:
    """`model` is a folder, the config file in one, or a Hub name. Hub files are downloaded when first asked for."""

    def __init__(self, model: str) -> None:
        self.name = model
        self._snapshot = Snapshot(name) if (name := hub_name(model)) else None
        path = self._snapshot.folder if self._snapshot else Path(model).expanduser()
        if not path.exists():
            raise LlmcError(f"{model} does not exist. Give a checkpoint's folder, or a Hub name as HF://org/name.")
        self.folder = path if path.is_dir() else path.parent
        self.config_file = self.folder / CONFIG
        if path.suffix == ".json" and path.is_file() and not path.name.endswith(".index.json"):
            self.config_file = path
        elif (self.folder / MLC_CONFIG).exists() and not any(self.folder.glob("model*.safetensors")):
            self.config_file = self.folder / MLC_CONFIG

    def fetch(self, *patterns: str) -> None:
        """Download those of these files that the repository has, together."""
        if self._snapshot:
            self._snapshot.fetch(*patterns)

    def find(self, name: str) -> Path | None:
        self.fetch(name)
        path = self.folder / name
        try:
            with path.open("rb") as file:
                start = file.read(len(_LFS_POINTER))
        except FileNotFoundError:
            if path.is_symlink():
                raise LlmcError(f"{path} links to a file that is gone. Download the checkpoint again.") from None
            return None
        except OSError as error:
            raise LlmcError(f"cannot read {path}: {error.strerror}.") from error
        if start == _LFS_POINTER:
            raise LlmcError(f"{path} is a git-LFS pointer, not the file itself. Run `git lfs pull` in {self.folder}.")
        return path

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.find(name)
        return read_json(path) if path else {}

    def config(self) -> dict[str, Any]:
        if self.find(self.config_file.name):
            return read_json(self.config_file)
        if (self.folder / CONFIG_FILE).exists():
            raise LlmcError(f"{self.name} is converted already. Give the checkpoint that it came from.")
        if (self.folder / "adapter_config.json").exists():
            raise LlmcError(f"{self.name} is a LoRA adapter. Merge it into its base model, and give the result.")
        if any(self.folder.glob("*.gguf")):
            raise LlmcError(f"{self.name} is GGUF, which llmc does not read. Give the checkpoint that it came from.")
        raise LlmcError(
            f"{self.name} has no {self.config_file.name}. Give the folder or Hub name of a Hugging Face checkpoint."
        )
