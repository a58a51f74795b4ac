"""The one vision encoder. Every family is this model under some EncoderArchitecture. It takes one tile at a time."""

from collections.abc import Iterator

import numpy as np
from tvm.relax.frontend import nn

from llmc.abi import GROUP, PAGE_TOKENS, SEQUENCE
from llmc.compiler.kernels.signatures import ATTENTION, CUT_PATCHES
from llmc.compiler.kernels.sizes import AttentionSize
from llmc.compiler.nn import ops, splits
from llmc.compiler.nn.attention import cached_dim, norm_all_heads, page_shape
from llmc.compiler.nn.block import Block
from llmc.compiler.nn.layers import Weighted
from llmc.compiler.nn.ops import Trace
from llmc.metadata import Parameter, Split
from llmc.vision import PREFIX, EncoderArchitecture

PROJECTOR_EPS = 1e-5


class PatchTables(Weighted):
    """What depends only on the tile's shape and the image processor's settings."""

    def __init__(self, arch: EncoderArchitecture) -> None:
        self.name, self.arch = f"{PREFIX}tables", arch
        self.counting = self.no_masks = self.sequence = self.merged = self.colours = None

    def describe(self, dtype: str) -> Iterator[tuple[str, Parameter]]:
        arch, count = self.arch, self.arch.positions
        squares = np.arange(arch.class_token, count).reshape(arch.across // arch.merge, arch.merge, -1, arch.merge)
        tables = {
            "counting": np.arange(count),  # serves attention as positions, slots and page table
            "no_masks": np.zeros((count, 2), int),
            "sequence": np.frombuffer(SEQUENCE.pack(first_token=0, count=count, length=count, first_page=0), "i4")[
                None
            ],
            "merged": squares.transpose(0, 2, 1, 3).ravel(),  # the patches, token by token
            "colours": np.array([arch.mean, arch.deviation]),
        }
        for part, table in tables.items():
            name, values = f"{self.name}.{part}", tuple(table.ravel().tolist())
            element = "float32" if table.dtype.kind == "f" else "int32"
            yield part, Parameter(name=name, kind="constant", shape=table.shape, dtype=element, values=values)


class EncoderLayer(Block):
    def __init__(self, arch: EncoderArchitecture, index: int) -> None:
        super().__init__(arch.layer_weights(index), arch.norm_eps)
        self.arch, self.heads = arch, arch.num_heads  # on this rank

    def split(self, ranks: int) -> dict[str, Split]:
        self.heads, _, axes = splits.by_heads(self.heads, self.heads, self.arch.head_dim, ranks)
        return axes | {"inner": splits.even(self.arch.intermediate_size, ranks, GROUP)}

    def __call__(self, trace: Trace, x: nn.Tensor, tables: PatchTables, cache: nn.Tensor) -> nn.Tensor:
        matrices = self.matrices
        qkv = matrices["qkv"](trace, x, norm=self.norms["attention_norm"])
        if self.arch.qk_norm:
            qkv = norm_all_heads(trace, qkv, self.norms["query_norm"], self.norms["key_norm"])
        x = matrices["out"](trace, self._attend(trace, qkv, tables, cache), residual=x)
        inner = matrices["up"](trace, x, norm=self.norms["mlp_norm"], activation=self.arch.activation)
        return matrices["down"](trace, inner, residual=x)

    def _attend(self, trace: Trace, qkv: nn.Tensor, tables: PatchTables, cache: nn.Tensor) -> nn.Tensor:
        count, dim = self.arch.positions, self.arch.head_dim
        size = AttentionSize(count, 1, self.heads, self.heads, cached_dim(dim), count)
        batch = dict.fromkeys(("positions", "slots", "pages"), tables.counting)
        return trace.call(
            ATTENTION,
            [count, self.heads * dim],
            qkv.dtype,
            qkv=qkv,
            heads=self.heads,
            head_dim=dim,
            causal=False,
            batch=batch | {"tree_masks": tables.no_masks, "sequence": tables.sequence},
            cache=cache,
            layer=0,
            scale=dim**-0.5,
            scratch=trace.backend.attention_scratch(size, trace.dtype),
        )


class Encoder(Block):
    def __init__(self, arch: EncoderArchitecture, decoder_width: int) -> None:
        super().__init__(arch.outer_weights(decoder_width), arch.norm_eps)
        self.arch, self.decoder_width, self.tables = arch, decoder_width, PatchTables(arch)
        if projector_norm := self.norms.get("projector_norm"):
            projector_norm.eps = PROJECTOR_EPS
        self.layers = [EncoderLayer(arch, index) for index in range(arch.num_layers)]
        self.constants, self.children = [self.tables], [*self.layers]

    def split(self, ranks: int) -> dict[str, Split]:
        """That is the projector's, if it has two matrices. Every rank has the patches' matrix whole."""
        return {"inner": splits.even(self.decoder_width, ranks, GROUP)}

    @property
    def cache_shape(self) -> tuple[int, ...]:
        """Of the keys and values of one tile in one layer. The layers use it one after another."""
        return 1, -(-self.arch.positions // PAGE_TOKENS), *page_shape(self.layers[0].heads, self.arch.head_dim)

    def encode(self, trace: Trace, pixels: nn.Tensor, cache: nn.Tensor) -> nn.Tensor:
        """uint8 [side, side, 3] to [tile_tokens, the decoder's width]."""
        arch, patches = self.arch, self.matrices["patches"]
        x = trace.call(
            CUT_PATCHES,
            [arch.positions, patches.packed_columns],
            trace.activation_dtype,
            pixels=pixels,
            colours=self.tables.colours,
            patch=arch.patch_size,
            blank_rows=arch.class_token,
        )
        x = patches(trace, x, residual=self.norms["places"].weight)
        for layer in self.layers:
            x = layer(trace, x, self.tables, cache)
        if arch.last_norm:
            x = self.norms["norm"](trace, x)
        # A token's patches are gathered one after another, so they can be read as one row.
        x = ops.gather_rows(trace, x, self.tables.merged, [arch.tile_tokens, arch.merged_size])
        if arch.projector == "mlp":
            x = self.matrices["projector_up"](trace, x, norm=self.norms["projector_norm"], activation="gelu")
        else:
            x = ops.to_activations(trace, x)
        return self.matrices["projector"](trace, x, to_float=True)
