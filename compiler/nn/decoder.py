"""The one decoder. Every family is this model under some Architecture."""

from typing import NamedTuple

from tvm.relax.frontend import nn

from llmc.architecture import Architecture
from llmc.compiler.kernels.sizes import AttentionSize
from llmc.compiler.nn import ops
from llmc.compiler.nn.layers import Linear, Norm, Rotary
from llmc.compiler.nn.ops import Trace
from llmc.metadata import round_up


class Batch(NamedTuple):
    """A ragged batch of new tokens. kernels/common/backend.h defines the fields."""

    tokens: nn.Tensor  # [tokens]
    positions: nn.Tensor  # [tokens]
    slots: nn.Tensor  # [tokens]
    tree_masks: nn.Tensor  # [tokens, 2]
    sequences: nn.Tensor  # [sequences, 4]
    rows: nn.Tensor  # [rows]: the tokens whose hidden states are wanted
    pages: nn.Tensor
    replacements: nn.Tensor  # [any, hidden]: embeddings for the ids beyond the vocabulary
    last_tokens: nn.Tensor  # [seats]
    cache: nn.Tensor  # [layers, pages, kv_heads, 2, 16 * cached_dim]


def _norm(arch: Architecture, wanted: bool = True) -> Norm | None:
    return Norm(arch.hidden_size, arch.norm_eps, centred=arch.norm == "layer") if wanted else None


class Layer(nn.Module):
    def __init__(self, arch: Architecture, index: int) -> None:
        self.arch, self.index = arch, index
        self.heads, self.kv_heads = arch.num_heads, arch.num_kv_heads
        self.window = arch.windows[index] if arch.windows else 0
        hidden, inner = arch.hidden_size, arch.intermediate_size

        self.attention_norm = _norm(arch)
        self.qkv = Linear((self.heads + 2 * self.kv_heads) * arch.head_dim, hidden, arch.qkv_bias)
        self.query_norm = Norm(arch.head_dim, arch.norm_eps) if arch.qk_norm else None
        self.key_norm = Norm(arch.head_dim, arch.norm_eps) if arch.qk_norm else None
        self.out = Linear(hidden, self.heads * arch.head_dim, arch.out_bias)
        self.attention_post_norm = _norm(arch, arch.post_norms)

        self.mlp_norm = _norm(arch)
        self.up = Linear(inner * (1 + arch.gated_mlp), hidden, arch.mlp_bias, arch.gated_mlp)
        self.down = Linear(hidden, inner, arch.mlp_bias)
        self.mlp_post_norm = _norm(arch, arch.post_norms)

    def forward(self, trace: Trace, x: nn.Tensor, batch: Batch, rope: nn.Tensor | None) -> nn.Tensor:
        mixed = self._attend(trace, self.qkv(trace, x, norm=self.attention_norm), batch, rope)
        if self.index == self.arch.num_layers - 1:  # the cache is written, and no other token matters from here on
            x, mixed = ops.gather_rows(x, batch.rows), ops.gather_rows(mixed, batch.rows)
        x = self._join(trace, x, self.out, mixed, self.attention_post_norm)
        inner = self.up(trace, x, norm=self.mlp_norm, activation=self.arch.activation)
        return self._join(trace, x, self.down, inner, self.mlp_post_norm)

    @staticmethod
    def _join(trace: Trace, residual: nn.Tensor, linear: Linear, x: nn.Tensor, norm: Norm | None) -> nn.Tensor:
        return norm(linear(trace, x, to_float=True), residual) if norm else linear(trace, x, residual=residual)

    def _attend(self, trace: Trace, qkv: nn.Tensor, batch: Batch, rope: nn.Tensor | None) -> nn.Tensor:
        arch, bounds = self.arch, trace.bounds
        size = AttentionSize(
            bounds["tokens"], bounds["sequences"], self.heads, self.kv_heads, cached_dim(arch), bounds["context"]
        )
        arguments = [
            qkv,
            *(norm.weight if norm else None for norm in (self.query_norm, self.key_norm)),
            *(arch.norm_eps, rope, batch.positions, batch.slots, batch.tree_masks, batch.sequences, batch.pages),
            *(batch.cache, self.index, self.heads, arch.attention_scale or arch.head_dim**-0.5),
            *(arch.attention_softcap, self.window),
            trace.take_scratch(trace.backend.attention_scratch(size, trace.dtype)),
        ]
        return ops.call("attention", arguments, [qkv.shape[0], self.heads * arch.head_dim], qkv.dtype)


def cached_dim(arch: Architecture) -> int:
    return round_up(arch.head_dim, 32)


class Decoder(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        self.arch = arch
        self.embed = Linear(arch.vocab_size, arch.hidden_size)
        self.positions = Linear(arch.learned_positions, arch.hidden_size) if arch.learned_positions else None
        self.rope = Rotary(arch.rope) if arch.rope else None
        self.window_rope = Rotary(arch.window_rope) if arch.window_rope else None
        self.layers = nn.ModuleList([Layer(arch, index) for index in range(arch.num_layers)])
        self.norm = _norm(arch)
        self.head = None if arch.tied_embeddings else Linear(arch.vocab_size, arch.hidden_size)

    def step(self, trace: Trace, batch: Batch) -> nn.Tensor:
        """Extend the cache by the batch. Returns the hidden states [rows, hidden], before the last norm."""
        x = self.embed.look_up(batch.tokens, batch.last_tokens, self.arch.embedding_scale, batch.replacements)
        if self.positions:
            x = self.positions.look_up(batch.positions, batch.last_tokens, residual=x)
        rope = self.rope(batch.positions) if self.rope else None
        window_rope = self.window_rope(batch.positions) if self.window_rope else rope
        for layer in self.layers:
            x = layer(trace, x, batch, window_rope if layer.window else rope)
        return x

    def logits(self, trace: Trace, hidden: nn.Tensor) -> nn.Tensor:
        """[rows, padded vocabulary], not yet soft-capped."""
        return (self.head or self.embed).scores(trace, hidden, self.norm)

    def features(self, hidden: nn.Tensor, rows: nn.Tensor) -> nn.Tensor:
        """Some of the hidden states after the last norm, which is what Medusa heads are trained on."""
        return self.norm(ops.gather_rows(hidden, rows))  # type: ignore[misc]
