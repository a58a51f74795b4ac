"""Attention over a paged KV cache."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tvm.relax.frontend import nn

from llmc import architecture
from llmc.abi import PAGE_TOKENS
from llmc.compiler.kernels.signatures import ATTENTION
from llmc.compiler.kernels.sizes import AttentionSize
from llmc.compiler.nn import splits
from llmc.compiler.nn.block import Block
from llmc.compiler.nn.layers import Norm
from llmc.compiler.nn.ops import Trace
from llmc.metadata import CacheGroup, Split, round_up
from llmc.weight_specs import WeightSpec


class MixerInputs(NamedTuple):
    """What a step gives one layer's mixer."""

    step: Mapping[str, nn.Tensor]  # see llmc/abi.py; `slots` and `sequences` are those of the layer's page table
    ropes: Mapping[architecture.Rope, nn.Tensor]  # the step's rotations, for each kind of RoPE in the model
    cache: nn.Tensor  # of the layer's cache group
    cache_layer: int  # its place in that group


def cached_dim(head_dim: int) -> int:
    return round_up(head_dim, 32)


def page_shape(kv_heads: int, head_dim: int) -> tuple[int, ...]:
    return kv_heads, 2, PAGE_TOKENS * cached_dim(head_dim)


class Attention(Block):
    def __init__(self, spec: architecture.Attention, weights: Iterable[WeightSpec], norm_eps: float) -> None:
        super().__init__(weights, norm_eps)
        self.spec, self.output = spec, self.matrices["out"]
        self.heads, self.kv_heads = spec.heads, spec.kv_heads  # on this rank

    def split(self, ranks: int) -> dict[str, Split]:
        self.heads, self.kv_heads, axes = splits.by_heads(self.heads, self.kv_heads, self.spec.head_dim, ranks)
        return axes

    def cache(self, dtype: str, context: int) -> CacheGroup:
        """What it keeps between steps. Layers that give the same answer make up one group."""
        window = self.spec.window if self.spec.window < context else 0  # no token ever leaves a longer one
        shape = page_shape(self.kv_heads, self.spec.head_dim)
        return CacheGroup(kind="window" if window else "full", layers=(), shape=shape, dtype=dtype, window=window)

    def __call__(self, trace: Trace, x: nn.Tensor, norm: Norm, inputs: MixerInputs) -> nn.Tensor:
        """The input of `output`."""
        spec, step, bounds = self.spec, inputs.step, trace.bounds
        qkv, dim = self.matrices["qkv"](trace, x, norm=norm), cached_dim(spec.head_dim)
        size = AttentionSize(bounds["tokens"], bounds["sequences"], self.heads, self.kv_heads, dim, bounds["context"])
        return trace.call(
            ATTENTION,
            [qkv.shape[0], self.heads * spec.head_dim],
            qkv.dtype,
            qkv=qkv,
            heads=self.heads,
            head_dim=spec.head_dim,
            **{kind: head_norm.arguments for kind, head_norm in self.norms.items()},  # query_norm and key_norm
            rope=spec.rope and inputs.ropes[spec.rope],
            batch={
                "positions": step["positions"],
                "slots": step["slots"],
                "tree_masks": step["tree_masks"],
                "sequence": step["sequences"],
                "pages": step["tail"],
            },
            cache=inputs.cache,
            layer=inputs.cache_layer,
            scale=spec.scale or spec.head_dim**-0.5,
            softcap=spec.softcap,
            window=spec.window,
            scratch=trace.backend.attention_scratch(size, trace.dtype),
        )
