"""The tensors that a weights file holds."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from llmc.architecture import Architecture
from llmc.quantization.quantized import group_count
from llmc.vision import PREFIX, EncoderArchitecture
from llmc.weights import DTYPES, WeightFormat

Layout = dict[str, tuple[np.dtype, tuple[int, ...]]]


class Module(NamedTuple):
    """A matrix or a norm of the decoder, or of the vision encoder."""

    kind: str  # its name without the layer
    layer: int | None
    shape: tuple[int, ...]  # [rows, columns], or a norm's [width]
    bias: bool = False
    in_encoder: bool = False

    @property
    def name(self) -> str:
        return PREFIX * self.in_encoder + (self.kind if self.layer is None else f"layers.{self.layer}.{self.kind}")

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) == 2

    def bits(self, format: WeightFormat) -> int:
        if not self.is_matrix or self.kind in ("positions", "patches"):
            return 0
        if self.in_encoder:
            return format.encoder_bits
        return format.embedding_bits if self.layer is None else format.bits

    def has_zeros(self, format: WeightFormat) -> bool:
        return format.zeros and self.layer is not None and not self.in_encoder

    def is_permuted(self, format: WeightFormat) -> bool:
        return format.permuted and self.kind in ("qkv", "out", "up") and not self.in_encoder


def modules(a: Architecture) -> Iterator[Module]:
    hidden, queries, keys = a.hidden_size, a.num_heads * a.head_dim, a.num_kv_heads * a.head_dim
    yield Module("embed", None, (a.vocab_size, hidden))
    if a.learned_positions:
        yield Module("positions", None, (a.learned_positions, hidden))
    norms = ["attention_norm", "mlp_norm"] + ["attention_post_norm", "mlp_post_norm"] * a.post_norms
    for layer in range(a.num_layers):
        yield from (Module(kind, layer, (hidden,), a.norm == "layer") for kind in norms)
        yield from (Module(kind, layer, (a.head_dim,)) for kind in ["query_norm", "key_norm"] * a.qk_norm)
        yield Module("qkv", layer, (queries + 2 * keys, hidden), a.qkv_bias)
        yield Module("out", layer, (hidden, queries), a.out_bias)
        yield Module("up", layer, (a.intermediate_size * (2 if a.gated_mlp else 1), hidden), a.mlp_bias)
        yield Module("down", layer, (hidden, a.intermediate_size), a.mlp_bias)
    yield Module("norm", None, (hidden,), a.norm == "layer")
    if not a.tied_embeddings:
        yield Module("head", None, (a.vocab_size, hidden))


def encoder_modules(a: EncoderArchitecture, decoder_width: int) -> Iterator[Module]:
    module, hidden = functools.partial(Module, in_encoder=True), a.hidden_size
    yield module("patches", None, (hidden, 3 * a.patch_size**2))
    yield module("places", None, (a.positions * hidden,))
    for layer in range(a.num_layers):
        yield from (module(kind, layer, (hidden,), a.norm == "layer") for kind in ("attention_norm", "mlp_norm"))
        yield from (module(kind, layer, (hidden,)) for kind in ["query_norm", "key_norm"] * a.qk_norm)
        yield module("qkv", layer, (3 * hidden, hidden), a.qkv_bias)
        yield module("out", layer, (hidden, hidden), True)
        yield module("up", layer, (a.intermediate_size, hidden), True)
        yield module("down", layer, (hidden, a.intermediate_size), True)
    if a.last_norm:
        yield module("norm", None, (hidden,), True)
    if a.projector == "linear":
        yield module("projector", None, (decoder_width, a.merged_size))
    else:
        yield module("projector_norm", None, (a.merged_size,), True)
        yield module("projector_up", None, (decoder_width, a.merged_size), True)
        yield module("projector", None, (decoder_width, decoder_width), True)


def _all_modules(architecture: Architecture, encoder: EncoderArchitecture | None) -> list[Module]:
    return [*modules(architecture), *(encoder_modules(encoder, architecture.hidden_size) if encoder else ())]


def weight_layout(name: str, shape: tuple[int, ...], bits: int, dtype: np.dtype) -> Layout:
    """Codes and scales or, without `bits`, the values themselves."""
    if not bits:
        return {f"{name}.weight": (dtype, shape)}
    rows, groups = shape[0], group_count(shape[1])
    return {f"{name}.codes": (DTYPES["U8"], (rows, groups * 4 * bits)), f"{name}.scales": (dtype, (rows, groups))}


def layout(architecture: Architecture, format: WeightFormat, encoder: EncoderArchitecture | None = None) -> Layout:
    tensors: Layout = {}
    dtype, float32 = np.dtype(format.dtype), DTYPES["F32"]
    for module in _all_modules(architecture, encoder):
        bits = module.bits(format)
        tensors |= weight_layout(module.name, module.shape, bits, dtype if module.is_matrix else float32)
        if bits and module.has_zeros(format):
            tensors[f"{module.name}.zeros"] = tensors[f"{module.name}.scales"]
        if bits and module.is_permuted(format):
            tensors[f"{module.name}.permutation"] = DTYPES["I32"], module.shape[1:]
        if module.bias:
            tensors[f"{module.name}.bias"] = float32, module.shape[:1]
    return tensors


def parameter_count(architecture: Architecture, encoder: EncoderArchitecture | None = None) -> int:
    return sum(
        math.prod(module.shape) + module.bias * module.shape[0] for module in _all_modules(architecture, encoder)
    )


def stored_bytes(tensors: Layout) -> int:
    return sum(dtype.itemsize * math.prod(shape) for dtype, shape in tensors.values())
