"""What each of signatures.GENERATED computes.

A function has its operation's name, and takes its arguments and the sizes of its named axes by keyword. It returns the
result in float32, which is then saturated to the declared type. An operation that `llmc bench --profile` shows above 2%
of a step should be written by hand: a generated CPU kernel has one thread.
"""

from typing import Any

from tvm import te, tirx

Tensor = Any  # TVM's
Expr = Any


def _float(value: Expr) -> Expr:
    return value.astype("float32")


def rope_table(positions: Tensor, frequencies: Tensor, magnitude: Expr, tokens: Expr, pairs: Expr) -> Tensor:
    """The cosines and then the sines of each token's angles, which all layers share."""

    def entry(token: Expr, part: Expr, pair: Expr) -> Expr:
        angle = _float(positions[token]) * frequencies[pair]
        # By name: angles reach 100,000 radians and more, where a GPU's fast approximations are useless.
        cosine, sine = (tirx.call_pure_extern("float32", name, angle) for name in ("cosf", "sinf"))
        return magnitude * tirx.if_then_else(part == 0, cosine, sine)

    return te.compute((tokens, 2, pairs), entry)


def to_activations(x: Tensor, rows: Expr, width: Expr) -> Tensor:
    return te.compute((rows, width), lambda row, i: x[row, i])


def add(x: Tensor, y: Tensor, rows: Expr, width: Expr) -> Tensor:
    return te.compute((rows, width), lambda row, i: _float(x[row, i]) + _float(y[row, i]))


def concatenate(x: Tensor, y: Tensor, rows: Expr, first: Expr, second: Expr, width: Expr) -> Tensor:
    return te.compute((rows, width), lambda row, i: tirx.if_then_else(i < first, x[row, i], y[row, i - first]))


def multiply_slice(x: Tensor, y: Tensor, first: Expr, rows: Expr, width: Expr, whole: Expr) -> Tensor:
    """x times the columns of y from `first` on."""
    return te.compute((rows, width), lambda row, i: _float(x[row, i]) * _float(y[row, first + i]))


def cut_patches(
    pixels: Tensor, colours: Tensor, patch: Expr, blank_rows: Expr, side: Expr, rows: Expr, width: Expr
) -> Tensor:
    """After `blank_rows` of zeros, a row is one patch as [3, patch, patch], normalized, and then zeros.

    Pixels beyond the last whole patch are unused.
    """

    def entry(row: Expr, i: Expr) -> Expr:
        across, area, index = side // patch, patch * patch, row - blank_rows
        y, x, colour = index // across * patch + i % area // patch, index % across * patch + i % patch, i // area
        value = (_float(pixels[y, x, colour]) / 255.0 - colours[0, colour]) / colours[1, colour]
        return tirx.if_then_else(tirx.all(index >= 0, colour < 3), value, tirx.const(0, "float32"))

    return te.compute((rows, width), entry)


def sum_squares(
    qkv: Tensor, query_weight: Tensor, key_weight: Tensor, tokens: Expr, width: Expr, queries: Expr, keys: Expr
) -> Tensor:
    """Of each token's queries, and of its keys. It is apart from `wide_norm` so that ranks can add theirs between."""
    i = te.reduce_axis((0, queries), "i")  # there are never more keys

    def entry(token: Expr, part: Expr) -> Expr:
        inside = tirx.any(part == 0, i < keys)
        value = tirx.if_then_else(inside, _float(qkv[token, part * queries + i]), tirx.const(0, "float32"))
        return te.sum(value * value, axis=i)

    return te.compute((tokens, 2), entry)


def wide_norm(
    qkv: Tensor,
    squares: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    all_queries: Expr,
    all_keys: Expr,
    eps: Expr,
    clip: Expr,
    tokens: Expr,
    width: Expr,
    queries: Expr,
    keys: Expr,
) -> Tensor:
    """An RMS norm of the queries over all heads together, and one of the keys. Then everything is clipped."""

    def entry(token: Expr, i: Expr) -> Expr:
        def normed(which: int, count: Expr, weight: Expr) -> Expr:
            return _float(qkv[token, i]) * (1.0 / te.sqrt(squares[token, which] / _float(count) + eps)) * weight

        key = normed(1, all_keys, key_weight[i - queries])
        key_or_value = tirx.if_then_else(i < queries + keys, key, _float(qkv[token, i]))
        value = tirx.if_then_else(i < queries, normed(0, all_queries, query_weight[i]), key_or_value)
        return tirx.if_then_else(clip > 0, te.max(-clip, te.min(value, clip)), value)

    return te.compute((tokens, width), entry)


def part_squares(x: Tensor, tokens: Expr, width: Expr) -> Tensor:
    """The sum of squares of each quarter of a row. Four floats are the least that the ranks can gather."""
    i = te.reduce_axis((0, width // 4), "i")

    def entry(token: Expr, part: Expr) -> Expr:
        value = x[token, part * (width // 4) + i]
        return te.sum(value * value, axis=i)

    return te.compute((tokens, 4), entry)


def scale_queries(
    qkv: Tensor, positions: Tensor, query_width: Expr, growth: Expr, period: Expr, tokens: Expr, width: Expr
) -> Tensor:
    """Queries are multiplied by 1 + growth * ln(1 + position // period). The keys and values are copied."""

    def entry(token: Expr, i: Expr) -> Expr:
        factor = 1.0 + growth * te.log(_float(1 + positions[token] // period))
        return _float(qkv[token, i]) * tirx.if_then_else(i < query_width, factor, tirx.const(1, "float32"))

    return te.compute((tokens, width), entry)
