"""Converts a PEFT adapter for a converted model, so that a server can hold it beside the model's weights."""

from pathlib import Path

import numpy as np

from llmc.adapters import Factors, save_adapter
from llmc.compiler.checkpoint.modules import Modules
from llmc.compiler.checkpoint.peft import PeftAdapter
from llmc.compiler.checkpoint.source import Source
from llmc.compiler.convert.weights import gated_rows
from llmc.compiler.families.family import Family
from llmc.compiler.families.registry import FAMILIES
from llmc.config import ModelConfig
from llmc.errors import LlmcError
from llmc.weight_specs import WeightSpec
from llmc.weights import WEIGHTS_FILE, StoredWeights

_MERGE = "`llmc convert_weight` can merge it into its base instead."


class AdapterModules(Modules):
    """Finds an adapter's modules by the family's map. Unlike a checkpoint, it may leave any out."""

    def __init__(self, adapter: PeftAdapter, family: Family, config: ModelConfig) -> None:
        self._adapter, self.unplaced = adapter, set(adapter.modules)
        tensors = {f"{name}.weight": module.a for name, module in adapter.modules.items()}
        super().__init__(adapter.name, tensors, family, config.architecture)

    def factors(self, matrix: WeightSpec) -> Factors | None:
        sources = self._sources(matrix)
        found = {name: self._adapter.read(name, shape) for name, shape in sources if name in self._adapter.modules}
        if not found:
            return None
        self.unplaced -= found.keys()
        rank = max(len(a) for a, _ in found.values())
        segment = np.repeat(np.arange(len(sources), dtype=np.uint8), [shape[0] for _, shape in sources])
        a, b = np.zeros((len(sources), rank, matrix.shape[1]), np.float32), np.zeros((len(segment), rank), np.float32)
        for number, (name, _) in enumerate(sources):
            if name in found:
                own_rank = len(found[name][0])
                a[number, :own_rank], b[segment == number, :own_rank] = found[name]
        return Factors(a, b, segment) if (rows := self._rows(matrix)) is None else Factors(a, b[rows], segment[rows])

    def _check(self, module: WeightSpec) -> list[str]:
        return []

    def _check_unused(self, names: set[str]) -> None:
        pass


def convert_adapter(adapter: str, model: Path, output: Path) -> None:
    """`adapter` is PEFT's folder or a Hub name, and `model` a converted folder."""
    config, peft = ModelConfig.load(model), PeftAdapter(Source(adapter))
    family = FAMILIES.get(config.model_type)
    if not family or family.weights_for:
        raise LlmcError(f"llmc serves no adapters beside a model of type {config.model_type}. {_MERGE}")
    modules, matrices = AdapterModules(peft, family, config), dict[str, Factors]()
    stored = StoredWeights(model) if (model / WEIGHTS_FILE).exists() else None
    for matrix in (spec for spec in modules.all if spec.dense):
        if factors := modules.factors(matrix):
            a, b, segment = _in_stored_order(matrix, factors, stored) if stored else factors
            with np.errstate(over="ignore"):
                a, b = a.astype(config.quantization.dtype), b.astype(config.quantization.dtype)
            if not (np.isfinite(a).all() and np.isfinite(b).all()):
                raise LlmcError(f"{adapter} has values in {modules.origin(matrix)} that are too large for {a.dtype}.")
            matrices |= _by_piece(Factors(a, b, segment), config.quantization.pieces(matrix))
    if config.pooling and config.pooling.task == "embed":  # BERT's pooler is no part of an embedding
        modules.unplaced -= {"pooler.dense", "bert.pooler.dense", "roberta.pooler.dense"}
    if modules.unplaced:
        raise LlmcError(
            f"{adapter} changes {min(modules.unplaced)}. Either this model has no such module, or it is no dense "
            f"matrix within a layer, and llmc serves adapters of those only. If it is the right model, {_MERGE}"
        )
    save_adapter(output, matrices)


def _by_piece(factors: Factors, pieces: list[WeightSpec]) -> dict[str, Factors]:
    """A fused matrix whose parts differ in format is stored as two, and each needs only the segments of its rows."""
    found, end = {}, 0
    for piece in pieces:
        rows = slice(end, end := end + piece.shape[0])
        used, segment = np.unique(factors.segment[rows], return_inverse=True)
        found[piece.name] = Factors(factors.a[used], factors.b[rows], segment.astype(np.uint8))
    return found


def _in_stored_order(matrix: WeightSpec, factors: Factors, stored: StoredWeights) -> Factors:
    """An import with activation order has reordered the rows of `up` and the columns of `down`."""
    stem, kind = matrix.name.rsplit(".", 1)
    if kind not in ("up", "down"):
        return factors
    if f"{stem}.down.order" not in stored:
        if stored.format.default.permuted:
            raise LlmcError(f"{stored.path} lacks the activation order that adapters need. Convert the model again.")
        return factors
    order = stored[f"{stem}.down.order"]
    if kind == "down":
        return factors._replace(a=factors.a[..., order])
    rows = gated_rows(order, matrix)
    return Factors(factors.a, factors.b[rows], factors.segment[rows])
