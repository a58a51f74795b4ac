"""Libraries from earlier releases. A new one is built into the cache in their place, so that scripts go on working."""

import sys
from pathlib import Path

from llmc import format_1
from llmc.config import ModelConfig
from llmc.errors import LlmcError
from llmc.heads import HeadsConfig
from llmc.metadata import SIZE_FIELDS, OlderLibraryError, fingerprint, flatten, read_metadata
from llmc.runtime.deploy import build_cache
from llmc.runtime.deploy.library_checks import differences, mismatch


def runnable(library: Path, folder: Path, config: ModelConfig | HeadsConfig) -> Path:
    """`library` itself if this release can run it. Otherwise one for the same target and sizes."""
    try:
        read_metadata(library)
    except OlderLibraryError as error:
        return _rebuilt(library, folder, config, error)
    return library


def _rebuilt(library: Path, folder: Path, config: ModelConfig | HeadsConfig, older: OlderLibraryError) -> Path:
    recipe, wanted = older.recipe, fingerprint(config)
    built = flatten(format_1.upgrade_fingerprint(recipe.fingerprint, library))
    if found := differences(built | {key: wanted[key] for key in SIZE_FIELDS if key in wanted}, wanted):
        raise mismatch(library, found)
    print(
        f"Note: {library} is from an earlier llmc, so a new one is built into the cache, once, and used instead. "
        "Run `llmc compile` again to replace it.",
        file=sys.stderr,
    )
    # A size that the config has been given since then wins over the library's own override.
    overrides = {key: size for key, size in recipe.overrides.items() if built[key] == wanted[key] != size}
    try:
        return build_cache.library(folder, config, recipe.target, overrides)
    except LlmcError as error:
        raise LlmcError(f"{older}\nIt could not be rebuilt here: {error}") from error
