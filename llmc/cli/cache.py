"""`llmc cache`. runtime/deploy/build_cache.py and compiler/kernels/build.py fill the cache."""

import contextlib
import datetime
import fcntl
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import click

from llmc.errors import LlmcError

ID_LENGTH = 8


class Entry(NamedTuple):
    id: str
    kind: str
    paths: list[Path]
    lock: Path | None = None  # held while it is built, and names what it was built from

    def files(self) -> Iterator[Path]:
        return (file for path in self.paths for file in (path.iterdir() if path.is_dir() else [path]))

    def size(self) -> int:
        size = 0
        for file in self.files():
            with contextlib.suppress(FileNotFoundError):  # a build is under way
                size += file.stat().st_size
        return size


def _entries() -> list[Entry]:
    """Only what has a name that llmc gives, since LLMC_HOME may hold other files too."""
    from llmc.files import cache_home

    def named(folder: str, pattern: str) -> list[Path]:
        return sorted(path for path in (cache_home() / folder).glob("*") if re.fullmatch(pattern, path.name))

    entries = [
        Entry(path.name[:ID_LENGTH], kind, [path], path.with_suffix(".lock"))
        for kind, folder, pattern in (
            ("model", "models", "[0-9a-f]{24}"),
            ("library", "libraries", r"[0-9a-f]{24}\.so"),
        )
        for path in named(folder, pattern)
    ]
    objects = named("objects", r"\w+-[0-9a-f]{24}\.o")
    return [*entries, Entry("objects", "kernels", objects)] if objects else entries


def _description(entry: Entry) -> str:
    from llmc.metadata import read_metadata
    from llmc.weights import StoredWeights

    details = []
    with contextlib.suppress(LlmcError):
        if entry.kind == "model":
            details = [StoredWeights(entry.paths[0]).format.name]
        elif entry.kind == "library":
            details = [read_metadata(entry.paths[0]).target.arch]
    if entry.lock and entry.lock.exists():
        details.append(entry.lock.read_text(encoding="utf-8", errors="replace"))
    return click.unstyle(", ".join(filter(None, details))).replace("\n", " ")


def _remove(entry: Entry) -> bool:
    with contextlib.ExitStack() as stack:
        try:
            if entry.lock:
                fcntl.flock(stack.enter_context(entry.lock.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            for path in entry.paths:
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        except BlockingIOError:
            click.echo(f"Kept {entry.id}, which another llmc is building.", err=True)
            return False
        except OSError as error:
            raise LlmcError(f"cannot remove {error.filename or entry.id}: {error.strerror}.") from error
    return True


@click.group("cache", short_help="List or remove what was built on demand.")
def command() -> None:
    """Manage the models and libraries that llmc built on demand, in $LLMC_HOME or ~/.cache/llmc.

    \b
    Example:
      llmc cache list
    """


@command.command("list")
def list_entries() -> None:
    """Show each entry's id, kind, size, date and source.

    \b
    Example:
      llmc cache list
    """
    from llmc.files import cache_home

    entries = _entries()
    for entry in entries:
        built = datetime.date.fromtimestamp(max(path.stat().st_mtime for path in entry.paths))
        click.echo(
            f"{entry.id:10}{entry.kind:9}{entry.size() / 1e6:10,.1f} MB  {built}  {_description(entry)}".rstrip()
        )
    click.echo(f"{sum(entry.size() for entry in entries) / 1e6:,.1f} MB in {cache_home()}")


@command.command("clear")
@click.argument("ids", nargs=-1)
def clear(ids: tuple[str, ...]) -> None:
    """Remove the entries with these IDS, or all of them. They are built again when needed.

    Stop the servers that use them first: an engine that restarts reads its files again.

    \b
    Example:
      llmc cache clear 3fa85f64
    """
    entries = _entries()
    if unknown := set(ids) - {entry.id for entry in entries}:
        raise LlmcError(f"the cache has no entry {', '.join(sorted(unknown))}. `llmc cache list` shows the ids.")
    sizes = [(entry, entry.size()) for entry in entries if entry.id in ids or not ids]
    click.echo(f"Removed {sum(size for entry, size in sizes if _remove(entry)) / 1e6:,.1f} MB")
