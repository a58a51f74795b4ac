"""When an MLP leaves the layout of its inner tensor to the kernels."""

import pytest

from llmc.compiler.graph import trace_model
from llmc.compiler.kernels.signatures import LINEAR
from llmc.compiler.nn.ops import Trace
from llmc.config import ModelConfig
from llmc.targets import choose_target


@pytest.mark.parametrize(
    ("scheme", "shape", "options", "private"),
    [
        ("q4f16_1", {}, {}, True),
        ("q0f16", {}, {}, False),
        ("q4f16_1", {"intermediate_size": 96}, {}, False),
        ("q4f16_1", {"model_type": "gpt2"}, {}, False),
        ("q4f16_1", {}, {"lora_rank": 16}, False),
        ("q4f16_1", {}, {"int8_activations": True}, False),
        ("q4f16_1", {}, {"capture": "*"}, False),
    ],
)
def test_it_is_private_only_where_both_kernels_can_take_that(build, monkeypatch, scheme, shape, options, private):
    call, flags = Trace.call, []

    def noting(trace, op, *arguments, **values):
        flags.extend(key for key in ("private_out", "private_x") if op is LINEAR and values.get(key))
        return call(trace, op, *arguments, **values)

    monkeypatch.setattr(Trace, "call", noting)
    trace_model(ModelConfig.load(build.converted(scheme, **shape)), choose_target("cuda", "sm_90"), **options)
    assert flags == ["private_out", "private_x"] * 2 * private
