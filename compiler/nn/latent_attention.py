"""Latent attention. Every rank has some of the heads, and caches all latents."""

from collections.abc import Iterable

from tvm.relax.frontend import nn

from llmc import latent_attention
from llmc.compiler.kernels.signatures import ATTENTION
from llmc.compiler.kernels.sizes import AttentionSize
from llmc.compiler.nn import splits
from llmc.compiler.nn.attention import MixerInputs, cached_dim, page_shape
from llmc.compiler.nn.block import Block
from llmc.compiler.nn.layers import Norm
from llmc.compiler.nn.ops import Trace
from llmc.metadata import CacheGroup, Split
from llmc.weight_specs import WeightSpec


class LatentAttention(Block):
    def __init__(self, spec: latent_attention.LatentAttention, weights: Iterable[WeightSpec], norm_eps: float) -> None:
        super().__init__(weights, spec.norm_eps)
        self.spec, self.output, self.heads = spec, self.matrices["out"], spec.heads  # on this rank

    def split(self, ranks: int) -> dict[str, Split]:
        self.heads = -(-self.spec.heads // ranks)
        return {axis: splits.even(self.spec.heads * size, ranks, size) for axis, size in self.spec.axis_sizes().items()}

    def cache(self, dtype: str, context: int) -> CacheGroup:
        return CacheGroup(kind="full", layers=(), shape=page_shape(1, self.spec.head_dim, latent=True), dtype=dtype)

    def __call__(self, trace: Trace, x: nn.Tensor, norm: Norm | None, inputs: MixerInputs) -> nn.Tensor:
        """The input of `output`."""
        spec, matrices, bounds = self.spec, self.matrices, trace.bounds
        latents = matrices["latent.in"](trace, x, norm=norm)
        if spec.query_rank:
            x, norm = matrices["latent.query_in"](trace, x, norm=norm, to_float=True), self.norms["latent.query_norm"]
        queries = matrices["latent.queries"](trace, x, norm=norm)
        size = AttentionSize(
            bounds["tokens"], bounds["sequences"], self.heads, 1, cached_dim(spec.head_dim), bounds["context"]
        )
        out = trace.call(
            ATTENTION,
            [x.shape[0], self.heads * spec.latent_rank],
            queries.dtype,
            qkv=matrices["latent.keys"].by_head(trace, queries, passed=spec.rope.dims, appended=latents),
            kv_source="keys",
            heads=self.heads,
            head_dim=spec.head_dim,
            latent_dim=spec.latent_rank,
            key_norm=self.norms["latent.norm"].arguments,
            rope=inputs.ropes[spec.rope],
            **inputs.cache_arguments,
            scale=spec.scale,
            scratch=trace.backend.attention_scratch(size, trace.dtype),
        )
        return matrices["latent.values"].by_head(trace, out)
