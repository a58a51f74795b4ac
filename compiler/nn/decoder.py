"""The one decoder. Every family is this model under some Architecture."""

from collections.abc import Mapping

from tvm.relax.frontend import nn

from llmc.architecture import Architecture
from llmc.compiler.kernels.signatures import ATTENTION
from llmc.compiler.kernels.sizes import AttentionSize
from llmc.compiler.nn import ops
from llmc.compiler.nn.layers import Linear, Norm, Rotary
from llmc.compiler.nn.ops import Trace
from llmc.metadata import round_up

# The function's arguments by name: the step's inputs (llmc/abi.py), and the state that graph.py lists.
Inputs = Mapping[str, nn.Tensor]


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

    def forward(self, trace: Trace, x: nn.Tensor, batch: Inputs, rope: nn.Tensor | None) -> nn.Tensor:
        mixed = self._attend(trace, self.qkv(trace, x, norm=self.attention_norm), batch, rope)
        if self.index == self.arch.num_layers - 1:  # the cache is written, and no other token matters from here on
            x, mixed = ops.gather_rows(trace, x, batch["rows"]), ops.gather_rows(trace, mixed, batch["rows"])
        x = self._join(trace, x, self.out, mixed, self.attention_post_norm)
        inner = self.up(trace, x, norm=self.mlp_norm, activation=self.arch.activation)
        return self._join(trace, x, self.down, inner, self.mlp_post_norm)

    @staticmethod
    def _join(trace: Trace, residual: nn.Tensor, linear: Linear, x: nn.Tensor, norm: Norm | None) -> nn.Tensor:
        return norm(trace, linear(trace, x, to_float=True), residual) if norm else linear(trace, x, residual=residual)

    def _attend(self, trace: Trace, qkv: nn.Tensor, batch: Inputs, rope: nn.Tensor | None) -> nn.Tensor:
        arch, bounds = self.arch, trace.bounds
        size = AttentionSize(
            bounds["tokens"], bounds["sequences"], self.heads, self.kv_heads, cached_dim(arch), bounds["context"]
        )
        return trace.call(
            ATTENTION,
            [qkv.shape[0], self.heads * arch.head_dim],
            qkv.dtype,
            qkv=qkv,
            heads=self.heads,
            head_dim=arch.head_dim,
            query_norm=self.query_norm and self.query_norm.arguments,
            key_norm=self.key_norm and self.key_norm.arguments,
            rope=rope,
            batch={
                "positions": batch["positions"],
                "slots": batch["slots_0"],
                "hidden": batch["tree_masks"],
                "sequence": batch["sequences_0"],
                "pages": batch["tail"],
            },
            cache=batch["cache"],
            layer=self.index,
            scale=arch.attention_scale or arch.head_dim**-0.5,
            softcap=arch.attention_softcap,
            window=self.window,
            scratch=trace.backend.attention_scratch(size, trace.dtype),
        )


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

    def step(self, trace: Trace, batch: Inputs) -> nn.Tensor:
        """Extend the cache by the batch. Returns the hidden states [rows, hidden], before the last norm."""
        x = self.embed.look_up(
            trace, batch["tokens"], batch["last_tokens"], self.arch.embedding_scale, batch["replacements"]
        )
        if self.positions:
            x = self.positions.look_up(trace, batch["positions"], batch["last_tokens"], residual=x)
        rope = self.rope(trace, batch["positions"]) if self.rope else None
        window_rope = self.window_rope(trace, batch["positions"]) if self.window_rope else rope
        for layer in self.layers:
            x = layer(trace, x, batch, window_rope if layer.window else rope)
        return x

    def logits(self, trace: Trace, hidden: nn.Tensor) -> nn.Tensor:
        """[rows, padded vocabulary], not yet soft-capped."""
        return (self.head or self.embed).scores(trace, hidden, self.norm)

    def features(self, trace: Trace, hidden: nn.Tensor, rows: nn.Tensor) -> nn.Tensor:
        """Some of the hidden states after the last norm, which is what Medusa heads are trained on."""
        return self.norm(trace, ops.gather_rows(trace, hidden, rows))  # type: ignore[misc]
