"""Converted models and libraries that are built on demand. The work is done by `llmc` in a child process, which
keeps torch and TVM's compiler out of the server."""

import contextlib
import fcntl
import hashlib
import importlib.metadata
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import llmc
from llmc.adapters import ADAPTER_FILE
from llmc.checkpoint_files import digest, stamps
from llmc.config import CONFIG_FILE, ModelConfig
from llmc.errors import ERROR_FILE_VARIABLE, LlmcError
from llmc.files import cache_home
from llmc.heads import HEADS_FILE, MODEL_TYPE, HeadsConfig
from llmc.hub import hub_name
from llmc.metadata import OlderLibraryError, fingerprint, read_metadata
from llmc.quantization.schemes import AUTO
from llmc.runtime.deploy.origins import SOURCE_CONFIGS, find_origin, model_origin
from llmc.runtime.system.children import start_module
from llmc.targets import Target
from llmc.weights import WEIGHTS_FILE

FORMER_DEFAULT = "q4f16_1"  # which libraries that were compiled without a scheme may be for


def model_folder(
    model: str, quantization: str | None, weights: bool = True, library: Path | None = None, dtype: str | None = None
) -> Path:
    """`model` itself if it is converted, otherwise its conversion. Without `weights`, only a config is made.

    `library` is one that the user has compiled for it. A `dtype` makes the default scheme the unquantized one.
    """
    path = Path(model).expanduser()
    if path.is_file() and path.name in (CONFIG_FILE, *SOURCE_CONFIGS):
        path = path.parent
    if (path / CONFIG_FILE).exists() or (path / WEIGHTS_FILE).exists():
        return path
    origin = model_origin(str(path) if path.exists() else model)
    chosen = None if quantization else origin.default_scheme(dtype)
    if chosen == AUTO and library and not _is_for_auto(library):
        chosen = FORMER_DEFAULT
    quantization = quantization or chosen
    folder = cache_home() / "models" / digest(llmc.__version__, origin.identity, quantization)
    arguments = [*(["--quantization", quantization] if quantization else []), "-o", str(folder)]
    arguments += ["--", str(path) if path.exists() else model]
    if weights and not (folder / WEIGHTS_FILE).exists():
        with contextlib.suppress(OSError):  # one that was made without them may have the wrong formats
            (folder / CONFIG_FILE).unlink()
    for command, file, wanted in (("convert_weight", WEIGHTS_FILE, weights), ("gen_config", CONFIG_FILE, True)):
        if wanted:
            _ensure(folder / file, folder, [command, *arguments])
    if chosen == AUTO and weights:
        print(_choice(folder), file=sys.stderr)
    return folder


def _is_for_auto(library: Path) -> bool:
    try:
        return read_metadata(library).fingerprint.get("quantization.name") == AUTO
    except OlderLibraryError:
        return False


def _choice(folder: Path) -> str:
    config = ModelConfig.load(folder)
    specs = [spec for spec in config.architecture.weights() if spec.is_matrix]
    formats = [(config.quantization.of(spec), spec.size) for spec in specs]
    bits = sum(8 * format.bytes_per_weight("float16") * size for format, size in formats) / sum(s for _, s in formats)
    widths = ", ".join(map(str, sorted({format.bits for format, _ in formats} - {0})))
    return f"llmc chose --quantization {AUTO}: codes of {widths} bits, and {bits:.1f} bits a weight in all."


def heads_folder(heads: str, quantization: str) -> Path:
    """Likewise for Medusa heads."""
    path = Path(heads).expanduser()
    if HeadsConfig.find(path):
        return path if path.is_dir() else path.parent
    folder = cache_home() / "models" / digest(llmc.__version__, find_origin(heads).identity, quantization, MODEL_TYPE)
    arguments = ["--model-type", MODEL_TYPE, "--quantization", quantization, "-o", str(folder)]
    _ensure(folder / HEADS_FILE, folder, ["convert_weight", *arguments, "--", str(path) if path.exists() else heads])
    return folder


def adapter_folder(adapter: str, model: Path) -> Path:
    """Likewise for a LoRA adapter, to be served beside the converted `model`."""
    path = Path(adapter).expanduser()
    if not (path.exists() or hub_name(adapter)):
        raise LlmcError(f"the folder {adapter} does not exist. Give a PEFT adapter's folder or Hub name.")
    identities = find_origin(adapter).identity, (model.resolve(), stamps(model))
    folder = cache_home() / "models" / digest(llmc.__version__, *identities)
    arguments = ["--model", str(model), "-o", str(folder), "--", str(path) if path.exists() else adapter]
    _ensure(folder / ADAPTER_FILE, folder, ["convert_adapter", *arguments])
    return folder


def library(folder: Path, config: ModelConfig | HeadsConfig, target: Target, overrides: Mapping[str, Any]) -> Path:
    package = Path(llmc.__file__).parent
    sources = [path for path in (package / "compiler").resolve().rglob("*.*") if "__pycache__" not in path.parts]
    code = [hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted([*sources, *package.glob("*.py")])]
    versions = [importlib.metadata.version(name) for name in ("apache-tvm", "apache-tvm-ffi")]
    tools = [os.environ.get(name) for name in ("CXX", "CUDA_HOME", "NVCC_APPEND_FLAGS")]
    path = cache_home() / "libraries" / f"{digest(fingerprint(config), overrides, target, code, versions, tools)}.so"
    sizes = ";".join(f"{key}={value}" for key, value in overrides.items())
    arguments = ["--device", target.device, "--arch", target.arch, "--overrides", sizes, "-o", str(path)]
    _ensure(path, path, ["compile", *arguments, "--", str(folder)])
    return path


@contextlib.contextmanager
def _locked(entry: Path, source: str) -> Iterator[None]:
    """The lock's file names the source, for `llmc cache list`."""
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        file = entry.with_suffix(".lock").open("ab", buffering=0)
    except OSError as error:
        raise LlmcError(
            f"cannot write to the cache {cache_home()}: {error.strerror}. Set LLMC_HOME to a folder that you can write."
        ) from error
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("Waiting for another llmc that is building the same thing", file=sys.stderr)
            fcntl.flock(file, fcntl.LOCK_EX)
        with contextlib.suppress(OSError):  # the build will explain a full disk
            file.truncate(0)
            file.write(os.fsencode(source))
        yield


def _ensure(product: Path, entry: Path, arguments: list[str]) -> None:
    """Run `llmc ARGUMENTS` unless `product`, which it puts in place atomically, is there."""
    if product.exists():
        return
    with _locked(entry, arguments[-1]), tempfile.NamedTemporaryFile("r", encoding="utf-8") as cause:
        if product.exists():
            return
        with start_module("llmc", arguments, {ERROR_FILE_VARIABLE: cause.name}, stdout=2) as child:
            try:
                child.wait()
            finally:
                child.terminate()  # if we were interrupted, it clears away its partial files
        if child.returncode:
            raise LlmcError(cause.read() or f"`llmc {arguments[0]}` failed with status {child.returncode}.")
