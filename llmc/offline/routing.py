"""The experts that tokens choose, worked out again from the logits that a library built with `capture` returns."""

import numpy as np

from llmc.architecture import Experts

ROUTER_LOGITS = "layers.{}.router.logits"  # their name among the captured activations


def chosen_experts(spec: Experts, logits: np.ndarray, score_bias: np.ndarray | None = None) -> np.ndarray:
    """[tokens, top_k], by the rules of ROUTER in compiler/kernels/signatures.py. `logits` may have further columns."""
    logits = logits[:, : spec.count].astype(np.float64)
    totals = np.logaddexp(logits, 0) if spec.sigmoid else np.logaddexp.reduce(logits, axis=1, keepdims=True)
    scores = np.exp(logits - totals) + (0 if score_bias is None else score_bias)
    if spec.groups > 1:
        grouped = scores.reshape(len(scores), spec.groups, -1)
        ranked = np.argsort(-np.sort(grouped)[..., -2:].sum(-1), kind="stable")
        grouped[np.arange(len(scores))[:, None], ranked[:, spec.top_groups :]] = -np.inf
    return np.argsort(-scores, kind="stable")[:, : spec.top_k]


def evenly_touched(count: int, top_k: int, tokens: int) -> float:
    """How many distinct experts so many tokens choose on average, if each chooses at random."""
    return count * (1 - (1 - top_k / count) ** tokens)
