"""Shares a budget of bits among a model's matrices, so that those whose errors cost the most get the widest codes."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from llmc.errors import LlmcError
from llmc.weight_format import MatrixFormat, WeightFormat
from llmc.weight_specs import WeightSpec

WIDTHS = (3, 4, 5, 6, 8)  # of codes. Each further bit leaves a quarter of the squared error.
# Small models lose the most by rounding, and are cheap to hold and to read. Between these sizes the budget is linear.
_USUAL_BITS = {150e6: 6.1, 400e6: 5.85, 1000e6: 4.9}
# A matrix's cost is the KL divergence that rounding it causes, as a share of that of all the layers. These are for all
# layers together, by the last word of the matrix's kind. From the Fisher information of SmolLM2 in three sizes, where
# they differ by a few hundredths, although the matrices' shares of the weights differ much.
_KIND_COSTS = {"out": 0.06, "up": 0.28, "down": 0.23}
_MIXER_INPUT_COST = 0.43  # for any other kind
_HEAD_COST, _TABLE_COST = 0.5, 0.02  # the latter for a table that is only looked up
_FIRST_MLP, _LAST_MLP = 2.0, 5.0  # times the cost of a neighbour's
_RECENT = 8  # layers that a measured one is compared with


def usual_bits_per_weight(specs: Sequence[WeightSpec]) -> float:
    return float(np.interp(sum(spec.size for spec in specs), list(_USUAL_BITS), list(_USUAL_BITS.values())))


def usual_costs(specs: Sequence[WeightSpec]) -> dict[str, float]:
    """Of each matrix that can be quantized, without data."""
    matrices = [spec for spec in specs if spec.is_matrix and spec.quantizable]
    layers = 1 + max(spec.layer or 0 for spec in matrices)
    head = "head" if any(spec.name == "head" for spec in matrices) else "embed"

    def cost(spec: WeightSpec) -> float:
        if spec.layer is None:
            return _HEAD_COST if spec.name == head else _TABLE_COST
        share = _KIND_COSTS.get(word := spec.kind.rpartition(".")[2], _MIXER_INPUT_COST) / layers
        if word not in ("up", "down"):
            return share
        return share * (0.5 + 0.7 * spec.layer / layers) * {0: _FIRST_MLP, layers - 1: _LAST_MLP}.get(spec.layer, 1)

    return {spec.name: cost(spec) for spec in matrices}


def expected_costs(specs: Sequence[WeightSpec], strengths: Mapping[str, float]) -> dict[str, float]:
    """The usual costs, corrected by how strongly each measured matrix's block moves the residual stream.

    The square root of that, beside the layers before it, foretells the Fisher information best.
    """
    costs, earlier = usual_costs(specs), defaultdict[str, list[float]](list)
    for spec in (spec for spec in specs if strengths.get(spec.name, 0) > 0):
        earlier[spec.kind].append(strengths[spec.name])
        costs[spec.name] *= (
            float(np.clip(strengths[spec.name] / np.median(earlier[spec.kind][-_RECENT:]), 0.3, 9)) ** 0.5
        )
    return costs


def table_widths(specs: Sequence[WeightSpec], embedding_bits: int | None) -> dict[str, int]:
    """Those that the user settles. What makes per-layer inputs counts as the embedding, as in every scheme."""
    tables = (spec.name for spec in specs if spec.is_matrix and spec.quantizable and spec.layer is None)
    return dict.fromkeys(tables, embedding_bits) if embedding_bits else {}


def _stored_bits(spec: WeightSpec, width: int) -> float:
    """With its bias. A width of 0 leaves a matrix in float16."""
    rows, format = spec.shape[0] * (spec.experts or 1), MatrixFormat.of_bits(width)
    if not spec.is_matrix:
        return 32 * rows * (1 + spec.bias)
    return rows * (8 * format.bytes_per_weight("float16") * format.stored_columns(spec.shape[1]) + 32 * spec.bias)


def allocate(
    specs: Sequence[WeightSpec], costs: Mapping[str, float], bits_per_weight: float | None, settled: Mapping[str, int]
) -> dict[str, int]:
    """The width of each matrix. `costs` compares their errors at equal widths. `settled` ones keep theirs.

    The budget counts all that is stored for `specs`. The usual one is exceeded if it is less than 4-bit codes need.
    """
    free = {spec.name: spec for spec in specs if spec.name in costs and spec.name not in settled}
    ladder = WIDTHS if bits_per_weight else WIDTHS[1:]
    widths, weights = dict.fromkeys(free, ladder[0]) | dict(settled), sum(spec.size for spec in specs)
    least = sum(_stored_bits(spec, widths.get(spec.name, 0)) for spec in specs)
    left = (bits_per_weight or usual_bits_per_weight(specs)) * weights - least
    if left < 0 and bits_per_weight:
        needed = np.ceil(100 * least / weights) / 100
        raise LlmcError(f"--bits-per-weight {bits_per_weight:g} is too few: this model needs {needed:.2f} or more.")
    steps: list[tuple[float, str, int, float]] = []  # each matrix's next, by the error that it removes for a bit

    def offer(name: str) -> None:
        if wider := next((width for width in ladder if width > widths[name]), 0):
            price = _stored_bits(free[name], wider) - _stored_bits(free[name], widths[name])
            heapq.heappush(steps, (costs[name] * (4.0**-wider - 4.0 ** -widths[name]) / price, name, wider, price))

    for name in free:
        offer(name)
    while steps:
        _, name, wider, price = heapq.heappop(steps)
        if price <= left:
            widths[name], left = wider, left - price
            offer(name)
    return widths


def mixed_format(name: str, specs: Sequence[WeightSpec], widths: Mapping[str, int]) -> WeightFormat:
    """The default is the width that most of the layers' weights have."""
    layers = [spec for spec in specs if spec.layer is not None and spec.name in widths]
    usual = max(WIDTHS, key=lambda width: sum(spec.size for spec in layers if widths[spec.name] == width))
    stated = [spec for spec in specs if spec.name in widths and (spec.layer is None or widths[spec.name] != usual)]
    matrices = {spec.name: MatrixFormat.of_bits(widths[spec.name]) for spec in stated}
    matrices["vision.*"] = MatrixFormat.of_bits(8)  # as the other schemes have it
    return WeightFormat(name=name, dtype="float16", default=MatrixFormat.of_bits(usual), matrices=matrices)
