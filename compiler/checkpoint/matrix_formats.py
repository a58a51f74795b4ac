"""Gives each matrix the format of the checkpoint's modules that it is made of."""

from collections import Counter
from collections.abc import Callable, Sequence

from llmc.weight_format import Dtype, MatrixFormat, WeightFormat
from llmc.weight_specs import WeightSpec

_DIVISIBLE = ("qkv", "recurrent.in")  # their outputs are used as they are, so two matrices can give them
_WORTH_DIVIDING = 0.9  # of the matrix's bytes, since two take longer to start than one

# The formats of the modules that each of a matrix's extents comes from.
Found = Callable[[WeightSpec], Sequence[Sequence[MatrixFormat]]]


def stored_as(spec: WeightSpec, by_extent: Sequence[Sequence[MatrixFormat]], dtype: str) -> dict[str, MatrixFormat]:
    """Its entries in WeightFormat.matrices: one, or two if its first and last rows are best kept apart."""

    def piece(start: int, end: int) -> tuple[MatrixFormat, float]:
        format = MatrixFormat.holding(format for formats in by_extent[start:end] for format in formats)
        return format, format.bytes_per_weight(dtype) * sum(extent.length for extent in spec.rows[start:end])

    count = len(spec.rows)
    whole, least = piece(0, count)
    entries, least = {spec.name: whole}, least * _WORTH_DIVIDING
    for cut in range(1, count if spec.kind in _DIVISIBLE else 0):
        (first, first_bytes), (rest, rest_bytes) = piece(0, cut), piece(cut, count)
        if first_bytes + rest_bytes < least:
            entries, least = {spec.name: first, spec.from_extent(cut).name: rest}, first_bytes + rest_bytes
    return entries


def format_of(name: str, dtype: Dtype, specs: Sequence[WeightSpec], found: Found) -> WeightFormat:
    """The default is the quantized format that most weights have."""
    entries: dict[str, MatrixFormat] = {}
    weights: Counter[MatrixFormat] = Counter()
    for spec in (spec for spec in specs if spec.is_matrix and spec.quantizable):
        entries |= stored_as(spec, found(spec), dtype)
        weights[entries[spec.name]] += spec.size if spec.layer is not None else 1
    default = max(weights, key=lambda format: (format.bits > 0, weights[format]))
    whole = {spec.name for spec in specs if spec.layer is not None}
    exceptions = {key: format for key, format in entries.items() if format != default or key not in whole}
    encoder = {"vision.*": MatrixFormat.of_bits(8 if default.bits else 0)}  # as the schemes have it
    return WeightFormat(name=name, dtype=dtype, default=default, matrices=exceptions | encoder)
