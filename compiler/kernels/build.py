"""Compiles a back end's sources to object files, each at most once."""

import fcntl
import functools
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from types import ModuleType

from tvm_ffi import libinfo

from llmc.compiler.kernels import cpu, cuda, header
from llmc.compiler.kernels.sizes import Formats, HeadShape
from llmc.compiler.kernels.tools import cxx, run_tool
from llmc.files import cache_home, replacing
from llmc.progress import tracked
from llmc.targets import Target
from llmc.weight_format import FP4, KERNEL_FORMATS, USUAL_FORMATS

FOLDER = Path(__file__).parent
DTYPE_CODES = {"float32": 0, "float16": 1, "bfloat16": 2}
_CHOOSES_FORMAT = re.compile(r"\bwith_\w*(format|tile)\(")


def backend(target: Target) -> ModuleType:
    """The package that has the target's sources, flags and scratch sizes."""
    return {"cpu": cpu, "cuda": cuda}[target.device]


def host_command() -> list[str]:
    return [cxx(), "-std=c++17", "-fPIC", "-fvisibility=hidden"]


def compile_command(target: Target, dtype: str) -> list[str]:
    return backend(target).compile_command(target.arch, dtype, host_command())


def ffi_includes() -> list[str]:
    return [libinfo.find_include_path(), libinfo.find_dlpack_include_path()]


class ObjectStore:
    """Object files, named by a hash of all that goes into them."""

    def __init__(self, target: Target, spare: Path) -> None:
        """They are kept in llmc's cache, or in `spare` if that cannot be written."""
        self._folder = cache_home() / "objects"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError:
            self._folder = spare
        if not os.access(self._folder, os.W_OK):
            self._folder = spare
        self._tools = [run_tool([cxx(), "--version"])]
        if target.device == "cuda":
            self._tools += [run_tool([cuda.nvcc(), "--version"]), os.environ.get("NVCC_APPEND_FLAGS", "")]

    def get(self, name: str, inputs: object, make: Callable[[Path], object]) -> Path:
        """Calls `make` if the object is missing. Another process that wants the same one waits for it."""
        output = self._folder / f"{name}-{hashlib.sha256(repr((inputs, self._tools)).encode()).hexdigest()[:24]}.o"
        if not output.exists():
            with (lock := output.with_suffix(".lock")).open("w") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                if not output.exists():
                    with replacing(output) as partial:
                        make(partial)
                lock.unlink(missing_ok=True)
        return output


def _formats_macro(target: Target, source: Path, formats: Formats) -> list[str]:
    """Which formats the source is to have kernels for; see with_format() in backend.h."""
    if not _CHOOSES_FORMAT.search(source.read_text(encoding="utf-8")):
        return []
    needed, usual = (*formats.dense, *formats.experts), {*USUAL_FORMATS, FP4}
    if source.suffix == ".cu" and source.stem.startswith("experts"):
        needed = formats.experts
    elif source.suffix == ".cu" and source.stem.startswith(("gemv", "gemm")):
        needed, usual = formats.dense, {*USUAL_FORMATS}
    chosen = {format.model_copy(update={"permuted": False}) for format in needed}
    return [
        f"-DLLMC_FORMATS={sum(1 << KERNEL_FORMATS.index(format) for format in (usual if chosen <= usual else chosen))}"
    ]


def _jobs(target: Target, dtype: str, shapes: Iterable[HeadShape], formats: Formats) -> list[tuple[list[str], Path]]:
    """A command for each source, with only the macros that it needs, so that many libraries can share the object."""
    # The common sources get no instruction-set flags and are linked first, so the library opens on any processor.
    host, compiler = [*host_command(), "-O2"], compile_command(target, dtype)
    typed, shapes = f"-DLLMC_DTYPE={DTYPE_CODES[dtype]}", sorted(shapes)
    listed = " ".join(f"X({shape.namespace}, {', '.join(str(int(field)) for field in shape)})" for shape in shapes)
    jobs = [
        ([*host, *(f"-isystem{path}" for path in ffi_includes())], FOLDER / "common/exports.cc"),
        ([*host, typed, f"-DLLMC_HEAD_SHAPES(X)={listed}"], FOLDER / "common/dispatch.cc"),
    ]
    for source in sorted((FOLDER / target.device).rglob("*.c[cu]")):
        if source.stem.startswith("attention"):
            for shape in shapes:
                macros = [f"-DLLMC_{name.upper()}={int(value)}" for name, value in shape._asdict().items()]
                jobs.append(([*compiler, typed, f"-DLLMC_STACK={shape.namespace}", *macros], source))
        elif source.stem in backend(target).WITHOUT_DTYPE:
            jobs.append((compiler, source))
        else:
            jobs.append(([*compiler, typed, *_formats_macro(target, source, formats)], source))
    return jobs


def build_objects(
    target: Target,
    dtype: str,
    shapes: Iterable[HeadShape],
    store: ObjectStore,
    unused: tuple[str, ...] = (),
    formats: Formats = Formats(),  # noqa: B008
    shown: bool = False,
) -> list[Path]:
    """The hand-written kernels, in the order in which to link them. Attention is compiled for each of `shapes`.

    `unused` are the symbols of the optional operations to leave out. `shown` shows the progress.
    """
    jobs = [
        (command, source)
        for command, source in _jobs(target, dtype, shapes, formats)
        if not source.stem.startswith(unused)
    ]
    generated, folders = header.sources(), [FOLDER / "common", FOLDER / target.device]
    headers = [path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.*h"))]
    shared = hashlib.sha256(repr((headers, generated)).encode()).hexdigest()

    with tempfile.TemporaryDirectory(prefix="llmc-") as written:
        for name, text in generated.items():
            Path(written, name).write_text(text, encoding="utf-8")
        includes = [f"-I{folder}" for folder in (*folders, written)]

        def compile_to(command: list[str], source: Path, output: Path) -> None:
            run_tool([*command, *includes, "-c", str(source), "-o", str(output)])

        def build(command: list[str], source: Path) -> Path:
            inputs = (command, shared, source.read_bytes())
            return store.get(source.stem, inputs, functools.partial(compile_to, command, source))

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects = [pool.submit(build, *job) for job in jobs]
            try:
                for done in tracked(as_completed(objects), "Compiling kernels", len(jobs)) if shown else objects:
                    done.result()
            finally:
                pool.shutdown(cancel_futures=True)  # after an error or Ctrl-C
            return [done.result() for done in objects]


def link(target: Target, objects: list[Path], output: Path) -> None:
    flags = backend(target).link_flags()
    run_tool([cxx(), "-shared", "-o", str(output), *map(str, objects), "-pthread", "-Wl,-z,noexecstack", *flags])


def data_object(section: str, data: bytes, folder: Path) -> Path:
    """An object file that holds `data` as a section of its own."""
    source, output = folder / "data.s", folder / "data.o"
    rows = (",".join(map(str, data[start : start + 64])) for start in range(0, len(data), 64))
    source.write_text(f'.section {section},"a"\n' + "".join(f".byte {row}\n" for row in rows))
    run_tool([cxx(), "-c", str(source), "-o", str(output)])
    return output
