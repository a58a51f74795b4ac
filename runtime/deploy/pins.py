"""Keeps a deployment's files as they were at the start, for the engines that start after a failure.

This process holds each file open, and its children reach it through /proc, whatever becomes of its name.
"""

import contextlib
import os
from pathlib import Path
from typing import Any, TypeVar

from llmc.config import TOKENIZER_FILE
from llmc.errors import LlmcError
from llmc.runtime.deploy.deployment import Compiled, Deployment
from llmc.weights import WEIGHTS_FILE, StoredWeights

Part = TypeVar("Part", bound=Compiled)


def pinned(part: Part, files: contextlib.ExitStack, *, weights: bool = True) -> Part:
    """The same deployment, good until `files` is closed."""
    changes: dict[str, Any] = {}
    if isinstance(part, Deployment):
        weights = not part.random_weights
        changes = {name: pinned(one, files, weights=weights) for name, one in part if isinstance(one, Compiled)}
    try:
        pins = {path: _copy(path, files) for path in (part.library, part.folder / TOKENIZER_FILE) if path.exists()}
        if isinstance(part, Deployment):
            pins |= {adapter.path: held_open(adapter.path, files) for adapter in part.adapters}
        if weights:  # too large to copy, so a change to the file itself can only be noticed
            path = part.folder / WEIGHTS_FILE
            pins[path] = held_open(path, files)
            changes["weights_stamp"] = StoredWeights(part.folder, pins[path]).stamp
    except OSError as error:
        raise LlmcError(f"cannot read {error.filename or part.folder}: {error.strerror}.") from error
    return part.model_copy(update=changes | {"pins": pins})


def held_open(path: Path, files: contextlib.ExitStack) -> Path:
    return _handle(files.enter_context(path.open("rb")).fileno())


def _copy(path: Path, files: contextlib.ExitStack) -> Path:
    """In memory. `cp` onto a library that is in use would change the code under the running process."""
    copy = files.enter_context(open(os.memfd_create(path.suffix), "wb"))  # noqa: SIM115
    copy.write(path.read_bytes())
    copy.flush()
    return _handle(copy.fileno())


def _handle(descriptor: int) -> Path:
    return Path(f"/proc/{os.getpid()}/fd/{descriptor}")
