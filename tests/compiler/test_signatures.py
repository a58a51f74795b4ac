"""The table of signatures: calling by keyword, keeping writes, and finding the sources."""

import re
import shutil

import pytest

from llmc.compiler.kernels import build, header
from llmc.compiler.kernels.arguments import In, InOut, Op, Out
from llmc.compiler.kernels.sizes import HeadShape
from llmc.targets import choose_target

WRITE = Op("write", x=In("f32", "rows, width"), state=InOut("f32"), step=int, gain=1.0, out=Out("f32"))


def test_a_misspelt_or_missing_argument_is_named():
    assert [value for _, value in WRITE.bind({"step": 3, "state": "s", "x": "x"})] == ["x", "s", 3, 1.0]
    with pytest.raises(TypeError, match="Write has no argument gian"):
        list(WRITE.bind({"x": "x", "state": "s", "step": 3, "gian": 2}))
    with pytest.raises(TypeError, match="Write needs the argument step"):
        list(WRITE.bind({"x": "x", "state": "s"}))


def test_a_declared_argument_reaches_the_struct_and_the_export(monkeypatch):
    monkeypatch.setattr(header, "HAND_WRITTEN", [WRITE])
    sources = header.sources()
    fields = re.search(r"struct Write \{(.*?)\};", sources["abi.h"], re.DOTALL)[1]
    assert " ".join(fields.split()) == (
        "const float* x; float* state; int step; float gain; float* out; int rows; int width;"
    )
    assert "call_write(Tensor x, Tensor state, int step, float gain, Tensor out)" in sources["exports.inc"]


def test_calls_that_only_write_state_stay_and_keep_their_order():
    from tvm.relax.frontend import nn

    from llmc.compiler import graph
    from llmc.compiler.nn.ops import Trace
    from llmc.compiler.passes import pipeline

    trace, rows = Trace(build.backend(choose_target("cpu")), "float16", {}), nn.spec.Tensor((4, 8), "float32")

    def step(x, first, second):
        for number, state in enumerate((first, second, first), start=101):
            trace.call(WRITE, x.shape, x=x, state=state, step=number)
        return x

    method = graph._method(trace, step, {"x": rows, "first": rows, "second": rows})
    script = pipeline.run(pipeline.PLANNING, graph._export([], {"step": method}, trace)[0]).script()
    assert re.findall(r"llmc_write.*?\b(10\d)\b", script) == ["101", "102", "103"]
    assert "llmc_after" not in script


def test_sources_and_headers_in_subfolders_are_built_and_hashed(tmp_path, monkeypatch):
    class Store:
        def get(self, name, inputs, make):
            return name, repr(inputs)

    def objects():
        return dict(build.build_objects(choose_target("cpu"), "float16", [HeadShape(64)], Store()))

    folder = shutil.copytree(build.FOLDER, tmp_path / "kernels")
    monkeypatch.setattr(build, "FOLDER", folder)
    before = objects()
    (folder / "cpu/deep").mkdir()
    for name in ("embed.cc", "norm.h"):
        (folder / "cpu" / name).rename(folder / "cpu/deep" / name)
    moved = objects()
    assert moved.keys() == before.keys()
    (folder / "cpu/deep/norm.h").write_text("// changed")
    assert objects()["normalize"] != moved["normalize"]
