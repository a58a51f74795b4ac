"""Attention over a paged KV cache."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tvm.relax.frontend import nn

from llmc import architecture
from llmc.compiler.kernels.signatures import ATTENTION, SCALE_QUERIES, SIGMOID_GATE, SUM_SQUARES, WIDE_NORM
from llmc.compiler.kernels.sizes import AttentionSize, HeadShape
from llmc.compiler.nn import ops, splits
from llmc.compiler.nn.block import Block
from llmc.compiler.nn.layers import Norm
from llmc.compiler.nn.ops import Trace
from llmc.metadata import FP8, PADDING, CacheGroup, Split
from llmc.rope import Rope
from llmc.weight_specs import WeightSpec


class MixerInputs(NamedTuple):
    """What a step gives one layer's mixer."""

    step: Mapping[str, nn.Tensor]  # see llmc/abi.py; `slots` and `sequences` are those of the layer's page table
    ropes: Mapping[Rope, nn.Tensor]  # the step's rotations, for each kind of RoPE in the model
    cache: nn.Tensor  # of the layer's cache group
    cache_layer: int  # its place in that group
    journal: nn.Tensor | None = None  # of a group of states

    @property
    def batch(self) -> dict[str, nn.Tensor]:
        """As the kernels take it."""
        own_names = {name: self.step[name] for name in ("positions", "slots", "tree_masks")}
        return own_names | {"sequence": self.step["sequences"], "pages": self.step["tail"]}

    @property
    def cache_arguments(self) -> dict[str, Any]:
        """Those of ATTENTION that say where the layer's keys and values are."""
        return {"batch": self.batch, "cache": self.cache, "layer": self.cache_layer, "fp8": self.cache.dtype == FP8}


def cached_dim(head_dim: int) -> int:
    return HeadShape(head_dim).cached_dim


def page_shape(kv_heads: int, head_dim: int, latent: bool = False) -> tuple[int, ...]:
    return HeadShape(head_dim, latent_dim=head_dim * latent).page_shape(kv_heads)


def norm_all_heads(trace: Trace, qkv: nn.Tensor, query_norm: Norm, key_norm: Norm, clip: float = 0.0) -> nn.Tensor:
    """An RMS norm over all of a token's queries, and one over all its keys, on whichever ranks they are."""

    def summed(norm: Norm) -> int:
        """How many squares the ranks add up. If they outnumber the KV heads, each key counts several times."""
        return sum(run.length for runs in norm.rows for run in runs if run.start != PADDING)

    weights = {"query_weight": query_norm.weight, "key_weight": key_norm.weight}
    squares = trace.call(SUM_SQUARES, [qkv.shape[0], 2], qkv=qkv, **weights)
    if len(query_norm.rows) > 1:
        squares = ops.all_reduce(trace, squares)
    return trace.call(
        WIDE_NORM,
        qkv.shape,
        qkv.dtype,
        qkv=qkv,
        squares=squares,
        **weights,
        all_queries=summed(query_norm),
        all_keys=summed(key_norm),
        eps=query_norm.eps,
        clip=clip,
    )


class Attention(Block):
    def __init__(self, spec: architecture.Attention, weights: Iterable[WeightSpec], norm_eps: float) -> None:
        super().__init__(weights, norm_eps)
        self.spec, self.output = spec, self.matrices["out"]
        self.heads, self.kv_heads = spec.heads, spec.kv_heads  # on this rank
        self.causal = True

    def split(self, ranks: int) -> dict[str, Split]:
        heads = splits.by_heads(self.heads, self.kv_heads, 1, ranks).axes["queries"]
        self.heads, self.kv_heads, axes = splits.by_heads(self.heads, self.kv_heads, self.spec.head_dim, ranks)
        return axes | {"heads": heads}

    def cache(self, dtype: str, context: int) -> CacheGroup:
        """What it keeps between steps. Layers that give the same answer make up one group."""
        window = self.spec.window if self.spec.window < context else 0  # no token ever leaves a longer one
        shape = page_shape(self.kv_heads, self.spec.head_dim)
        return CacheGroup(kind="window" if window else "full", layers=(), shape=shape, dtype=dtype, window=window)

    def __call__(self, trace: Trace, x: nn.Tensor, norm: Norm | None, inputs: MixerInputs) -> nn.Tensor:
        """The input of `output`."""
        spec, step, bounds = self.spec, inputs.step, trace.bounds
        qkv, dim = self.matrices["qkv"](trace, x, norm=norm), cached_dim(spec.head_dim)
        if spec.wide_qk_norm:
            qkv = norm_all_heads(trace, qkv, self.norms["query_norm"], self.norms["key_norm"], spec.clip)
        if growth := spec.query_growth:
            scaling = {"query_width": self.heads * spec.head_dim, "growth": growth.rate, "period": growth.period}
            qkv = trace.call(SCALE_QUERIES, qkv.shape, qkv.dtype, qkv=qkv, positions=step["positions"], **scaling)
        gate = self.matrices["gate"](trace, x, norm=norm) if spec.gated else None
        size = AttentionSize(bounds["tokens"], bounds["sequences"], self.heads, self.kv_heads, dim, bounds["context"])
        head_norms = ("query_norm", "key_norm") if spec.qk_norm else ()
        out = trace.call(
            ATTENTION,
            [qkv.shape[0], self.heads * spec.head_dim],
            qkv.dtype,
            qkv=qkv,
            kv_source="cached" if spec.shared_kv else "keys" if spec.keys_are_values else "projected",
            heads=self.heads,
            head_dim=spec.head_dim,
            causal=self.causal,
            **{kind: self.norms[kind].arguments for kind in head_norms if kind in self.norms},
            value_norm=spec.value_norm,
            rope=spec.rope and inputs.ropes[spec.rope],
            **inputs.cache_arguments,
            scale=spec.scale or spec.head_dim**-0.5,
            softcap=spec.softcap,
            window=spec.window,
            sinks=self.norms["sinks"].weight if spec.sinks else None,
            scratch=trace.backend.attention_scratch(size, trace.dtype),
        )
        return out if gate is None else trace.call(SIGMOID_GATE, out.shape, out.dtype, x=out, gate=gate)
