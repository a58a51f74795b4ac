"""Models on the Hugging Face Hub: their names, their files, and the client's failures in words with a remedy."""

import contextlib
import errno
import logging
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from llmc import gguf_names
from llmc.config import MLC_CONFIG
from llmc.errors import LlmcError

log = logging.getLogger(__name__)

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"  # PEFT's
_SITE = "https://huggingface.co/"
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)


def hub_name(model: str) -> str | None:
    """The `org/name[@revision][:tag]` that `model` stands for. A path that exists is never one."""
    if model[:5].upper() == "HF://":
        return model[5:].strip("/")
    if model.startswith(_SITE):
        return re.sub(r"^([^/]+(?:/[^/]+)?)/tree/", r"\1@", model.removeprefix(_SITE).strip("/"))
    name = re.split("[@:]", model)[0]
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or name.endswith((".json", ".gguf")) or Path(model).exists():
        return None
    return None if "/" in name and Path(name).parent.is_dir() else model  # dist/typo is a mistyped folder


class Snapshot:
    """One commit of a repository. `folder`, which is named after it, has the configs and whatever was fetched.

    `gguf` is the first file of the model, if a tag chose one or the repository has no other weights.
    """

    def __init__(self, name: str) -> None:
        try:
            from huggingface_hub import constants, model_info
        except ModuleNotFoundError as error:  # as on a deployment host
            raise LlmcError(f"{name} is not a folder. If it is a Hub model, `pip install huggingface_hub`.") from error
        self._name = name
        untagged, _, tag = name.partition(":")
        self._repository, _, revision = untagged.partition("@")
        self._revision = revision or "main"
        self._asked: set[str] = set()
        self._refusal: Exception | None = None  # why only the client's cache can be used
        try:
            # snapshot_download asks the same with no timeout, and so stands still behind a firewall that drops packets.
            info = model_info(self._repository, revision=self._revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            self.files = [file.rfilename for file in info.siblings or ()]
        except Exception as error:  # the client lets its HTTP library's errors through
            self._refusal = error
        self.folder = self._download([])
        if self._refusal:
            self.files = [str(path.relative_to(self.folder)) for path in self.folder.rglob("*")]
        try:
            self.gguf = gguf_names.choose(self.files, untagged, tag, remote=True)
        except LlmcError:
            if self._refusal:  # the files are only those in the cache
                raise LlmcError(self._explain(self._refusal)) from None
            raise
        if self.gguf and self._refusal and not tag:
            log.warning(f"Note: the Hub cannot be reached, so {name} means {self.gguf}, which is in the cache.")
        if not (self.gguf or self.folder.exists()):
            raise LlmcError(f"{name} has no {CONFIG} and no GGUF file. Give a checkpoint that has either.")
        self._revision = self.folder.name  # a branch may move while the weights are converted

    def fetch(self, *patterns: str) -> None:
        """Download those of these files that the repository has, together."""
        if wanted := [name for name in patterns if name not in self._asked]:
            self._download(wanted)

    def _download(self, patterns: list[str]) -> Path:
        from huggingface_hub import snapshot_download

        long = any(name.endswith((".safetensors", ".bin", ".gguf")) for name in patterns)
        patterns = [*patterns, CONFIG, MLC_CONFIG, ADAPTER_CONFIG]  # always, as the client warns when nothing matches
        try:
            with _progress_bars(long and sys.stderr.isatty()):
                folder = snapshot_download(
                    self._repository,
                    revision=self._revision,
                    allow_patterns=patterns,
                    local_files_only=self._refusal is not None,
                )
        except Exception as error:
            raise LlmcError(self._explain(self._refusal or error)) from error
        self._asked.update(patterns)
        return Path(folder)

    def _explain(self, error: BaseException) -> str:
        from huggingface_hub import constants, errors

        if isinstance(error, errors.LocalEntryNotFoundError):  # it blames the network for most refusals
            error = error.__cause__ or error
        name = self._name
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        said = str(getattr(error, "server_message", None) or error).strip().partition("\n")[0][:200].rstrip(".")
        # A dead token can look like a missing repository: both are a 401.
        if status == 401 and re.search(r"credentials|token", said, re.IGNORECASE):
            return f"the Hub refused your token: {said}.\nRun `hf auth login`, and correct or unset HF_TOKEN."
        if isinstance(error, errors.GatedRepoError):
            return (
                f"{name} is gated: {said}.\n"
                f"Ask for access at {_SITE}{self._repository}, then run `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self._repository} has no branch, tag or commit {self._revision!r}. Check the name."
        if status == 401 or isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return f"{name} is neither a folder nor a Hub model. Check the name; if it is private, `hf auth login`."
        if isinstance(error, errors.OfflineModeIsEnabled):
            return f"{name} is neither a folder nor whole in the Hub client's cache. Unset HF_HUB_OFFLINE to get it."
        if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
            return f"cannot download {name} to {constants.HF_HUB_CACHE}: {error.strerror}. HF_HOME chooses the folder."
        if status:
            remedy = "Check what your token may read" if status == 403 else "Try again later"
            return f"the Hub answered {status} for {name}: {said}.\n{remedy}, or give a checkpoint's folder."
        return (
            f"{name} is not a folder, and downloading it from the Hub failed: {said or type(error).__name__}.\n"
            "Check the name and the network, or give a checkpoint's folder."
        )


@contextlib.contextmanager
def _progress_bars(shown: bool) -> Iterator[None]:
    from huggingface_hub import constants, utils

    # The client warns at any attempt to overrule its environment variable.
    hide = not (shown or utils.are_progress_bars_disabled()) and constants.HF_HUB_DISABLE_PROGRESS_BARS is None
    if hide:
        utils.disable_progress_bars()
    try:
        yield
    finally:
        if hide:
            utils.enable_progress_bars()
