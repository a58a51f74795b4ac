"""A checkpoint's tensors seen as the decoder's modules: found by the family's map, checked, fused and reordered."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from llmc.architecture import Architecture, Attention
from llmc.compiler.checkpoint.encoder_modules import EncoderModules
from llmc.compiler.checkpoint.extra_tensors import without_extras
from llmc.compiler.checkpoint.matrix_formats import stored_as
from llmc.compiler.checkpoint.tensor_index import TensorIndex
from llmc.compiler.families.family import MTP_LAYERS, Family, Layout
from llmc.errors import LlmcError
from llmc.quantization.importer import Importer, Tensor
from llmc.quantization.quantized import Quantized
from llmc.weight_format import FLOAT, FP4, MatrixFormat, WeightFormat
from llmc.weight_specs import WeightSpec

log = logging.getLogger(__name__)

# The config keys that set each module's rows, then its columns.
_HIDDEN, _QUERIES = ("hidden_size",), ("num_attention_heads", "head_dim")
_EXPERTS, _EXPERT_WIDTH = ("num_local_experts",), ("moe_intermediate_size",)
_RECURRENT = ("a size of the recurrent layers",)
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
    "sinks": (("num_attention_heads",),),
    "gate": (_QUERIES, _HIDDEN),
    "recurrent.in": (_RECURRENT, _HIDDEN),
    "recurrent.out": (_HIDDEN, _RECURRENT),
    **dict.fromkeys(("conv", "conv_bias", "a_log", "dt_bias", "skip", "output_scale"), (_RECURRENT,)),
    "latent.query_in": (("q_lora_rank",), _HIDDEN),
    "latent.query_norm": (("q_lora_rank",),),
    "latent.queries": (("num_attention_heads", "qk_nope_head_dim", "qk_rope_head_dim"), ("q_lora_rank",)),
    "latent.in": (("kv_lora_rank", "qk_rope_head_dim"), _HIDDEN),
    "latent.norm": (("kv_lora_rank",),),
    "latent.keys": (("num_attention_heads", "qk_nope_head_dim", "v_head_dim"), ("kv_lora_rank",)),
    "embed.layers": (("vocab_size",), ("num_hidden_layers", "hidden_size_per_layer_input")),
    "expert_scales": (_EXPERTS,),
    "router": (_EXPERTS, _HIDDEN),
    "score_bias": (_EXPERTS,),
    "experts.up": (_EXPERT_WIDTH, _HIDDEN),
    "experts.down": (_HIDDEN, _EXPERT_WIDTH),
    "shared.up": (("the shared expert's width",), _HIDDEN),
    "shared.down": (_HIDDEN, ("the shared expert's width",)),
}


class Modules:
    """Building one checks every name and shape. Without `tensors`, it only knows the names that they would have.

    A layer's experts are read one at a time: methods that give arrays take what `WeightSpec.each` gives.
    """

    def __init__(
        self,
        name: str,
        tensors: Mapping[str, Tensor] | None,
        family: Family,
        architecture: Architecture,
        importer: Importer | None = None,
        encoder: EncoderModules | None = None,
    ) -> None:
        self.name, self.architecture, self.encoder = name, architecture, encoder
        self._family, self._map, self._importer = family, family.weights, importer
        self._parts = TensorIndex(tensors or {})
        if architecture.tied_embeddings and self._has_another_head():
            log.warning(
                "Note: the config ties the head to the embedding, but another head is stored. That one is used."
            )
            self.architecture = architecture.model_copy(update={"tied_embeddings": False})
        self.all = list(self.architecture.weights())
        self.left_out: list[str] = []  # the parts of the checkpoint that llmc does not run
        self.extras: dict[str, np.ndarray] = {}  # stored as they are
        self.named = {module.name: module for module in self.all}
        if tensors is not None:
            used = {name for module in self.all for one in module.each() for name in self._check(one)}
            self._check_unused(set(tensors) - used)

    def matrix(self, module: WeightSpec, wanted: slice | None = None) -> np.ndarray | Quantized:
        """Or the `wanted` rows of it. Quantized if the checkpoint's are, and if they can be fused as they are."""
        sources, rows = self._sources(module), self._rows(module)
        if wanted:
            owners = np.repeat(np.arange(len(sources)), [shape[0] for _, shape in sources])
            rows = (np.arange(len(owners)) if rows is None else rows)[wanted]
            needed = np.unique(owners[rows])
            sources, rows = [sources[index] for index in needed], np.cumsum(np.isin(owners, needed))[rows] - 1
        parts = [self._read(module, source, shape) for source, shape in sources]
        packed = [part for part in parts if isinstance(part, Quantized)]
        matrix: np.ndarray | Quantized
        if len(packed) == len(parts) and not module.heads and Quantized.can_stack(packed):
            matrix = Quantized.stack(packed)
        else:
            matrix = _stack([part.dequantized() if isinstance(part, Quantized) else part for part in parts])
        matrix = matrix if rows is None else matrix[rows]
        if (layout := self._layout(module)) and layout.transposed and isinstance(matrix, np.ndarray):
            return matrix.reshape(module.heads, module.shape[1], -1).swapaxes(1, 2).reshape(module.shape)
        return matrix

    def bias(self, module: WeightSpec) -> np.ndarray:
        bias = _stack([self._parts[source]["bias"].read() for source, _ in self._sources(module)])
        return bias if (rows := self._rows(module)) is None else bias[rows]

    def norm(self, module: WeightSpec) -> np.ndarray:
        ((source, _),) = self._sources(module)
        offset = self._map.norm_offset if module.kind.endswith("norm") else 0.0
        values = self._parts[source]["weight"].read().astype(np.float32).ravel() + np.float32(offset)
        return values if (rows := self._rows(module)) is None else values[rows]

    def origin(self, module: WeightSpec) -> str:
        return " or ".join(source for source, _ in self._sources(module))

    def stays_packed(self, module: WeightSpec) -> bool:
        if module.heads or not all(self._is_packed(source) for source, _ in self._sources(module)):
            return False
        first, *others = self._permutations(module)
        return all(np.array_equal(first, other) for other in others)  # type: ignore[arg-type]

    def permutation(self, module: WeightSpec) -> np.ndarray | None:
        return self._permutations(module)[0]

    def formats(
        self, module: WeightSpec, of_source: Callable[[str], MatrixFormat] | None = None
    ) -> list[list[MatrixFormat]]:
        """For each extent of its rows, the formats of the checkpoint's modules that those come from."""

        def format_of(source: str) -> MatrixFormat:
            return of_source(source) if of_source else self._parts[source]["weight"].format

        if module.heads or self._is_transposed(module):  # the stored groups would run the other way
            return [[FLOAT]] * len(module.rows)
        if module.experts:
            experts = module.each()[:1] if of_source else module.each()
            return [[format_of(source) for one in experts for source, _ in self._sources(one)]] * len(module.rows)
        sources, rows = self._sources(module), self._rows(module)
        owners = np.repeat(np.arange(len(sources)), [shape[0] for _, shape in sources])
        extents = np.split(
            owners if rows is None else owners[rows], np.cumsum([n for n, _ in module.rows[:-1]], dtype=int)
        )
        return [[format_of(sources[index][0]) for index in np.unique(extent)] for extent in extents]

    def imported_format(self, format: WeightFormat) -> WeightFormat:
        """`format`, corrected by what the tensors hold: configs are not always right about zeros and order."""
        assert self._importer
        matrices = [module for module in self.all if module.layer is not None and self._importer.format.of(module).bits]
        unpacked = (next((one for one in module.each() if not self.stays_packed(one)), None) for module in matrices)
        loose = [one for one in unpacked if one]  # a layer's experts share a format, so one speaks for all
        names = {module.name: FLOAT for module in loose}
        if FP4 not in format.matrices.values():
            packed = [one for module in matrices if module.name not in names for one in module.each()]
            sources = [source for module in packed for source, _ in self._sources(module)]
            zeros = format.default.zeros or any(self._importer.has_zeros(self._parts[source]) for source in sources)
            permuted = any(self.permutation(one) is not None for one in packed if not one.kind.endswith("down"))
            format = format.changed(zeros=zeros, permuted=format.default.permuted or permuted)
        if not format.default.permuted:  # some of a fused matrix's rows may still be quantized
            for one in loose:
                found = self.formats(one, lambda source: format.default if self._is_packed(source) else FLOAT)
                names |= entries if len(entries := stored_as(one, found, format.dtype)) > 1 else {}
        if loose := [one for one in loose if not one.heads]:  # those are always unpacked
            others = f" The same goes for {len(loose) - 1} more matrices." if len(loose) > 1 else ""
            log.warning(
                f"Note: {self.origin(loose[0])} is not quantized like the rest, or the parts differ in activation "
                f"order. To keep every value, it is stored in {format.dtype}.{others}"
            )
        return format.with_matrices(names)

    def _sources(self, module: WeightSpec) -> list[tuple[str, tuple[int, ...]]]:
        """The checkpoint's modules that make up `module`, each with its shape."""
        if module.layer is None:
            names = [self._map.model[module.kind]]
            if module.kind == "embed" and self._only_head_is_stored():
                names = [self._map.model["head"]]
        elif fused := self._fused(module):
            return [(self._parts.expert_of(fused, module.expert or 0), module.shape)]
        else:
            found = self._map.layer[module.kind]
            prefix = self._map.layer_prefix.format(module.layer)
            names = [prefix + name.format(module.expert) for name in ([found] if isinstance(found, str) else found)]
        counts = [extent.length for extent in module.rows] if len(names) > 1 else module.shape[:1]
        shapes = layout.shapes if (layout := self._layout(module)) else [(count,) for count in counts]
        columns = (module.shape[0] // module.heads,) if layout and layout.transposed else module.shape[1:]
        # `qkv` has fewer extents than names in a layer without keys or values of its own.
        return [(self._locate(name), (*shape, *columns)) for name, shape in zip(names, shapes, strict=False)]

    def _layout(self, module: WeightSpec) -> Layout | None:
        if module.layer is None or module.kind not in self._map.layouts:
            return None
        return self._map.layouts[module.kind](self.architecture.layer(module.layer).mixer)

    def _locate(self, name: str) -> str:
        usual = name if name in ("lm_head", "output") else self._map.prefixes[0] + name
        spellings = [name, *(name.replace(old, new) for old, new in self._map.synonyms.items())]
        places = (prefix + spelling for spelling in spellings for prefix in self._map.prefixes)
        return next((place for place in places if self._parts[place]), usual)

    def _fused(self, module: WeightSpec) -> str | None:
        """The checkpoint's module that holds all the experts of `module`, unless it stores them one by one."""
        if module.kind not in self._map.fused.tensors:
            return None
        fused = self._locate(self._map.layer_prefix.format(module.layer) + self._map.fused.tensors[module.kind])
        return fused if self._parts[fused] or module.kind not in self._map.layer else None

    def _only_head_is_stored(self) -> bool:
        """Of two tied tensors, safetensors and AutoAWQ 0.2.7 keep the one whose name sorts first."""
        embedding, head = (self._parts[self._locate(self._map.model[kind])] for kind in ("embed", "head"))
        return self.architecture.tied_embeddings and not embedding and "weight" in head

    def _has_another_head(self) -> bool:
        embedding, head = (self._parts[self._locate(self._map.model[kind])] for kind in ("embed", "head"))
        if not (head and "weight" in embedding):
            return False
        if "weight" not in head or head["weight"].format.bits or embedding["weight"].format.bits:
            return "weight" in head or self._is_packed(self._locate(self._map.model["head"]))
        return not np.array_equal(head["weight"].read(), embedding["weight"].read())

    def _is_packed(self, source: str) -> bool:
        return self._importer is not None and self._importer.codes_name in self._parts[source]

    def _is_transposed(self, module: WeightSpec) -> bool:
        if self._fused(module):
            return self._map.fused.transposed
        return self._map.transposed and module.is_matrix and module.layer is not None

    def _permutations(self, module: WeightSpec) -> list[np.ndarray | None]:
        return [
            self._importer.permutation(self._parts[source]) if self._importer and self._is_packed(source) else None
            for source, _ in self._sources(module)
        ]

    def _rows(self, module: WeightSpec) -> np.ndarray | None:
        if layout := self._layout(module):
            return layout.rows
        mixer = None if module.layer is None else self.architecture.layer(module.layer).mixer
        if module.kind == "qkv" and isinstance(mixer, Attention) and self._map.qkv_rows:
            return self._map.qkv_rows(mixer)
        if module.gated and self._map.fused.interleaved and self._fused(module):
            return np.arange(module.shape[0]).reshape(-1, 2).T.ravel()
        return None

    def _read(self, module: WeightSpec, source: str, shape: tuple[int, ...]) -> np.ndarray | Quantized:
        if self._importer and self._is_packed(source):
            return self._importer.read(self._parts[source], shape[0], shape[1], module.kind in ("embed", "positions"))
        weight = self._parts[source]["weight"].read()
        if isinstance(weight, Quantized):
            return weight.dequantized().T if self._is_transposed(module) else weight
        if weight.dtype.kind in "iub" or weight.dtype.itemsize == 1:
            raise LlmcError(
                f"{self._parts.name(source, 'weight')} holds {weight.dtype}, but the config has no "
                "quantization_config that llmc reads. Use the model's 16-bit checkpoint."
            )
        return weight.T if self._is_transposed(module) else weight

    def _check(self, module: WeightSpec) -> list[str]:
        """The names of the tensors that `module` accounts for."""
        used = []
        for source, shape in self._sources(module):
            expected = {"weight": shape[::-1] if self._is_transposed(module) else shape}
            if self._importer and self._is_packed(source):
                expected = self._importer.shapes(shape[0], shape[1], module.kind in ("embed", "positions"))
                spare = (*self._importer.optional, *["bias"] * self._zero_bias(source))
                used += [self._parts.name(source, last) for last in spare]
            if module.bias:
                expected["bias"] = shape[:1]
            for last, wanted in expected.items():
                used.append(self._parts.name(source, last))
                if last not in self._parts[source]:
                    raise LlmcError(f"{self.name} has no tensor {used[-1]}. {self._why_missing(module)}")
                whole = self._parts.whole(source)
                stack = (module.experts,) if whole != source else ()
                if (found := self._parts[whole][last].shape) != (*stack, *wanted):
                    blamed = self._blame(module, source, found[len(stack) :], wanted)
                    raise LlmcError(
                        f"{used[-1]} is {list(found)}, but {blamed} in the config makes it {[*stack, *wanted]}. "
                        "Use the config that came with these weights."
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
        if found == wanted:  # each expert is right, so their number is not
            by_axis = (_EXPERTS,)
        elif self._is_packed(source):
            by_axis += (("group_size",),)
        elif len(found) == len(wanted) == len(by_axis):
            by_axis = by_axis[::-1] if self._is_transposed(module) else by_axis
            by_axis = tuple(keys for keys, a, b in zip(by_axis, found, wanted, strict=True) if a != b)
        return " or ".join(dict.fromkeys(self._family.key(key) for keys in by_axis for key in keys))

    def _check_unused(self, names: set[str]) -> None:
        """A tensor that nothing reads is maths that would be left out, unless it is known to be harmless."""
        names.discard(f"{self._locate(self._map.model['head'])}.weight")  # a copy of a tied embedding
        left_out = {**self._map.left_out, **dict.fromkeys(self._drafting_layers(), MTP_LAYERS)}
        self.left_out = sorted({part for mark, part in left_out.items() if any(mark in name for name in names)})
        harmless = (
            *self._map.foreign,
            *self._map.unread(self.architecture),
            *left_out,
            "inv_freq",
            "cos_cached",
            "sin_cached",
            "medusa_head.",
        )
        unknown = [name for name in names if not any(mark in name for mark in harmless)]
        if left := without_extras(unknown):
            others = f" and {len(left) - 1} more tensors" if len(left) > 1 else ""
            raise LlmcError(
                f"{self.name} has {left[0]}{others}, for which its config has no place. Check "
                f"{self._family.key('num_hidden_layers')} and the bias keys; otherwise llmc lacks this architecture."
            )

    def _drafting_layers(self) -> Iterator[str]:
        """How the names in each of them start."""
        for layer in itertools.count(self.architecture.num_layers):
            prefix = self._map.layer_prefix.format(layer)
            if not (self._map.drafting_module and self._parts[self._locate(prefix + self._map.drafting_module)]):
                return
            yield prefix


def _stack(parts: list[np.ndarray]) -> np.ndarray:
    if len(parts) == 1:
        return parts[0]
    same = len({part.dtype for part in parts}) == 1
    return np.concatenate(parts if same else [part.astype(np.float32) for part in parts])
