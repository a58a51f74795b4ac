"""Libraries from earlier releases. A new one is built into the cache in their place, so that scripts go on working."""

import shlex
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
    # A size that the config has been given since then wins over the library's own override.
    overrides = {key: size for key, size in recipe.overrides.items() if built[key] == wanted[key] != size}
    sizes = ";".join(f"{key}={size}" for key, size in overrides.items())
    command = ["llmc", "compile", str(folder), "--device", recipe.target.device, "--arch", recipe.target.arch]
    command += [*(["--overrides", sizes] if sizes else []), "-o", str(library)]
    print(
        f"Note: {library} is from an earlier llmc, so it needs a rebuilt copy, which is kept in the cache. "
        f"To replace the file itself: {shlex.join(command)}",
        file=sys.stderr,
    )
    try:
        return build_cache.library(folder, config, recipe.target, overrides)
    except LlmcError as error:
        raise LlmcError(
            f"{older}\nIt could not be rebuilt here, so do that on another host and copy it over: {error}"
        ) from error
