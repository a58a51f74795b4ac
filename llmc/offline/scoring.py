"""Scores a compiled model on windows of text, alone or against a reference, the way llama.cpp's perplexity does."""

import contextlib
import math
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from llmc.compiler.weight_layout import layout, parameter_count, stored_bytes
from llmc.errors import LlmcError
from llmc.offline.windows import chunks
from llmc.progress import tracked
from llmc.runtime.deploy.deployment import Deployment
from llmc.runtime.executor.executor import Executor

_ROWS = 128  # of logits held at once


def score(model: Deployment, reference: Deployment | None, windows: list[list[int]]) -> dict[str, Any]:
    """The two models run one after the other, so that only one need fit in memory."""
    specs, format = list(model.config.architecture.weights()), model.config.quantization
    losses, reference_losses, divergences, agreements = [], [], [], []
    with tempfile.TemporaryFile() as kept:
        if reference:
            for theirs, targets in log_probabilities(reference, windows, "Running the reference"):
                reference_losses.append(-theirs[np.arange(len(targets)), targets])
                np.save(kept, theirs)
            kept.seek(0)
        for ours, targets in log_probabilities(model, windows, "Scoring"):
            losses.append(-ours[np.arange(len(targets)), targets])
            if reference:
                theirs = np.load(kept)
                divergences.append((np.exp(theirs) * (theirs - ours)).sum(1, dtype=np.float64))
                agreements.append(ours.argmax(1) == theirs.argmax(1))
    report = {
        "quantization": format.name,
        "bits_per_weight": 8 * stored_bytes(layout(specs, format)) / parameter_count(specs),
        "tokens": sum(map(len, losses)),
        "perplexity": math.exp(_mean(losses)),
    }
    if reference:
        report["reference_perplexity"] = math.exp(_mean(reference_losses))
        report["kl"] = _mean(divergences)
        report["kl_standard_error"] = float(np.concatenate(divergences).std() / math.sqrt(sum(map(len, losses))))
        report["top1_agreement"] = _mean(agreements)
    return report


def _mean(parts: list[np.ndarray]) -> float:
    return float(np.concatenate(parts).mean(dtype=np.float64))


def log_probabilities(
    model: Deployment, windows: list[list[int]], label: str
) -> Iterator[tuple[np.ndarray, list[int]]]:
    """Blocks of float32 [rows, tokenizer size] with the tokens that came next, over each window's second half."""
    with contextlib.closing(Executor(model)) as executor:
        for window in tracked(windows, label):
            half, end = len(window) // 2, len(window) - 1
            for span in chunks(window, 0, half, executor.limits):
                executor.logits([span])
            for start in range(half, end, _ROWS):
                stop = min(start + _ROWS, end)
                blocks = [executor.logits([span]) for span in chunks(window, start, stop, executor.limits, scored=True)]
                logits = np.concatenate(blocks)[:, : model.config.tokenizer_size]
                if not np.isfinite(logits).all():
                    raise LlmcError(f"{model.name} gives logits that are not finite. Try a bf16 or f32 scheme.")
                logits -= logits.max(1, keepdims=True)
                yield logits - np.log(np.exp(logits).sum(1, keepdims=True)), window[start + 1 : stop + 1]
