"""A checkpoint's tensors seen as the decoder's modules: found by the family's map, checked, fused and reordered."""

import logging
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from llmc.architecture import Architecture
from llmc.compiler.checkpoint.encoder_modules import EncoderModules
from llmc.compiler.families.family import Family
from llmc.errors import LlmcError
from llmc.quantization.importer import Importer, Tensor
from llmc.quantization.quantized import Quantized
from llmc.weight_format import FLOAT, WeightFormat
from llmc.weight_specs import WeightSpec

log = logging.getLogger(__name__)

# The config keys that set each module's rows, then its columns.
_HIDDEN, _QUERIES = ("hidden_size",), ("num_attention_heads", "head_dim")
_SHAPED_BY = {
    "embed": (("vocab_size",), _HIDDEN),
    "head": (("vocab_size",), _HIDDEN),
    "positions": (("max_position_embeddings",), _HIDDEN),
    "qkv": (("num_attention_heads", "num_key_value_heads", "head_dim"), _HIDDEN),
    "query_norm": (("head_dim",),),
    "key_norm": (("head_dim",),),
    "out": (_HIDDEN, _QUERIES),
    "up": (("intermediate_size",), _HIDDEN),
    "down": (_HIDDEN, ("intermediate_size",)),
}


class Modules:
    """Building one checks every name and shape, and reads no weights."""

    def __init__(
        self,
        name: str,
        tensors: Mapping[str, Tensor],
        family: Family,
        architecture: Architecture,
        importer: Importer | None = None,
        encoder: EncoderModules | None = None,
    ) -> None:
        self.name, self.architecture, self.encoder = name, architecture, encoder
        self._family, self._map, self._importer = family, family.weights, importer
        self._parts: dict[str, dict[str, Tensor]] = defaultdict(dict)  # by the checkpoint's module, then the last word
        for full_name, tensor in tensors.items():
            module, _, last = full_name.rpartition(".")
            self._parts[module][last] = tensor
        self.all = list(architecture.weights())
        used = {name for module in self.all for name in self._check(module)}
        self._check_unused(set(tensors) - used)

    def matrix(self, module: WeightSpec) -> np.ndarray | Quantized:
        """Quantized if the checkpoint's is, and if its parts can be fused as they are."""
        parts = [self._read(module, source, shape) for source, shape in self._sources(module)]
        packed = [part for part in parts if isinstance(part, Quantized)]
        matrix: np.ndarray | Quantized
        if self.stays_packed(module):
            matrix = Quantized.stack(packed)
        else:
            plain = [part.dequantized() if isinstance(part, Quantized) else part for part in parts]
            matrix = _stack(plain)
        return matrix if (rows := self._rows(module)) is None else matrix[rows]

    def bias(self, module: WeightSpec) -> np.ndarray:
        bias = _stack([self._parts[source]["bias"].read() for source, _ in self._sources(module)])
        return bias if (rows := self._rows(module)) is None else bias[rows]

    def norm(self, module: WeightSpec) -> np.ndarray:
        ((source, _),) = self._sources(module)
        return self._parts[source]["weight"].read().astype(np.float32) + np.float32(self._map.norm_offset)

    def origin(self, module: WeightSpec) -> str:
        return " or ".join(source for source, _ in self._sources(module))

    def stays_packed(self, module: WeightSpec) -> bool:
        if not all(self._is_packed(source) for source, _ in self._sources(module)):
            return False
        first, *others = self._permutations(module)
        return all(np.array_equal(first, other) for other in others)  # type: ignore[arg-type]

    def permutation(self, module: WeightSpec) -> np.ndarray | None:
        return self._permutations(module)[0]

    def imported_format(self, format: WeightFormat) -> WeightFormat:
        """`format`, corrected by what the tensors hold: configs are not always right about zeros and order."""
        assert self._importer
        matrices = [module for module in self.all if module.is_matrix and module.layer is not None]
        packed = [module for module in matrices if self.stays_packed(module)]
        sources = [source for module in packed for source, _ in self._sources(module)]
        zeros = format.default.zeros or any(self._importer.has_zeros(self._parts[source]) for source in sources)
        permuted = any(self.permutation(module) is not None for module in packed if module.kind != "down")
        format = format.changed(zeros=zeros, permuted=format.default.permuted or permuted)
        if loose := [module for module in matrices if module not in packed]:
            others = f" The same goes for {len(loose) - 1} more matrices." if len(loose) > 1 else ""
            log.warning(
                f"Note: {self.origin(loose[0])} is not quantized like the rest, or the parts differ in activation "
                f"order. To keep every value, it is stored in {format.dtype}.{others}"
            )
        return format.model_copy(update={"matrices": format.matrices | {module.name: FLOAT for module in loose}})

    def _sources(self, module: WeightSpec) -> list[tuple[str, tuple[int, ...]]]:
        """The checkpoint's modules that make up `module`, each with its shape."""
        if module.layer is None:
            names = [self._map.model[module.kind]]
            if module.kind == "embed" and self._only_head_is_stored():
                names = [self._map.model["head"]]
        else:
            found = self._map.layer[module.kind]
            prefix = self._map.layer_prefix.format(module.layer)
            names = [prefix + name for name in ([found] if isinstance(found, str) else found)]
        rows = [extent.length for extent in module.rows] if len(names) > 1 else module.shape[:1]
        return [(self._locate(name), (count, *module.shape[1:])) for name, count in zip(names, rows, strict=True)]

    def _locate(self, name: str) -> str:
        usual = name if name in ("lm_head", "output") else self._map.prefixes[0] + name
        return next((prefix + name for prefix in self._map.prefixes if self._parts.get(prefix + name)), usual)

    def _only_head_is_stored(self) -> bool:
        """Of two tied tensors, safetensors and AutoAWQ 0.2.7 keep the one whose name sorts first."""
        embedding, head = (self._parts.get(self._locate(self._map.model[kind])) for kind in ("embed", "head"))
        return self.architecture.tied_embeddings and not embedding and "weight" in (head or ())

    def _is_packed(self, source: str) -> bool:
        return self._importer is not None and self._importer.codes_name in self._parts[source]

    def _is_transposed(self, module: WeightSpec) -> bool:
        return self._map.transposed and module.is_matrix and module.layer is not None

    def _permutations(self, module: WeightSpec) -> list[np.ndarray | None]:
        return [
            self._importer.permutation(self._parts[source]) if self._importer and self._is_packed(source) else None
            for source, _ in self._sources(module)
        ]

    def _rows(self, module: WeightSpec) -> np.ndarray | None:
        if module.kind == "qkv" and module.layer is not None and self._map.qkv_rows:
            return self._map.qkv_rows(self.architecture.layer(module.layer).mixer)
        return None

    def _read(self, module: WeightSpec, source: str, shape: tuple[int, ...]) -> np.ndarray | Quantized:
        if self._importer and self._is_packed(source):
            return self._importer.read(self._parts[source], shape[0], shape[1], module.kind in ("embed", "positions"))
        weight = self._parts[source]["weight"].read()
        if weight.dtype.kind in "iub":
            raise LlmcError(
                f"{source}.weight holds {weight.dtype}, but the config has no quantization_config that llmc reads. "
                "Use the model's 16-bit checkpoint."
            )
        return weight.T if self._is_transposed(module) else weight

    def _check(self, module: WeightSpec) -> list[str]:
        """The names of the tensors that `module` accounts for."""
        used = []
        for source, shape in self._sources(module):
            expected = {"weight": shape[::-1] if self._is_transposed(module) else shape}
            if self._importer and self._is_packed(source):
                expected = self._importer.shapes(shape[0], shape[1], module.kind in ("embed", "positions"))
                used += [f"{source}.{last}" for last in (*self._importer.optional, *["bias"] * self._zero_bias(source))]
            if module.bias:
                expected["bias"] = shape[:1]
            for last, wanted in expected.items():
                used.append(f"{source}.{last}")
                if last not in self._parts[source]:
                    raise LlmcError(f"{self.name} has no tensor {used[-1]}. {self._why_missing(module)}")
                if (found := self._parts[source][last].shape) != wanted:
                    raise LlmcError(
                        f"{used[-1]} is {list(found)}, but {self._blame(module, source, found, wanted)} in the config "
                        f"makes it {list(wanted)}. Use the config that came with these weights."
                    )
        return used

    def _zero_bias(self, source: str) -> bool:
        """Old GPTQ packers give every matrix a bias, of zeros where the model has none."""
        return "bias" in self._parts[source] and not self._parts[source]["bias"].read().any()

    def _why_missing(self, module: WeightSpec) -> str:
        if module.kind == "head":
            return "If the model shares its embedding with its head, set tie_word_embeddings to true in the config."
        return "Check that the download is whole, and that the config came with these weights."

    def _blame(self, module: WeightSpec, source: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> str:
        by_axis = _SHAPED_BY.get(module.kind, (_HIDDEN,))
        if self._is_packed(source):
            by_axis += (("group_size",),)
        elif len(found) == len(wanted) == len(by_axis):
            by_axis = by_axis[::-1] if self._is_transposed(module) else by_axis
            by_axis = tuple(keys for keys, a, b in zip(by_axis, found, wanted, strict=True) if a != b)
        return " or ".join(dict.fromkeys(self._family.key(key) for keys in by_axis for key in keys))

    def _check_unused(self, names: set[str]) -> None:
        """A tensor that nothing reads is maths that would be left out."""
        head = f"{self._locate(self._map.model['head'])}.weight"
        if head in names:
            names.remove(head)
            embedding = self._parts[self._locate(self._map.model["embed"])].get("weight")
            if embedding and not np.array_equal(
                self._parts[head.removesuffix(".weight")]["weight"].read(), embedding.read()
            ):
                raise LlmcError(
                    f"{head} differs from the embedding, though the config ties them. Set tie_word_embeddings to false."
                )
        harmless = (*self._map.foreign, "inv_freq", "cos_cached", "sin_cached", "medusa_head.")
        if left := sorted(name for name in names if not any(mark in name for mark in harmless)):
            others = f" and {len(left) - 1} more tensors" if len(left) > 1 else ""
            raise LlmcError(
                f"{self.name} has {left[0]}{others}, for which its config has no place. Check "
                f"{self._family.key('num_hidden_layers')} and the bias keys; otherwise llmc lacks this architecture."
            )


def _stack(parts: list[np.ndarray]) -> np.ndarray:
    if len(parts) == 1:
        return parts[0]
    same = len({part.dtype for part in parts}) == 1
    return np.concatenate(parts if same else [part.astype(np.float32) for part in parts])
