"""The second moments of each expert's inputs, for calibration."""

import functools
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from llmc.architecture import Experts
from llmc.offline.routing import ROUTER_LOGITS, chosen_experts
from llmc.weight_specs import WeightSpec
from llmc.weights import StoredWeights

PRIOR = 0.5  # how much the layer's other tokens count, in tokens for each column of the matrix
SAMPLE = 256  # of those tokens, that go through each expert for it
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}


class ExpertMoments:
    """Keeps one layer's inputs and who chose which expert, which is far less than a matrix for each expert.

    An expert may get too few tokens to fill its moments, or none, and a fit to those would ruin it for all others. So
    each expert's moments also have a term for the layer's tokens at large, which fades as its own grow in number.
    """

    def __init__(self, spec: Experts, layer: int, weights: StoredWeights) -> None:
        """`weights` are not quantized."""
        self._spec, self._layer, self._weights = spec, layer, weights
        self._chunks: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, captured: Mapping[str, np.ndarray]) -> None:
        bias = self._stored("score_bias.weight") if self._spec.score_bias else None
        chosen = chosen_experts(self._spec, captured[ROUTER_LOGITS.format(self._layer)], bias)
        self._chunks.append((captured[f"layers.{self._layer}.experts.up"], chosen))

    def of(self, module: WeightSpec) -> Tensor:
        """For one expert's `up` or `down`, once all the text is added."""
        inputs, chosen = self._tokens
        own = inputs[chosen.eq(module.expert or 0).any(1)]
        if module.kind == "experts.up":
            prior = self._of_layer
        else:  # a small sample can only tell how large each column is
            inner = self._inner(module.expert, torch.cat([own, inputs[:: -(-len(inputs) // SAMPLE)]]))
            own, prior = inner[: len(own)], inner[len(own) :].square().mean(0).diag()
        return torch.addmm(prior, own.T, own, beta=PRIOR * len(prior))

    @functools.cached_property
    def _tokens(self) -> tuple[Tensor, Tensor]:
        inputs, chosen = (torch.from_numpy(np.concatenate(part)) for part in zip(*self._chunks, strict=True))
        self._chunks.clear()
        return inputs, chosen

    @functools.cached_property
    def _of_layer(self) -> Tensor:
        inputs, _ = self._tokens
        return inputs.T @ inputs / len(inputs)

    def _inner(self, expert: int | None, x: Tensor) -> Tensor:
        """The inputs of the expert's `down`, which never leave the experts' kernel."""
        mlp, limit = self._spec.expert, self._spec.limit

        def up_part(part: str) -> Tensor:
            return torch.from_numpy(self._stored(f"experts.up.{part}")[expert].astype(np.float32))

        outputs = functional.linear(x, up_part("weight"), up_part("bias") if mlp.bias else None)
        if not mlp.gated:
            return _ACTIVATIONS[mlp.activation](outputs)
        gate, up = outputs.chunk(2, dim=1)
        if not limit:
            return _ACTIVATIONS[mlp.activation](gate) * up
        gate = gate.clamp_max(limit)
        return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-limit, limit) + 1)

    def _stored(self, name: str) -> np.ndarray:
        return self._weights[f"layers.{self._layer}.{name}"]
