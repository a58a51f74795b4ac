"""A LoRA adapter as PEFT saves it, and its merging into a checkpoint's tensors."""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from llmc.compiler.checkpoint.source import Source
from llmc.compiler.checkpoint.tensors import file_tensors
from llmc.compiler.families.settings import Settings
from llmc.errors import LlmcError
from llmc.hub import ADAPTER_CONFIG
from llmc.quantization.importer import Tensor

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
# Keys that change what an adapter computes, unless they are false, null or empty.
_VARIANTS = ["use_dora", "lora_bias", "use_qalora", "use_bdlora", "alora_invocation_tokens", "layer_replication"]
_VARIANTS += ["target_parameters", "trainable_token_indices", "arrow_config", "kasa_config", "monteclora_config"]
# These initializations also change the base weights, so the adapter suits only that changed base.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
_BY_PEFT = "Merge it with PEFT's merge_and_unload, and convert the result."


class LoraModule(NamedTuple):
    """Adds scale * B @ A to one module's weight."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


class PeftAdapter:
    """Building one checks the config and every name and rank, and reads no weights."""

    def __init__(self, source: Source) -> None:
        self.name, self.source = source.name, source
        if not source.find(ADAPTER_CONFIG):
            raise LlmcError(f"{source.name} has no {ADAPTER_CONFIG}. Give the folder or Hub name of a PEFT adapter.")
        self._config = config = Settings(source.json(ADAPTER_CONFIG), source.folder / ADAPTER_CONFIG)
        config.choice("peft_type", "LORA")
        config.choice("bias", "none")
        for key in (key for key in _VARIANTS if config.values.get(key)):
            config.refuse(key, _BY_PEFT)
        if str(config.values.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
            config.refuse("init_lora_weights", "Save it with path_initial_model_for_weight_conversion, as plain LoRA.")
        if not (path := next(filter(None, map(source.find, _WEIGHT_FILES)), None)):
            raise LlmcError(f"{source.name} has no {' or '.join(_WEIGHT_FILES)}. Download the adapter's weights.")

        factors: dict[str, dict[str, Tensor]] = {}
        for name, tensor in file_tensors(path).items():
            if not (match := _FACTOR.fullmatch(name)) or len(tensor.shape) != 2:
                kind = "modules_to_save, as" if config.values.get("modules_to_save") else "a tensor such as"
                raise LlmcError(f"{source.name}: llmc does not implement {kind} {name}. {_BY_PEFT}")
            factors.setdefault(match[1], {})[match[2]] = tensor
        if not factors:
            raise LlmcError(f"{path} has no tensors. Save the adapter again.")
        self.modules = {name: self._module(name, pair) for name, pair in factors.items()}

    def read(self, module: str, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """A, and B times the scale, in float32. `shape` is the base's [outputs, inputs]."""
        self.check(module, shape)
        own = self.modules[module]
        a, b = own.a.read().astype(np.float32), own.b.read().astype(np.float32) * np.float32(own.scale)
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise LlmcError(f"{self.name} holds NaN or infinity in {module}, so it is damaged.")
        return a, b

    def check(self, module: str, shape: tuple[int, ...]) -> None:
        own = self.modules[module]
        rank = own.a.shape[0]
        for letter, found, wanted in (("A", own.a.shape, (rank, *shape[1:])), ("B", own.b.shape, (shape[0], rank))):
            if found != wanted:
                raise LlmcError(
                    f"{self.name} is an adapter for another model: its {module}.lora_{letter}.weight is {list(found)}, "
                    f"and this model needs {list(wanted)}."
                )

    def merged_into(
        self, tensors: Mapping[str, Tensor], prefixes: tuple[str, ...], transposed: bool
    ) -> dict[str, Tensor]:
        """Either side's names may have `prefixes`. With `transposed`, layers' weights are [inputs, outputs]."""
        merged = dict(tensors)
        for module in self.modules:
            stems = [module.removeprefix(prefix) for prefix in prefixes]
            names = (f"{prefix}{stem}.weight" for stem in stems for prefix in prefixes)
            if not (name := next((name for name in names if name in tensors), None)):
                raise LlmcError(
                    f"{self.name} changes {module}, and the base has no such weight. It may be another model, be "
                    "quantized, or tie that weight to its embedding. --lora-modules takes a quantized base."
                )
            flipped = transposed and module != "lm_head"
            self.check(module, tensors[name].shape[::-1] if flipped else tensors[name].shape)
            merged[name] = Tensor(tensors[name].shape, functools.partial(self._sum, module, tensors[name], flipped))
        return merged

    def _sum(self, module: str, base: Tensor, transposed: bool) -> np.ndarray:
        a, b = self.read(module, base.shape[::-1] if transposed else base.shape)
        return base.read().astype(np.float32) + (a.T @ b.T if transposed else b @ a)

    def _module(self, name: str, pair: Mapping[str, Tensor]) -> LoraModule:
        if len(pair) < 2:
            raise LlmcError(f"{self.name} has only lora_{min(pair)} of {name}. Save the adapter again.")
        rank = self._patterned(name, "rank_pattern", "r")
        if (found := (pair["A"].shape[0], pair["B"].shape[1])) != (rank, rank):
            raise LlmcError(
                f"{self.name}: {name} has rank {max(found, key=lambda one: one != rank)}, and r or rank_pattern in "
                f"{ADAPTER_CONFIG} makes it {rank:g}. Use the config that came with these weights."
            )
        divisor = rank**0.5 if self._config.flag("use_rslora", False) else rank
        return LoraModule(pair["A"], pair["B"], self._patterned(name, "alpha_pattern", "lora_alpha") / divisor)

    def _patterned(self, module: str, patterns_key: str, usual_key: str) -> float:
        """As in PEFT, the first pattern that matches the end of the module's name wins."""
        patterns = self._config.section(patterns_key)
        for pattern in patterns.values:
            try:
                if re.match(rf"(.*\.)?({pattern})$", module):
                    return patterns.number(pattern)
            except re.error:
                self._config.malformed(patterns_key, "keyed by regular expressions")
        return self._config.number(usual_key, 8)
