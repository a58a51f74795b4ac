"""The shape and maths of a decoder, in terms that belong to no model family."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from llmc.files import Frozen


class Rope(Frozen):
    """Rotates the pairs (i, i + dims / 2) of each head. Interleaved pairs are reordered at conversion."""

    dims: int = Field(gt=0, multiple_of=2)
    theta: PositiveFloat
    divisors: tuple[PositiveFloat, ...] = ()  # one per pair; every kind of RoPE scaling comes down to these
    magnitude: PositiveFloat = 1.0  # multiplies cos and sin
    longest_context: NonNegativeInt = 0  # beyond it the model would use other frequencies; 0 if it never does

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.divisors) not in (0, self.dims // 2):
            raise ValueError(f"{len(self.divisors)} divisors for {self.dims // 2} pairs")
        return self

    def frequencies(self) -> list[float]:
        """Radians per position, for each pair."""
        divisors = self.divisors or (1.0,) * (self.dims // 2)
        return [self.theta ** (-2 * pair / self.dims) / divisor for pair, divisor in enumerate(divisors)]


class Architecture(Frozen):
    vocab_size: PositiveInt
    hidden_size: int = Field(gt=0, multiple_of=8)
    intermediate_size: PositiveInt
    num_layers: PositiveInt
    num_heads: PositiveInt
    num_kv_heads: PositiveInt
    head_dim: int = Field(gt=0, le=256, multiple_of=8)
    tied_embeddings: bool = False
    embedding_scale: PositiveFloat = 1.0
    learned_positions: NonNegativeInt = 0  # rows of a position table that is added to the embeddings

    norm: Literal["rms", "layer"] = "rms"  # layer norms have a bias
    norm_eps: PositiveFloat = 1e-5
    post_norms: bool = False  # attention's and the MLP's outputs are normalized before they join the residual

    rope: Rope | None = None
    windows: tuple[NonNegativeInt, ...] = ()  # per layer, how many tokens a query sees, itself included; 0 is all
    window_rope: Rope | None = None  # replaces `rope` in layers that have a window
    qk_norm: bool = False  # an RMS norm over each query and key head, before RoPE
    qkv_bias: bool = False
    out_bias: bool = False
    attention_scale: PositiveFloat | None = None  # 1 / sqrt(head_dim) if absent
    attention_softcap: NonNegativeFloat = 0.0  # scores become cap * tanh(score / cap); 0 is off

    activation: Literal["silu", "gelu_tanh"] = "silu"
    gated_mlp: bool = True
    mlp_bias: bool = False
    logit_softcap: NonNegativeFloat = 0.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.num_heads % self.num_kv_heads:
            raise ValueError(f"{self.num_heads} heads cannot share {self.num_kv_heads} KV heads equally")
        if len(self.windows) not in (0, self.num_layers):
            raise ValueError(f"{len(self.windows)} windows for {self.num_layers} layers")
        for rope in (self.rope, self.window_rope):
            if rope and rope.dims > self.head_dim:
                raise ValueError(f"RoPE over {rope.dims} dimensions does not fit heads of {self.head_dim}")
        return self
