"""Tiny models, each converted and compiled once a run."""

import contextlib
import fcntl
import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")

import pytest

from llmc.config import ModelConfig
from llmc.heads import HeadsConfig
from llmc.metadata import fingerprint
from llmc.runtime.deploy.deployment import prepare
from llmc.targets import choose_target


def pytest_addoption(parser):
    parser.addoption("--libraries", type=Path, help="keep compiled libraries in this folder, and use those in it")
    parser.addoption("--compile-for", metavar="ARCH", help="only compile the GPU tests' libraries, for another host")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--compile-for"):
        items[:] = [item for item in items if "build" in item.fixturenames and "kernels" not in item.path.parts]


def pytest_runtest_setup(item):
    arch = item.config.getoption("--compile-for")
    if item.get_closest_marker("hopper") and (arch or choose_target("cuda").arch) != "sm_90":
        pytest.skip("needs a Hopper GPU")


class Built(NamedTuple):
    checkpoint: Path
    folder: Path
    library: Path
    device: str  # as --device takes it

    @contextlib.contextmanager
    def executor(self, **options):
        from llmc.runtime.executor.executor import Executor

        executor = Executor(prepare(self.folder, model_lib=self.library, **{"device": self.device} | options))
        try:
            yield executor
        finally:
            executor.close()


class Builder:
    def __init__(self, root, libraries, compile_for):
        self.root, self.libraries, self.compile_for = root, libraries or root, compile_for

    def __call__(self, quantization="q0f32", *, model_type="llama", device="cpu", arch=None, shards=1, **shape):
        """`shape` holds transformers config keys. The ranks of a CUDA library share GPU 0."""
        checkpoint, folder = self.checkpoint(model_type, **shape), self.converted(quantization, model_type, **shape)
        library = self.library(folder, device, arch, tensor_parallel_shards=shards)
        return Built(checkpoint, folder, library, "cpu" if device == "cpu" else "cuda:" + ",".join("0" * shards))

    def converted(self, quantization, model_type="llama", **shape):
        from llmc.compiler.convert.weights import convert_weight
        from llmc.compiler.gen_config.config import gen_config

        checkpoint, folder = self.checkpoint(model_type, **shape), self.root / _key(model_type, shape, quantization)
        if not folder.exists():
            gen_config(str(checkpoint), folder, quantization)
            if not self.compile_for:
                convert_weight(str(checkpoint), folder, quantization)
        return folder

    def checkpoint(self, model_type="llama", **shape):
        if not (checkpoint := self.root / _key(model_type, shape)).exists():
            self._save(checkpoint, model_type, shape)
        return checkpoint

    def several(self, *variants, **shared):
        """For a test that needs more than one build: --compile-for stops a test at its first."""
        for variant in variants:
            with contextlib.suppress(pytest.skip.Exception):
                self(**shared | variant)
        return [self(**shared | variant) for variant in variants]

    def library(self, folder, device="cpu", arch=None, **overrides):
        """The library for any configured folder. `overrides` are those of `llmc compile`."""
        config = HeadsConfig.find(folder) or ModelConfig.load(folder)
        target = choose_target(device, arch or (self.compile_for if device == "cuda" else None))
        overrides = {key: value for key, value in overrides.items() if value != getattr(config, key, None)}
        flags = os.environ.get("NVCC_APPEND_FLAGS")
        path = self.libraries / f"{_key(fingerprint(config), target.model_dump(), overrides, flags)}.so"
        if not path.exists():
            from llmc.compiler.compile import compile_library

            with _locked(path.with_suffix(".lock")):
                if not path.exists():
                    compile_library(config, target, path, overrides)
        if self.compile_for:
            pytest.skip(f"compiled {path.name}")
        return path

    def _save(self, checkpoint, model_type, shape):
        import torch

        from tests import tiny

        if not self.compile_for:
            tiny.save_checkpoint(checkpoint, model_type, **shape)
            return
        with torch.device("meta"):
            model = tiny.tiny_model(model_type, **shape)
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(checkpoint)
        tiny.save_tokenizer(checkpoint)


@contextlib.contextmanager
def _locked(path):
    """A worker that needs the library that another is compiling waits for it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _key(*parts):
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


@pytest.fixture(scope="session")
def build(request, tmp_path_factory):
    """build("q4f16_1", shards=2, hidden_size=64) gives a Built; build.library(folder) compiles any folder."""
    option = request.config.getoption
    # pytest-xdist's workers share their libraries.
    shared = tmp_path_factory.getbasetemp().parent / "libraries" if "PYTEST_XDIST_WORKER" in os.environ else None
    return Builder(tmp_path_factory.mktemp("built"), option("--libraries") or shared, option("--compile-for"))
