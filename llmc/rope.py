"""Rotary position embeddings."""

from typing import Self

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from llmc.files import Frozen


class Rope(Frozen):
    """Rotates the pairs (i, i + dims / 2) of each head. Interleaved pairs are reordered at conversion."""

    dims: int = Field(gt=0, le=1 << 17, multiple_of=2)
    theta: PositiveFloat
    divisors: tuple[PositiveFloat, ...] = ()  # one per pair; every kind of RoPE scaling comes down to these
    magnitude: PositiveFloat = 1.0  # multiplies cos and sin
    longest_context: NonNegativeInt = 0  # beyond it the model would use other frequencies; 0 if it never does
    still_pairs: NonNegativeInt = 0  # so many of the last pairs do not turn

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.divisors) not in (0, self.dims // 2):
            raise ValueError(f"{len(self.divisors)} divisors for {self.dims // 2} pairs")
        if self.still_pairs > self.dims // 2:
            raise ValueError(f"{self.still_pairs} of {self.dims // 2} pairs cannot be still")
        return self

    def frequencies(self) -> list[float]:
        """Radians per position, for each pair."""
        divisors = self.divisors or (1.0,) * (self.dims // 2)
        turning = enumerate(divisors[: len(divisors) - self.still_pairs])
        return [self.theta ** (-2 * pair / self.dims) / divisor for pair, divisor in turning] + [0.0] * self.still_pairs
