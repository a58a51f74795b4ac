"""`llmc compile`: what goes into a library, and what it refuses."""

import functools
import os
import re
import shutil
import struct
import subprocess

import pytest
from click.testing import CliRunner

from llmc.cli import main
from llmc.compiler.kernels import cuda, header
from llmc.compiler.kernels.build import FOLDER, _jobs
from llmc.compiler.kernels.sizes import Formats, HeadShape
from llmc.compiler.kernels.tools import run_tool
from llmc.errors import LlmcError
from llmc.metadata import _section, read_metadata
from llmc.targets import choose_target


def compile_(*arguments):
    return CliRunner().invoke(main, ["compile", *map(str, arguments)])


@pytest.fixture
def config(build, tmp_path):
    """A config with no weights beside it."""
    return shutil.copy(build().folder / "llmc-config.json", tmp_path)


def test_a_config_alone_compiles_with_overrides_and_dumps(config, tmp_path):
    library, dump = tmp_path / "模型 lib.so", tmp_path / "dump"
    result = compile_(config, "--device", "cpu", "--overrides", "max_batch_size=3", "--debug-dump", dump, "-o", library)
    assert result.exit_code == 0, result.output
    assert read_metadata(library).size("max_batch_size") == 3
    assert "llmc_attention" in (dump / "00-traced.py").read_text()
    assert (dump / "metadata.json").exists()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--device", "metal"], "unknown device 'metal'"),
        (["--device", "cuda", "--arch", "sm_61"], "sm_61 is too old"),
        (["--device", "cpu", "--arch", "x86_64-v3"], "Try x86-64-v3"),
        (["--overrides", "prefil_chunk_size=64"], "Did you mean prefill_chunk_size?"),
        (["--overrides", "max_batch_size=4,prefill_chunk_size=64"], "Separate overrides with semicolons"),
        (["--overrides", "tensor_parallel_shards=9"], "tensor_parallel_shards"),
    ],
)
def test_bad_flags_are_named_and_spoil_no_earlier_library(config, tmp_path, flags, said):
    library = tmp_path / "lib.so"
    library.write_text("earlier")
    result = compile_(config, *flags, "-o", library)
    assert result.exit_code == 1 and said in result.stderr and "Traceback" not in result.stderr
    assert library.read_text() == "earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["lib.so", "llmc-config.json"]


def test_an_output_that_is_no_regular_file_is_left_as_it_is(config, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    result = compile_(config, "--device", "cpu", "-o", pipe)
    assert result.exit_code == 1 and "is a device, pipe or socket" in result.stderr and pipe.is_fifo()


def test_a_missing_compiler_is_named(config, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no-such-compiler was not found" in compile_(config, "--device", "cpu", "-o", tmp_path / "lib.so").stderr


def test_bfloat16_is_refused_for_a_card_without_it():
    with pytest.raises(LlmcError, match=r"sm_75 has no bfloat16.*q4f16_1"):
        cuda.compile_command("sm_75", "bfloat16", ["g++"])


CUBIN = 2  # PTX is 1


def fatbin_entries(data):
    """Each piece of GPU code's kind and architecture."""
    for start in re.finditer(rb"\x50\xed\x55\xba\x01\x00\x10\x00", data):
        at = start.end() + 8
        end = at + struct.unpack_from("<Q", data, start.end())[0]
        while at < end:
            kind, header, size, arch = struct.unpack_from("<H2xIQ12xI", data, at)
            yield kind, arch
            at += header + size


needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit")
soak = functools.partial(pytest.param, marks=pytest.mark.soak)


def compile_sources(number, dtype, head_dim, pattern, folder, *flags):
    """Runs the commands that a library's build would for the sources that match, with `flags` in place of -c."""
    for name, text in header.sources().items():
        (folder / name).write_text(text)
    includes = [f"-I{path}" for path in (FOLDER / "common", FOLDER / "cuda", folder)]
    jobs = _jobs(choose_target("cuda", f"sm_{number}"), dtype, [HeadShape(head_dim)], Formats())
    jobs = [(command, source) for command, source in jobs if source.match(pattern)]
    assert jobs
    for command, source in jobs:
        run_tool([*command, *includes, *flags, str(source), "-o", str(folder / "unused")])


def check_shared_memory(number, dtype, head_dim, pattern, folder):
    """Runs only nvcc's front end, where launch() asserts that a kernel's shared memory fits the architecture."""
    compile_sources(number, dtype, head_dim, pattern, folder, "--fdevice-syntax-only", "--ptx")


@needs_nvcc
@pytest.mark.parametrize(("dtype", "number"), [("float16", 75), ("bfloat16", 86)])
def test_kernels_use_only_the_instructions_of_older_architectures(dtype, number, tmp_path):
    """These sources have code for each generation. Unoptimized, they get through the assembler much sooner."""
    for pattern in ("gem[mv].cu", "attention_*.cu"):
        compile_sources(number, dtype, 64, pattern, tmp_path, "--cubin", "--Ofast-compile=max")


@needs_nvcc
def test_kernels_fit_the_shared_memory_of_sm_120(tmp_path):
    """It is newer than Hopper, but has under half of its shared memory."""
    check_shared_memory(120, "float16", 128, "gem[mv].cu", tmp_path)


@needs_nvcc
@pytest.mark.soak
@pytest.mark.parametrize("number", [75, 80, 86, 89, 90, 100, 120])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_kernels_fit_the_shared_memory_of_every_architecture(number, dtype, tmp_path):
    check_shared_memory(number, dtype, 8, "gem*.cu", tmp_path)
    for head_dim in (64, 128, 256):
        check_shared_memory(number, dtype, head_dim, "attention_*.cu", tmp_path)


@needs_nvcc
@pytest.mark.parametrize(
    ("scheme", "number", "optimized"),
    [
        ("q4f16_1", 90, False),
        *(soak("q4f16_1", number, True) for number in (75, 90, 120)),
        *(soak("q4bf16_1", number, True) for number in (86, 100)),
    ],
)
def test_a_cuda_library_holds_gpu_binaries_and_nothing_to_compile_at_load(
    build, monkeypatch, scheme, number, optimized
):
    """The kernels have three paths: before sm_80, from there on, and Hopper's."""
    if not optimized:  # it is never run. Compressed, its code is also quicker for the host compiler to embed.
        monkeypatch.setenv("NVCC_APPEND_FLAGS", "--Ofast-compile=max -Xfatbin=-compress-all")
    activations = {"activation_dtype": "int8"} if number == 90 else {}  # which adds kernels, and leaves none out
    library = build.library(build.converted(scheme), "cuda", f"sm_{number}", **activations)

    with library.open("rb") as file:
        assert set(fatbin_entries(_section(file, ".nv_fatbin"))) == {(CUBIN, number)}
    assert b"__global__ void" not in library.read_bytes()
    needed = subprocess.run(["readelf", "--dynamic", library], capture_output=True, text=True, check=True).stdout
    assert "libc.so" in needed and "libcu" not in needed  # the driver, cuBLAS and NCCL are opened when needed
