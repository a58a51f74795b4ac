"""Reading files as people save them, and writing files that are whole or absent."""

import contextlib
import errno
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from llmc.errors import LlmcError

Record = TypeVar("Record", bound=pydantic.BaseModel)
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")  # as JSON escapes one


class Frozen(pydantic.BaseModel):
    """A stored record: immutable, and a misspelt key is an error."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte-order mark. Line ends become `\\n`."""
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise LlmcError(f"cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise LlmcError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> dict[str, Any]:
    return _read_json(path, dict, "object")


def read_list(path: Path) -> list[Any]:
    return _read_json(path, list, "list")


def _read_json(path: Path, kind: type, name: str) -> Any:
    try:
        value = json.loads(text := read_text(path))
        if _SURROGATE.search(text):
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise LlmcError(f"{path} is not valid JSON: {error.msg} at line {error.lineno}.") from error
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])[1:-1]
        raise LlmcError(f"{path} has {half}, which is only half of a character. Correct the file.") from error
    except (RecursionError, ValueError) as error:
        raise LlmcError(f"{path} is nested too deeply, or has a number of thousands of digits.") from error
    if not isinstance(value, kind):
        raise LlmcError(f"{path} should hold a JSON {name}, not a {type(value).__name__}.")
    return value


def parse(kind: type[Record], value: Any, source: object) -> Record:
    """Validate `value`, naming `source` and each bad field if it is wrong."""
    try:
        return kind.model_validate(value)
    except pydantic.ValidationError as error:
        faults = (
            ": ".join(filter(None, (".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, "))))
            for fault in error.errors()
        )
        raise LlmcError(f"{source}: {'; '.join(faults)}.") from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write, which takes the place of `path` only if the block succeeds."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        # The block may have worked in a temporary folder, and it may be that disk which is full.
        elsewhere = error.errno == errno.ENOSPC and shutil.disk_usage(tempfile.gettempdir()).free < 1 << 20
        hint = f" {tempfile.gettempdir()} is full; TMPDIR chooses another." if elsewhere else ""
        raise LlmcError(f"cannot write {path}: {error.strerror or error}.{hint}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def nearest_existing(path: Path) -> Path:
    """`path`, or the closest of its parents that exists."""
    return next(each for each in (path, *path.absolute().parents) if os.path.exists(each))


def cache_home() -> Path:
    """Where llmc keeps what it can build again."""
    if chosen := os.environ.get("LLMC_HOME"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llmc"
