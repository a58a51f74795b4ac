"""The sizes that a back end's code depends on, and those that its scratch memory does, each at its largest."""

from typing import NamedTuple

from llmc.abi import PAGE_TOKENS, ROTATED_COLUMNS
from llmc.errors import LlmcError
from llmc.metadata import round_up
from llmc.weight_format import MatrixFormat


class HeadShape(NamedTuple):
    """Attention is compiled once for each."""

    head_dim: int
    causal: bool = True
    latent_dim: int = 0
    fp8: bool = False

    @property
    def namespace(self) -> str:
        latent = f"_latent_{self.latent_dim}" if self.latent_dim else ""
        return f"{'causal' if self.causal else 'bidirectional'}_{self.head_dim}{latent}{'_fp8' * self.fp8}"

    @property
    def cached_dim(self) -> int:
        return round_up(self.head_dim, 32)

    def page_shape(self, kv_heads: int) -> tuple[int, ...]:
        """A head has keys and values, or latent keys alone."""
        return kv_heads, 1 if self.latent_dim else 2, PAGE_TOKENS * self.cached_dim

    def check(self) -> None:
        value_dim = self.latent_dim or self.head_dim
        wide = value_dim == 512 and self.head_dim <= 576
        if self.head_dim % 8 or value_dim % 8 or not (self.head_dim <= 256 or wide):
            raise LlmcError(
                f"llmc has no attention for keys of {self.head_dim} dimensions and values of {value_dim}. It takes "
                "multiples of 8 up to 256, heads of 512, and latents of 512 with up to 64 rotated dimensions."
            )


class Formats(NamedTuple):
    """The kernels that read matrices are compiled for each."""

    dense: tuple[MatrixFormat, ...] = ()
    experts: tuple[MatrixFormat, ...] = ()


def int8_bytes(rows: int, columns: int) -> int:
    """Of a matrix's INT8 copy, or of so many tokens' inputs to it: the codes, and a scale for each row."""
    return rows * (round_up(columns, ROTATED_COLUMNS) + 4)


class LinearSize(NamedTuple):
    tokens: int
    rows: int  # of the packed matrix
    columns: int
    width: int  # of the input
    bits: int
    float_out: bool = True  # otherwise the result has the type of the activations
    fp8: bool = False
    int8_copy: bool = False


class LoraSize(NamedTuple):
    """What LoRA's term takes comes on top of its matrix's scratch memory."""

    tokens: int
    rows: int  # of the packed matrix
    width: int  # of the input
    ranks: int  # of all segments together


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
