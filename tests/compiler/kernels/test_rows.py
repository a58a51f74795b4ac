"""The operations that treat each token by itself: embed, normalize, join and gather_rows."""

import numpy as np
import pytest

from llmc.compiler.kernels.signatures import EMBED, GATHER_ROWS, JOIN, NORMALIZE
from tests.compiler.kernels.harness import (
    TOKEN_COUNTS,
    Build,
    assert_same_bits,
    assert_within,
    builds,
    device_for,
    normed,
    precision,
)
from tests.compiler.kernels.matrices import random_matrix


@pytest.mark.parametrize("kind", ["q4", "q8", "plain"])
@pytest.mark.parametrize("build", builds())
def test_embed(build: Build, kind: str) -> None:
    device, rng = device_for(build), np.random.default_rng(0)
    vocab, width, scale = 75, 136, 1.5
    table = random_matrix(device, rng, kind, vocab, width)
    last_tokens = np.array([74, 0, 33], np.int32)
    replacements = rng.normal(size=(4, width)).astype(np.float32)
    for tokens in TOKEN_COUNTS:
        ids = rng.integers(-3, vocab + 4, tokens, np.int32)
        real = np.where(ids < 0, last_tokens[np.clip(-1 - ids, 0, 2)], ids)
        residual = rng.normal(size=(tokens, width)).astype(np.float32)
        for extra, added in ((replacements, residual), (replacements, None), (None, residual), (None, None)):
            rows = np.concatenate([scale * table.weights[:vocab, :width], 0 * replacements if extra is None else extra])
            out = device.empty((tokens, width), np.float32)
            device.run(
                EMBED,
                out,
                ids=ids,
                last_tokens=last_tokens,
                table=table.arguments,
                vocab=vocab,
                scale=scale,
                replacements=extra,
                residual=added,
            )
            assert_within(device.get(out), rows[real] + (0 if added is None else added), 1e-6, tokens)


@pytest.mark.parametrize("build", builds(("float16",)))
def test_normalize(build: Build) -> None:
    device, rng = device_for(build), np.random.default_rng(0)
    for tokens, width in zip(TOKEN_COUNTS, (4096, 8, 24, 576, 72, 136, 1000, 64, 40, 200, 16), strict=True):
        x, residual = rng.normal(2, 0.5, (2, tokens, width)).astype(np.float32)
        x[0] *= 1e-3  # where eps matters
        weight, bias = rng.normal(size=(2, width)).astype(np.float32)
        for shift, added in ((None, None), (None, residual), (bias, None), (bias, residual)):
            out = device.empty(x.shape, np.float32)
            device.run(NORMALIZE, out, x=x, norm={"weight": weight, "bias": shift, "eps": 1e-5}, residual=added)
            assert_within(device.get(out), normed(x, weight, shift, 1e-5) + (0 if added is None else added), 1e-5)


@pytest.mark.parametrize("build", builds(("float16",)))
def test_join(build: Build) -> None:
    device, rng = device_for(build), np.random.default_rng(0)
    for case, width in enumerate((5376, 8, 2816, 72, 16384, 4096, 136, 8200) * 2):
        stream, x, other = rng.normal(1, 2, (3, 1 + case, width)).astype(np.float32)
        x[0] *= 1e-3  # where eps matters
        stream[-1, 0] = 1e6  # more than float16 holds
        weights, bias = rng.normal(size=(4, width)).astype(np.float32), rng.normal(size=width).astype(np.float32)
        norms = [{"weight": weight, "bias": bias if case % 5 == 3 else None, "eps": 1e-5} for weight in weights]
        given, result = {"x": x, "norm": norms[0]}, x
        if case % 3 == 2:
            given |= {"other": other, "x_norm": norms[1], "other_norm": norms[2]}
            result = normed(x, **norms[1]) + normed(other, **norms[2])
        joined = stream + normed(result, **norms[0])
        if case % 2:
            given["scale"], joined = np.array([0.25], np.float32), joined / 4
        if case < 8:
            given["next_norm"] = norms[3]
        largest = np.finfo(device.act).max
        expected = normed(joined, **norms[3]) if case < 8 else joined.clip(-float(largest), float(largest))
        stream, out = device.put(stream), device.empty(x.shape, device.act)
        device.run(JOIN, out, stream=stream, **given)
        assert_within(device.get(stream), joined, 2e-5 + 2e-6 * abs(joined), case)
        assert_within(device.get(out), expected, 2e-5 + precision(device.act) * abs(expected), case)


@pytest.mark.parametrize("build", builds(("float16",)))
def test_gather_rows(build: Build) -> None:
    device, rng = device_for(build), np.random.default_rng(0)
    for dtype in (np.float32, device.act):
        x = rng.normal(size=(50, 72)).astype(dtype)
        for count in (0, *TOKEN_COUNTS):
            rows, out = rng.integers(0, 50, count, np.int32), device.empty((count, 72), dtype)
            device.run(GATHER_ROWS, out, x=x, words=x[0].nbytes // 4, rows=rows)
            assert_same_bits(device.get(out), x[rows])
