"""A checkpoint's tensors, grouped by the module that they belong to."""

import functools
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from llmc.quantization.importer import Parts, Tensor


class TensorIndex:
    """Gives a module's tensors by the last word of their names.

    Not every parameter is a module's `weight`: there are `self_attn.sinks`, and `experts.down_proj` beside
    `experts.down_proj_bias`. Those count as modules of their own, with the parts `weight` and `bias`.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        self._names: dict[tuple[str, str], str] = {}
        self._fused: dict[str, str] = {}  # the module that each expert's is a slice of
        self._held: tuple[str, dict[str, np.ndarray]] = "", {}  # what has been read of the last fused module
        for name, tensor in tensors.items():
            module, _, last = name.rpartition(".")
            places = [(module, last)]
            if last != "weight":
                places.append((name, "weight"))
            if last.endswith(("_bias", "_blocks", "_scales")):
                module, _, last = name.rpartition("_")
                places.append((module, last))
            for module, last in places:
                self._parts[module][last], self._names[module, last] = tensor, name

    def __getitem__(self, module: str) -> Parts:
        """Empty if there is no such module."""
        return self._parts.get(module, {})

    def whole(self, module: str) -> str:
        """The module as the checkpoint has it."""
        return self._fused.get(module, module)

    def name(self, module: str, last: str) -> str:
        """The tensor's name in the checkpoint, or the one that it would have."""
        return self._names.get((self.whole(module), last), f"{self.whole(module)}.{last}")

    def expert_of(self, fused: str, expert: int) -> str:
        """A name for one expert's slice of a module whose tensors have a leading axis of experts."""
        if (module := f"{fused}[{expert}]") not in self._fused:
            self._fused[module] = fused
            self._parts[module] = {
                last: Tensor(tensor.shape[1:], functools.partial(self._slice, fused, last, expert), tensor.format)
                for last, tensor in self[fused].items()
            }
        return module

    def _slice(self, fused: str, last: str, expert: int) -> np.ndarray:
        if self._held[0] != fused:
            self._held = fused, {}
        if last not in (arrays := self._held[1]):
            arrays[last] = self[fused][last].read()
        return arrays[last][expert]
