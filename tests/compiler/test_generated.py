"""The operations that TVM generates, against float64. They come from a whole library, as a GPU host may lack TVM."""

import numpy as np
import pytest

from llmc.compiler.kernels.signatures import (
    ADD,
    CUT_PATCHES,
    MULTIPLY_SLICE,
    PART_SQUARES,
    ROPE_TABLE,
    SCALE_QUERIES,
    SUM_SQUARES,
    TO_ACTIVATIONS,
    WIDE_NORM,
)
from llmc.targets import cpu_archs
from tests import parity
from tests.compiler.kernels.harness import Build, Device, assert_within, precision


@pytest.fixture(scope="module", params=parity.DEVICES)
def device(request, build):
    library = build("q4f16_1", device=request.param).library
    return Device(Build("cuda" if request.param == "cuda" else cpu_archs()[0], "float16"), library)


def run(device, op, shape, dtype, **values):
    out = device.empty(shape, dtype)
    device.run(op, out, **values)
    return device.get(out)


def assert_rounds_to(device, actual, expected):
    assert_within(actual, expected, precision(device.act) * np.abs(expected) + 1e-6)


@pytest.mark.parametrize(("tokens", "pairs"), [(0, 8), (1, 32), (9, 5), (300, 64)])
def test_rope_table(device, tokens, pairs):
    positions = np.random.default_rng(0).integers(0, 131072, tokens, np.int32)
    frequencies = (10000.0 ** -(np.arange(pairs) / pairs)).astype(np.float32)
    angles = (positions.astype(np.float32)[:, None] * frequencies).astype(np.float64)
    out = run(
        device, ROPE_TABLE, (tokens, 2, pairs), np.float32, positions=positions, frequencies=frequencies, magnitude=1.25
    )
    assert_within(out, 1.25 * np.stack([np.cos(angles), np.sin(angles)], 1), precision(np.dtype("float32")))


def test_sums_and_casts_saturate(device):
    x, y = np.random.default_rng(0).normal(size=(2, 37, 72)).astype(np.float32)
    x[0, :2], y[0, :2], largest = (1e6, -1e6), (60000, -60000), float(np.finfo(device.act).max)
    narrowed = run(device, TO_ACTIVATIONS, x.shape, device.act, x=x)
    assert_rounds_to(device, narrowed, x.astype(np.float64).clip(-largest, largest))
    total = run(device, ADD, x.shape, device.act, x=narrowed, y=(y := y.astype(device.act)))
    assert_rounds_to(device, total, (narrowed.astype(np.float64) + y).clip(-largest, largest))


def test_multiply_slice(device):
    x, y = (np.random.default_rng(width).normal(size=(37, width)).astype(device.act) for width in (48, 144))
    out = run(device, MULTIPLY_SLICE, x.shape, device.act, x=x, y=y, first=96)
    assert_rounds_to(device, out, x.astype(np.float64) * y[:, 96:])


@pytest.mark.parametrize(("side", "patch", "blank_rows"), [(16, 4, 0), (30, 7, 1)])
def test_cut_patches(device, side, patch, blank_rows):
    pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    colours, across = np.float32([[0.4, 0.5, 0.6], [0.2, 0.3, 0.25]]), side // patch
    normed = (pixels[: across * patch, : across * patch] / 255 - colours[0]) / colours[1]
    rows = normed.reshape(across, patch, across, patch, 3).transpose(0, 2, 4, 1, 3).reshape(across**2, -1)
    expected = np.pad(rows, ((blank_rows, 0), (0, -rows.shape[1] % 64)))
    out = run(
        device,
        CUT_PATCHES,
        expected.shape,
        device.act,
        pixels=pixels,
        colours=colours,
        patch=patch,
        blank_rows=blank_rows,
    )
    assert_rounds_to(device, out, expected)


@pytest.mark.parametrize(("tokens", "queries", "keys", "clip"), [(1, 8, 8, 0.0), (17, 520, 104, 1.5)])
def test_a_norm_over_all_heads(device, tokens, queries, keys, clip):
    rng = np.random.default_rng(0)
    qkv = rng.normal(0, 2, (tokens, queries + 2 * keys)).astype(device.act)
    weights = {
        "query_weight": np.float32(rng.uniform(1, 2, queries)),
        "key_weight": np.float32(rng.uniform(1, 2, keys)),
    }
    exact = qkv.astype(np.float64)
    parts = np.split(exact, [queries, queries + keys], axis=1)[:2]
    squares = run(device, SUM_SQUARES, (tokens, 2), np.float32, qkv=qkv, **weights)
    np.testing.assert_allclose(squares.T, [(part**2).sum(1) for part in parts], rtol=1e-5)
    counts = {"all_queries": 2 * queries, "all_keys": 3 * keys}
    for part, weight, total, count in zip(parts, weights.values(), squares.T, counts.values(), strict=True):
        part *= weight / np.sqrt(total.astype(np.float64)[:, None] / count + 0.01)
    values = {"qkv": qkv, "squares": squares, "eps": 0.01, "clip": clip}
    out = run(device, WIDE_NORM, qkv.shape, device.act, **values, **weights, **counts)
    assert_rounds_to(device, out, exact.clip(-clip, clip) if clip else exact)


def test_part_squares(device):
    x = np.random.default_rng(0).normal(size=(9, 1552)).astype(np.float32)
    expected = (x.astype(np.float64) ** 2).reshape(9, 4, -1).sum(-1)
    assert_within(run(device, PART_SQUARES, (9, 4), np.float32, x=x), expected, 1e-5 * expected)


def test_scale_queries(device):
    qkv, positions = np.random.default_rng(0).normal(size=(4, 72)).astype(device.act), np.int32([0, 99, 100, 70000])
    expected = qkv.astype(np.float64)
    expected[:, :40] *= 1 + 0.25 * np.log1p(positions // 100)[:, None]
    arguments = {"qkv": qkv, "positions": positions, "query_width": 40, "growth": 0.25, "period": 100}
    assert_rounds_to(device, run(device, SCALE_QUERIES, qkv.shape, device.act, **arguments), expected)
