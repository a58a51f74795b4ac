"""The one vision encoder. Every family is this model under some EncoderArchitecture. It takes one tile at a time."""

from collections.abc import Iterator

import numpy as np
from tvm.relax.frontend import nn

from llmc.compiler.kernels.signatures import ATTENTION, CUT_PATCHES, SUM_SQUARES, WIDE_NORM
from llmc.compiler.kernels.sizes import AttentionSize
from llmc.compiler.nn import ops
from llmc.compiler.nn.layers import Linear, Norm, Weighted, whole
from llmc.compiler.nn.ops import Trace
from llmc.metadata import Parameter, round_up
from llmc.vision import EncoderArchitecture

PROJECTOR_EPS = 1e-5


class Places(Weighted):
    """What depends only on a patch's place in the tile."""

    def __init__(self, arch: EncoderArchitecture) -> None:
        self.arch = arch
        self.weight = self.counting = self.unhidden = self.sequence = self.merged = self.colours = None

    def describe(self, dtype: str) -> Iterator[tuple[str, Parameter]]:
        arch, count = self.arch, self.arch.positions
        shape = (count * arch.hidden_size,)
        learned = Parameter(
            name=f"{self.name}.weight", kind="vector", shape=shape, dtype="float32", stored_shape=shape,
            rows=whole(shape[0]),
        )  # fmt: skip
        yield "weight", learned
        squares = np.arange(arch.class_token, count).reshape(arch.across // arch.merge, arch.merge, -1, arch.merge)
        tables = {
            "counting": np.arange(count),  # serves attention as positions, slots and page table
            "unhidden": np.zeros((count, 2)),
            "sequence": np.array([[0, count, count, 0]]),
            "merged": squares.transpose(0, 2, 1, 3).ravel(),  # the patches, token by token
        }
        for part, table in tables.items():
            name, values = f"{self.name}.{part}", tuple(table.ravel().tolist())
            yield part, Parameter(name=name, kind="constant", shape=table.shape, dtype="int32", values=values)
        name, values = f"{self.name}.colours", (*arch.mean, *arch.deviation)
        yield "colours", Parameter(name=name, kind="constant", shape=(2, 3), dtype="float32", values=values)


class EncoderLayer(nn.Module):
    def __init__(self, arch: EncoderArchitecture) -> None:
        self.arch = arch
        self.heads = self.kv_heads = arch.num_heads
        hidden, centred = arch.hidden_size, arch.norm == "layer"

        self.attention_norm = Norm(hidden, arch.norm_eps, centred)
        self.qkv = Linear(3 * hidden, hidden, arch.qkv_bias)
        self.query_norm = Norm(hidden, arch.norm_eps) if arch.qk_norm else None
        self.key_norm = Norm(hidden, arch.norm_eps) if arch.qk_norm else None
        self.out = Linear(hidden, hidden, bias=True)

        self.mlp_norm = Norm(hidden, arch.norm_eps, centred)
        self.up = Linear(arch.intermediate_size, hidden, bias=True)
        self.down = Linear(hidden, arch.intermediate_size, bias=True)

    def forward(self, trace: Trace, x: nn.Tensor, places: Places, cache: nn.Tensor) -> nn.Tensor:
        qkv = self._norm_queries_and_keys(trace, self.qkv(trace, x, norm=self.attention_norm))
        x = self.out(trace, self._attend(trace, qkv, places, cache), residual=x)
        return self.down(trace, self.up(trace, x, norm=self.mlp_norm, activation=self.arch.activation), residual=x)

    def _norm_queries_and_keys(self, trace: Trace, qkv: nn.Tensor) -> nn.Tensor:
        if not (self.query_norm and self.key_norm):
            return qkv
        squares = trace.call(SUM_SQUARES, [qkv.shape[0], 2], qkv=qkv)
        if len(self.query_norm.rows) > 1:  # each rank has some of the heads
            squares = ops.all_reduce(trace, squares)
        return trace.call(
            WIDE_NORM,
            qkv.shape,
            qkv.dtype,
            qkv=qkv,
            squares=squares,
            query_weight=self.query_norm.weight,
            key_weight=self.key_norm.weight,
            whole_width=self.arch.hidden_size,
            eps=self.arch.norm_eps,
        )

    def _attend(self, trace: Trace, qkv: nn.Tensor, places: Places, cache: nn.Tensor) -> nn.Tensor:
        count, dim = self.arch.positions, self.arch.head_dim
        size = AttentionSize(count, 1, self.heads, self.heads, round_up(dim, 32), count)
        batch = dict.fromkeys(("positions", "slots", "pages"), places.counting)
        return trace.call(
            ATTENTION,
            [count, self.heads * dim],
            qkv.dtype,
            qkv=qkv,
            heads=self.heads,
            head_dim=dim,
            causal=False,
            batch=batch | {"hidden": places.unhidden, "sequence": places.sequence},
            cache=cache,
            layer=0,
            scale=dim**-0.5,
            scratch=trace.backend.attention_scratch(size, trace.dtype),
        )


class Encoder(nn.Module):
    def __init__(self, arch: EncoderArchitecture, decoder_width: int) -> None:
        self.arch = arch
        self.patches = Linear(arch.hidden_size, 3 * arch.patch_size**2)
        self.places = Places(arch)
        self.layers = nn.ModuleList([EncoderLayer(arch) for _ in range(arch.num_layers)])
        self.norm = Norm(arch.hidden_size, arch.norm_eps, centred=True) if arch.last_norm else None
        mlp = arch.projector == "mlp"
        self.projector_norm = Norm(arch.merged_size, PROJECTOR_EPS, centred=True) if mlp else None
        self.projector_up = Linear(decoder_width, arch.merged_size, bias=True) if mlp else None
        self.projector = Linear(decoder_width, decoder_width if mlp else arch.merged_size, bias=mlp)

    def encode(self, trace: Trace, pixels: nn.Tensor, cache: nn.Tensor) -> nn.Tensor:
        """uint8 [side, side, 3] to [tile_tokens, the decoder's width]. The layers use `cache` one after another."""
        arch = self.arch
        x = trace.call(
            CUT_PATCHES,
            [arch.positions, self.patches.packed_columns],
            trace.activation_dtype,
            pixels=pixels,
            colours=self.places.colours,
            patch=arch.patch_size,
            blank_rows=arch.class_token,
        )
        x = self.patches(trace, x, residual=self.places.weight)
        for layer in self.layers:
            x = layer(trace, x, self.places, cache)
        if self.norm:
            x = self.norm(trace, x)
        # A token's patches are gathered one after another, so they can be read as one row.
        x = ops.gather_rows(trace, x, self.places.merged, [arch.tile_tokens, arch.merged_size])
        if self.projector_up:
            x = self.projector_up(trace, x, norm=self.projector_norm, activation="gelu")
        else:
            x = ops.to_activations(trace, x)
        return self.projector(trace, x, to_float=True)
