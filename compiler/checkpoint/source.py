"""Where a checkpoint's files are: in a folder, or on the Hugging Face Hub."""

import os
from pathlib import Path
from typing import Any

from llmc import gguf_names
from llmc.checkpoint_files import adapter_base
from llmc.config import CONFIG_FILE, MLC_CONFIG
from llmc.errors import LlmcError
from llmc.files import read_json
from llmc.hub import ADAPTER_CONFIG, CONFIG, Snapshot, hub_name

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


class Source:
    """`model` is a folder, its config file, a GGUF file or a Hub name. Hub files are downloaded when asked for."""

    def __init__(self, model: str) -> None:
        self.name = model
        self._snapshot = Snapshot(name) if (name := hub_name(model)) else None
        path = self._snapshot.folder if self._snapshot else Path(model).expanduser()
        remote = self._snapshot and self._snapshot.gguf
        if not (remote or path.exists()):
            raise LlmcError(f"{model} does not exist. Give a checkpoint's folder, or a Hub name as HF://org/name.")
        self.folder = path if remote or path.is_dir() else path.parent
        self.config_file = self.folder / CONFIG
        gguf = path / remote if remote else None if self._snapshot else gguf_names.local_file(path)
        self.is_gguf = gguf is not None  # then the config file is the model's, and the files beside it mean nothing
        if gguf:
            self.config_file = gguf
        elif path.suffix == ".json" and path.is_file() and not path.name.endswith(".index.json"):
            self.config_file = path
        elif (self.folder / MLC_CONFIG).exists() and not any(self.folder.glob("model*.safetensors")):
            self.config_file = self.folder / MLC_CONFIG

    @property
    def base(self) -> str | None:
        """The model that it changes, if it is only a LoRA adapter."""
        if not self.find(ADAPTER_CONFIG):
            return None
        return adapter_base(self.folder, self._snapshot.files if self._snapshot else os.listdir(self.folder))

    def fetch(self, *patterns: str) -> None:
        """Download those of these files that the repository has, together."""
        if self._snapshot and (not self.is_gguf or patterns[0].lower().endswith(".gguf")):
            self._snapshot.fetch(*patterns)

    def gguf_parts(self) -> list[Path]:
        names = gguf_names.part_names(str(self.config_file.relative_to(self.folder)))
        self.fetch(*names)
        if missing := next((name for name in names if not self._find(name)), None):
            raise LlmcError(f"{self.folder / missing} is missing. Download all {len(names)} parts into one folder.")
        return [self.folder / name for name in names]

    def find(self, name: str) -> Path | None:
        return None if self.is_gguf else self._find(name)

    def _find(self, name: str) -> Path | None:
        if "\0" in name:
            raise LlmcError(f"a file of {self.name} refers to {name[:100]!r}, which is no file name.")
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
        raise LlmcError(
            f"{self.name} has no {self.config_file.name}. Give the folder or Hub name of a Hugging Face checkpoint."
        )
