"""The second moments of each matrix's inputs, measured as text runs through a library that captures them."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from llmc.architecture import Experts
from llmc.errors import LlmcError
from llmc.offline.expert_moments import ExpertMoments
from llmc.offline.windows import chunks
from llmc.quantization import calibrated
from llmc.runtime.executor.executor import Executor
from llmc.weight_specs import WeightSpec
from llmc.weights import StoredWeights


class Moments:
    """Gives them in the order of the layers. The text runs again for each run of matrices that fits in `memory` bytes.

    `stream` is the residual stream that left the last layer: float32 [tokens, hidden].
    """

    def __init__(self, executor: Executor, windows: list[list[int]], memory: int, device: str = "cpu") -> None:
        self._executor, self._windows, self._memory, self._device = executor, windows, memory, device
        self._arch, self._weights = executor.deployment.config.architecture, StoredWeights(executor.deployment.folder)
        self.matrices = [m for m in self._arch.weights() if m.is_matrix and m.quantizable and m.layer is not None]
        self._dense: dict[str, Tensor] = {}
        self._experts: dict[int | None, ExpertMoments] = {}  # by layer
        self.stream = np.empty((sum(map(len, windows)), self._arch.hidden_size), np.float32)
        outputs = (m for m in self.matrices if m.kind.endswith(("out", "down")) and not m.experts)
        self._input_shares = dict.fromkeys(outputs, 0.0)  # the mean over tokens of |input|^2 / |stream|^2
        self._measure(self.matrices[0])
        if not np.isfinite(self.stream).all():
            raise LlmcError("the model's activations are not finite. Check its checkpoint, or use q4bf16_1.")

    def weights(self, module: WeightSpec) -> np.ndarray:
        stored = self._weights[f"{module.name}.weight"]
        return stored[module.expert] if module.experts else stored

    def strength(self, module: WeightSpec) -> float:
        """The energy that the matrix's block adds to the stream, beside the stream's own. 0 if that is not measured."""
        rest = (m for m in self.matrices[self.matrices.index(module) :] if m.kind.endswith(("out", "down")))
        if (output := next(rest)) not in self._input_shares:
            return 0.0
        sample = self.weights(output)[:: max(1, output.shape[0] // 64)].astype(np.float64)
        return self._input_shares[output] * float(np.square(sample).mean()) * output.shape[0]

    def of(self, module: WeightSpec) -> Tensor:
        """Of a matrix or of one expert's: [columns, columns], after an axis of heads if it has them."""
        if not (module.layer in self._experts if module.experts else module.name in self._dense):
            self._measure(module)
        moments = self._experts[module.layer].of(module) if module.experts else self._dense[module.name]
        if not moments.isfinite().all():
            raise LlmcError(f"the inputs of a layer's {module.kind} overflow. Use q4bf16_1 for this model.")
        return moments.to(self._device)

    def _measure(self, first: WeightSpec) -> None:
        """The inputs of `first`, and of as many of the matrices after it as there is room for."""
        self._dense, self._experts, room = {}, {}, self._memory
        for module in self.matrices[self.matrices.index(first._replace(expert=None)) :]:
            if module.layer is None or (module.experts and module.layer in self._experts):
                continue
            columns, block = module.shape[1], self._arch.layer(module.layer).feed_forward
            room -= 4 * columns * (columns * (module.heads or 1) + len(self.stream) * bool(module.experts))
            if room < 0 and (self._dense or self._experts):
                break
            if module.experts and isinstance(block, Experts):
                self._experts[module.layer] = ExpertMoments(block, module.layer, self._weights)
            else:
                stack = (module.heads,) if module.heads else ()
                self._dense[module.name] = torch.zeros((*stack, columns, columns), device=self._device)
        for inputs in self._run():
            for name, moments in self._dense.items():
                calibrated.add_moments(moments, inputs[name])
            for experts in self._experts.values():
                experts.add(inputs)

    def _run(self) -> Iterator[dict[str, np.ndarray]]:
        done, self._input_shares = 0, dict.fromkeys(self._input_shares, 0.0)
        for window in self._windows:
            for span in chunks(window, 0, len(window), self._executor.limits):
                captured = self._executor.capture([span])
                start, done = done, done + len(span.tokens)
                self.stream[start:done] = captured["stream"]
                sizes = _energies(captured["stream"]) + 1e-30
                for output in self._input_shares:
                    shares = _energies(captured[output.name]) / sizes
                    self._input_shares[output] += float(shares.sum()) / len(self.stream)
                yield captured


def _energies(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows).astype(np.float64)
