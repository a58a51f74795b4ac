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


def sum_squares(qkv: Tensor, tokens: Expr, width: Expr) -> Tensor:
    """Of each token's queries, and of its keys. It is apart from `wide_norm` so that ranks can add theirs between."""
    i = te.reduce_axis((0, width // 3), "i")

    def entry(token: Expr, part: Expr) -> Expr:
        value = _float(qkv[token, part * (width // 3) + i])
        return te.sum(value * value, axis=i)

    return te.compute((tokens, 2), entry)


def wide_norm(
    qkv: Tensor,
    squares: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    whole_width: Expr,
    eps: Expr,
    tokens: Expr,
    width: Expr,
    part: Expr,
) -> Tensor:
    """An RMS norm of the queries over all heads together, and one of the keys. The values are copied."""

    def entry(token: Expr, i: Expr) -> Expr:
        def normed(which: int, weight: Tensor) -> Expr:
            factor = 1.0 / te.sqrt(squares[token, which] / _float(whole_width) + eps)
            return _float(qkv[token, i]) * factor * weight[i - which * part]

        keys_or_values = tirx.if_then_else(i < 2 * part, normed(1, key_weight), _float(qkv[token, i]))
        return tirx.if_then_else(i < part, normed(0, query_weight), keys_or_values)

    return te.compute((tokens, width), entry)
