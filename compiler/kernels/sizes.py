"""The sizes that a back end's code depends on, and those that its scratch memory does, each at its largest."""

from typing import NamedTuple

from llmc.weight_format import MatrixFormat


class HeadShape(NamedTuple):
    """Attention is compiled once for each."""

    head_dim: int
    causal: bool = True

    @property
    def namespace(self) -> str:
        return f"{'causal' if self.causal else 'bidirectional'}_{self.head_dim}"


class Formats(NamedTuple):
    """The kernels that read matrices are compiled for each."""

    dense: tuple[MatrixFormat, ...] = ()
    experts: tuple[MatrixFormat, ...] = ()


class LinearSize(NamedTuple):
    tokens: int
    rows: int  # of the packed matrix
    columns: int
    width: int  # of the input
    bits: int
    float_out: bool = True  # otherwise the result has the type of the activations
    fp8: bool = False


class ExpertsSize(NamedTuple):
    tokens: int
    experts: int
    top_k: int
    hidden: int  # columns of the packed `up`
    inner: int  # columns of the packed `down`
    up_bits: int
    down_bits: int
    permuted: bool = False
    fp8: bool = False  # either matrix is


class AttentionSize(NamedTuple):
    tokens: int
    sequences: int
    heads: int
    kv_heads: int
    cached_dim: int
    context: int


class RecurrenceSize(NamedTuple):
    tokens: int
    heads: int
    conv_channels: int


class SampleSize(NamedTuple):
    rows: int
    stride: int
