"""Where a checkpoint's files are: in a folder, or on the Hugging Face Hub."""

import re
import sys
from pathlib import Path
from typing import Any

from llmc.config import CONFIG_FILE, MLC_CONFIG
from llmc.errors import LlmcError
from llmc.files import read_json

CONFIG = "config.json"
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def hub_name(model: str) -> str | None:
    """The Hub repository that `model` names. A path that exists is never one."""
    if model[:5].upper() == "HF://":
        return model[5:].strip("/")
    if model.startswith("https://huggingface.co/"):
        return model.removeprefix("https://huggingface.co/").strip("/")
    path = Path(model)
    if path.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model) or path.suffix == ".json":
        return None
    return None if "/" in model and path.parent.is_dir() else model  # dist/typo is a mistyped folder


class Source:
    """`model` is a folder, the config file in one, or a Hub name. Hub files are downloaded when first asked for."""

    def __init__(self, model: str) -> None:
        self.name = model
        self._repository = hub_name(model)
        self._asked: set[str] = set()
        path = self._download([]) if self._repository else Path(model).expanduser()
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
        if self._repository and (wanted := [name for name in patterns if name not in self._asked]):
            self._download(wanted)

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
        raise LlmcError(
            f"{self.name} has no {self.config_file.name}. Give the folder or Hub name of a Hugging Face checkpoint."
        )

    def _download(self, patterns: list[str]) -> Path:
        from huggingface_hub import errors, snapshot_download, utils

        assert self._repository
        self._asked.update(patterns)
        quiet = not sys.stderr.isatty() or not any(name.endswith((".safetensors", ".bin")) for name in patterns)
        quiet &= not utils.are_progress_bars_disabled()
        try:
            if quiet:
                utils.disable_progress_bars()
            # The configs are always asked for, as the client warns when nothing matches.
            return Path(snapshot_download(self._repository, allow_patterns=[*patterns, CONFIG, MLC_CONFIG]))
        except errors.GatedRepoError as error:
            raise LlmcError(
                f"{self._repository} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise LlmcError(
                f"{self.name} is neither a folder nor a Hub model. Check the name; if it is private, `hf auth login`."
            ) from error
        except Exception as error:  # the client lets its HTTP library's errors through
            cause = str(error).strip().partition("\n")[0][:160] or type(error).__name__
            raise LlmcError(
                f"{self.name} is not a folder, and downloading it from the Hub failed: {cause}\n"
                "Check the name and the network, or give a checkpoint's folder."
            ) from error
        finally:
            if quiet:
                utils.enable_progress_bars()
