"""From the engine's pooled vectors to embeddings or scores."""

from collections.abc import Sequence

import numpy as np

from llmc.errors import LlmcError
from llmc.pooling import Pooling
from llmc.runtime.messages.request import RequestError
from llmc.weights import StoredWeights


class PoolingHead:
    def __init__(self, pooling: Pooling, hidden_size: int, weights: StoredWeights | None) -> None:
        """Without `weights`, the projections are random."""
        self._pooling, self.width = pooling, hidden_size
        self._layers: list[tuple[np.ndarray, np.ndarray | float, bool]] = []
        for number, projection in enumerate(pooling.projections):
            name, shape = f"projections.{number}", (projection.outputs, self.width)
            if weights:
                weight = weights[f"{name}.weight"].copy()
                bias = weights[f"{name}.bias"].copy() if projection.bias else 0.0
                if weight.shape != shape:
                    raise LlmcError(f"{name} in {weights.path} does not fit the config. Convert the checkpoint again.")
            else:
                weight, bias = np.random.default_rng(number).normal(0, self.width**-0.5, shape).astype(np.float32), 0.0
            self._layers.append((weight, bias, projection.tanh))
            self.width = projection.outputs

    def embeddings(self, vectors: Sequence[bytes], dimensions: int | None) -> np.ndarray:
        """float32 [texts, dimensions]"""
        x = self._projected(vectors)[:, : dimensions or self._pooling.dimensions]
        return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12) if self._pooling.normalized else x.copy()

    def scores(self, vectors: Sequence[bytes]) -> np.ndarray:
        logits = self._projected(vectors)[:, 0].astype(np.float64)
        return np.exp(-np.logaddexp(0, -logits)) if self._pooling.sigmoid else logits

    def _projected(self, vectors: Sequence[bytes]) -> np.ndarray:
        x = np.frombuffer(b"".join(vectors), np.float32).reshape(len(vectors), -1)
        if not np.isfinite(x).all():
            raise RequestError(
                "The model's hidden states are not finite. Convert it with bfloat16 or float32.", status=500
            )
        for weight, bias, tanh in self._layers:
            x = np.einsum("ti,oi->to", x, weight) + bias  # unlike BLAS, it gives a text the same bits in any batch
            x = np.tanh(x) if tanh else x
        return x
