"""The formats that only imported checkpoints have, in each kernel that reads a matrix."""

from dataclasses import replace

import numpy as np
import pytest

from llmc.compiler.kernels.signatures import EMBED
from llmc.targets import cpu_archs
from llmc.weight_format import FP4, FP8, KERNEL_FORMATS, NL4, NVFP4, MatrixFormat
from tests.compiler.kernels import test_experts, test_linear
from tests.compiler.kernels.harness import DTYPES, Build, assert_same_bits, assert_within, device_for
from tests.compiler.kernels.matrices import random_matrix
from tests.compiler.kernels.test_linear import VARIANTS, Layer, whole_inputs

# Each coding, each arrangement of planes, and small groups with and without zeros.
SAMPLED = (
    *(NVFP4, NL4, FP8, MatrixFormat.of_bits(5, zeros=True)),
    *(MatrixFormat.of_bits(bits, zeros=bits == 2, group=16) for bits in (2, 3, 6)),
)


def cases(gpu=True):
    best, *others = cpu_archs()
    chosen = [(Build(arch, "float16", formats=SAMPLED), []) for arch in (best, *{"x86-64-v3"} & set(others))]
    kinds = [*((best, dtype) for dtype in DTYPES), *((arch, "float16") for arch in others)]
    everything = (Build(arch, dtype, formats=KERNEL_FORMATS) for arch, dtype in kinds)
    chosen += [(build, [pytest.mark.soak]) for build in everything]
    if gpu:
        chosen += [(Build("cuda", "float16", formats=SAMPLED), [pytest.mark.gpu])]
        chosen += [(Build("cuda", dtype, formats=(FP4, *SAMPLED)), [pytest.mark.gpu]) for dtype in list(DTYPES)[1:]]
    return [
        pytest.param(build, format, id=f"{build.name}-{format.element}-{format.group}{'z' * format.zeros}", marks=marks)
        for build, marks in chosen
        for format in build.formats
    ]


each_format = pytest.mark.parametrize(("build", "format"), cases())


@each_format
def test_in_linear(build, format):
    device = device_for(build)
    for outputs, width in ((8, 8), (40, 80), (200, 584)):
        layer = Layer(device, format, outputs, width)
        for tokens in (1, 2, 3, 5, 9, 13, 17, 65) if device.is_cpu else (1, 3, 9, 17, 65, 300):
            x = whole_inputs(layer.rng, tokens, width, format.group)
            layer.check(x.astype(layer.input_dtype), exact_inputs=True)
    layer = Layer(device, format, 136, 192, VARIANTS[4])
    layer.check(*layer.inputs(7))


@pytest.mark.parametrize(("build", "format"), [case for case in cases() if case.values[0].arch == "cuda"])
def test_the_kernels_for_large_matrices(build, format):
    """Those of Hopper for few tokens and for many. On other GPUs the last size goes to cuBLAS."""
    for options, outputs, width, counts in (
        (VARIANTS[3], 136, 4096, (1, 3, 9)),
        (VARIANTS[7], 72, 8448, (1, 8, 16)),
        (VARIANTS[1], 8456, 136, (20, 50, 130)),
        (VARIANTS[0], 136, 320, (1030,)),
    ):
        layer = Layer(device_for(build), format, outputs, width, options)
        for tokens in counts:
            layer.check(*layer.inputs(tokens))


@pytest.mark.parametrize(("build", "format"), cases(gpu=False))
def test_extreme_codes_do_not_overflow(build, format):
    for code in {"fp4": (7, 15), "fp8": (126, 254)}.get(format.element, (0, 2**format.bits - 1)):
        test_linear.test_extreme_codes_do_not_overflow(build, format, code, 128)


@pytest.mark.parametrize(("build", "format"), cases(gpu=False))
def test_bits_do_not_depend_on_the_batch(build, format):
    layer = Layer(device_for(build), format, 104, 328, VARIANTS[3])
    x, _ = layer.inputs(100)
    assert_same_bits(np.concatenate([layer.run(piece) for piece in np.split(x, np.cumsum(range(1, 14)))]), layer.run(x))


@each_format
def test_in_experts(build, format):
    other = build.formats[build.formats.index(format) - 1]
    for options in (replace(test_experts.EVERYTHING, down=other), test_experts.Options(hidden=416, inner=352)):
        test_experts.Layer(device_for(build), replace(options, up=format)).check_counts((1, 3, 17, 70))


@each_format
def test_in_embed(build, format):
    device, ids = device_for(build), np.arange(75, dtype=np.int32)
    table = random_matrix(device, np.random.default_rng(0), format, len(ids), 136)
    out = device.empty((len(ids), 136), np.float32)
    device.run(EMBED, out, ids=ids, last_tokens=ids, table=table.arguments, vocab=len(ids))
    # A GPU keeps each zero times its scale, in the library's dtype.
    rounding = test_linear.precision(device.act) * np.abs(table.weights).max() * format.zeros
    assert_within(device.get(out), table.weights[:75, :136], 1e-7 + rounding)


def test_a_format_that_the_library_lacks_is_an_error():
    with pytest.raises(RuntimeError, match="no kernels"):
        Layer(device_for(Build(cpu_archs()[0], "float16")), NL4, 32, 64).run(np.ones((1, 64), np.float32))
