"""A feed-forward block of experts, of which a router picks a few for each token."""

from collections.abc import Iterable
from typing import NamedTuple

from tvm.relax.frontend import nn

from llmc import architecture
from llmc.abi import GROUP, STRIP_ROWS
from llmc.compiler.kernels.signatures import EXPERTS
from llmc.compiler.kernels.sizes import ExpertsSize
from llmc.compiler.nn import ops, splits
from llmc.compiler.nn.block import Block
from llmc.compiler.nn.layers import Norm
from llmc.compiler.nn.ops import Trace
from llmc.compiler.nn.stream import Stream
from llmc.metadata import Split
from llmc.weight_format import FP8
from llmc.weight_specs import WeightSpec


class Routed(NamedTuple):
    """What the experts' kernel takes, besides the weights."""

    x: nn.Tensor  # before the norm
    norm: Norm
    logits: nn.Tensor
    shared: nn.Tensor | None  # this rank's term of the shared expert's result


class Experts(Block):
    def __init__(self, spec: architecture.Experts, weights: Iterable[WeightSpec], norm_eps: float) -> None:
        super().__init__(weights, norm_eps)
        self.spec, self.router = spec, self.matrices["router"]
        self.router.rows = splits.even(self.router.spec.shape[0], 1, STRIP_ROWS)  # every rank routes, and alike
        if spec.own_norms:
            self.norms["router_norm"].factor = self.router.spec.shape[1] ** -0.5

    def split(self, ranks: int) -> dict[str, Split]:
        """Each rank has a part of every expert, so the ranks' loads are equal whatever the tokens choose."""
        mlps = {"inner": self.spec.expert, "shared": self.spec.shared}
        return {axis: splits.even(mlp.intermediate_size, ranks, GROUP) for axis, mlp in mlps.items() if mlp}

    def __call__(self, trace: Trace, stream: Stream, norm: Norm, post_norm: Norm | None) -> None:
        if not (self.spec.own_norms and post_norm):
            x = stream.settled()
            routed = Routed(x, norm, self._logits(trace, x, norm, norm), self._shared(trace, x, norm, reduce=False))
            return stream.add(self.output, routed, post_norm)
        norms, shared = self.norms, self._shared(trace, *stream.read(norm), reduce=True)
        x, norm = stream.settled(), norms["experts.norm"]
        others = self.output(trace, Routed(x, norm, self._logits(trace, x, norms["router_norm"], norm), None))
        own_norms = {"x_norm": norms["shared.post_norm"].arguments, "other_norm": norms["experts.post_norm"].arguments}
        return stream.add_normed(post_norm, x=shared, other=others, **own_norms)

    def _logits(self, trace: Trace, x: nn.Tensor, norm: Norm, experts_norm: Norm) -> nn.Tensor:
        logits = self.router(trace, x, norm=norm, to_float=True)
        if trace.captured is not None:
            trace.captured[f"{self.router.name}.logits"] = logits
            trace.captured[self.matrices["experts.up"].name] = experts_norm(trace, x)
            del trace.captured[self.router.name]  # which is never quantized
        return logits

    def _shared(self, trace: Trace, x: nn.Tensor, norm: Norm | None, reduce: bool) -> nn.Tensor | None:
        if not self.spec.shared or "shared.up" not in self.matrices:
            return None
        inner = self.matrices["shared.up"](trace, x, norm=norm, activation=self.spec.shared.activation)
        return self.matrices["shared.down"](trace, inner, to_float=True, reduce=reduce)

    def output(
        self, trace: Trace, routed: Routed, residual: nn.Tensor | None = None, to_float: bool = True
    ) -> nn.Tensor:
        """residual + the block's result, which is always float32."""
        spec, up, down = self.spec, self.matrices["experts.up"], self.matrices["experts.down"]
        fused = bool(up.last_expert)  # see passes/shared_experts.py
        size = ExpertsSize(
            tokens=trace.most_rows(routed.x),
            experts=up.count,
            top_k=spec.top_k + fused,
            hidden=up.packed_columns,
            inner=down.packed_columns,
            up_bits=up.format.bits,
            down_bits=down.format.bits,
            permuted=up.format.permuted,
            fp8=FP8 in (up.format, down.format),
        )
        router = spec.model_dump(include={"sigmoid", "groups", "top_groups", "normalized", "scale", "shared_gated"})
        router |= {kind: self.norms[kind].weight for kind in ("score_bias", "expert_scales") if kind in self.norms}
        out = trace.call(
            EXPERTS,
            routed.x.shape,
            x=routed.x,
            norm=routed.norm.arguments,
            router=router
            | {"logits": routed.logits, "experts": size.experts, "top_k": size.top_k, "last_is_shared": fused},
            permutation=up.permutation,
            up=up.arguments,
            up_bias=up.bias,
            activation=spec.expert.activation,
            gated=spec.expert.gated,
            limit=spec.limit,
            down=down.arguments,
            down_bias=down.bias,
            shared=routed.shared,
            residual=residual,
            summed=down.summed,
            scratch=trace.backend.experts_scratch(size, trace.dtype),
        )
        return ops.all_reduce(trace, out, residual) if down.summed else out
