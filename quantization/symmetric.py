"""Quantization without data: a scale for each group, searched to make the squared error least."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from llmc.abi import GROUP
from llmc.quantization.quantized import Quantized, pad_columns

# What the group's largest weight may be divided into. It takes the negative end, which has one more code.
_SPANS = {3: (3, 5), 4: (6.5, 9.5), 5: (14.5, 17.5), 6: (29.5, 33.5)}
_STEPS = {bits: np.linspace(*span, 13, dtype=np.float32) for bits, span in _SPANS.items()}
_STEPS[8] = np.array([127], np.float32)
_BLOCK = 8192  # groups fitted at once: with fewer, the threads mostly wait for Python's lock


def quantize(matrix: np.ndarray, bits: int, dtype: np.dtype) -> Quantized:
    """`dtype` is that of the scales. A scale too large for it comes out infinite, for the caller to report."""
    rows, columns = matrix.shape
    groups = pad_columns(matrix).reshape(-1, GROUP)
    codes, scales = np.empty(groups.shape, np.uint8), np.empty(len(groups), dtype)

    def fit_block(start: int) -> None:
        block = slice(start, start + _BLOCK)
        # Groups lie along the columns, so that the sums over a group vectorize.
        weights = np.ascontiguousarray(groups[block].astype(np.float32, copy=False).T)
        with np.errstate(over="ignore", invalid="ignore"):
            scales[block] = _search(weights, bits)
            codes[block] = _round(weights, scales[block].astype(np.float32), bits).T

    with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
        list(pool.map(fit_block, range(0, len(groups), _BLOCK)))
    return Quantized(bits, codes.reshape(rows, -1)[:, :columns], scales.reshape(rows, -1))


def _search(weights: np.ndarray, bits: int) -> np.ndarray:
    """Round [GROUP, groups] on each candidate grid, refit the grid's scale by least squares, and keep the best."""
    middle = np.float32(1 << (bits - 1))
    low, high = weights.min(0), weights.max(0)
    peak = np.where(high > -low, -high, -low)
    unit = weights / np.where(peak == 0, 1, peak)  # in [-1, 1], so that the sums below cannot underflow
    best, best_gain, levels = np.zeros_like(peak), np.zeros_like(peak), np.empty_like(unit)
    for steps in _STEPS[bits]:
        np.rint(np.multiply(unit, steps, out=levels), out=levels)
        if steps >= middle - 0.5:
            levels.clip(-middle, middle - 1, out=levels)
        overlap = np.einsum("ij,ij->j", unit, levels)
        scale = overlap / np.maximum(np.einsum("ij,ij->j", levels, levels), 1)
        gain = overlap * scale  # the fall in squared error
        best = np.where(gain > best_gain, scale, best)
        np.maximum(gain, best_gain, out=best_gain)
    return best * peak


def _round(weights: np.ndarray, scales: np.ndarray, bits: int) -> np.ndarray:
    middle = np.float32(1 << (bits - 1))
    levels = np.rint(weights / np.where(scales == 0, np.float32(np.inf), scales))
    return (levels.clip(-middle, middle - 1, out=levels) + middle).astype(np.uint8)
