"""Fits Medusa heads to a model's own text, in torch. The model itself is not needed, only its hidden states.

There is little text for a vocabulary projection to learn from, so each head's starts as the model's own and mostly
moves as a whole. Tokens that the text hardly has get rows of zeros, which also spares most of the arithmetic.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from llmc.errors import LlmcError
from llmc.progress import tracked
from llmc.quantization.quantized import Quantized, unpack_codes
from llmc.targets import cpu_features
from llmc.weights import StoredWeights

LEAST_COUNT = 3  # of a token in the text, for the heads to learn it
HELD_OUT = 20  # one answer in so many is kept for measuring
STEP_ROWS = 512
RATE, ROW_RATE = 6e-4, 2e-3  # Adam's, for what all tokens share and for each one's own row
DECAY, DROPOUT = 0.1, 0.1
START = 0.3  # times the model's own projection, which is too sure of the wrong token


class Text(NamedTuple):
    states: np.ndarray  # float32 [tokens, hidden]: after the last norm
    tokens: np.ndarray  # the one that was sampled from each state
    answers: list[list[int]]  # the rows of each, in order


class Fitted(NamedTuple):
    tensors: dict[str, torch.Tensor]  # by their published names
    first_choice: list[float]  # for each head, how often it is right on held-out answers
    first_five: list[float]


def vocabulary_rows(weights: StoredWeights, rows: np.ndarray, width: int) -> np.ndarray:
    """Some rows of a model's own vocabulary projection, in float32."""
    name = "head" if weights.has_head else "embed"
    if not (format := weights.format.named(name)).bits:
        return weights[f"{name}.weight"][rows].astype(np.float32)
    codes, scales = unpack_codes(weights[f"{name}.codes"][rows], format.bits), weights[f"{name}.scales"][rows]
    zeros = weights[f"{name}.zeros"][rows] if format.zeros else None
    return Quantized(format.bits, codes[:, :width], scales, zeros, None, format.coding, format.group).dequantized()


class _Head(torch.nn.Module):
    """What is learnt multiplies whitened inputs, since a few directions of a hidden state dwarf the others."""

    def __init__(self, layers: int, rows: torch.Tensor, whitening: torch.Tensor) -> None:
        super().__init__()
        width = len(whitening)
        self.rows, self.whitening = rows, whitening
        self.size = 1 / whitening.diagonal().mean()  # of a typical element of a state
        self.weights = torch.nn.Parameter(torch.randn(layers, width, width) * 0.3 / math.sqrt(width))
        self.biases = torch.nn.Parameter(torch.zeros(layers, width))
        self.mixing = torch.nn.Parameter(torch.zeros(width, width))
        self.own_rows = torch.nn.Parameter(torch.zeros_like(rows))

    def blocks(self) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
        return zip(self.size * self.weights @ self.whitening, self.size * self.biases, strict=True)

    def project(self, x: torch.Tensor) -> torch.Tensor:
        white = x @ self.whitening
        return (START * x + self.size * white @ self.mixing) @ self.rows.T + white @ self.own_rows.T

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for weight, bias in self.blocks():
            x = x + functional.dropout(functional.silu(functional.linear(x, weight, bias)), DROPOUT, self.training)
        return self.project(x)

    @torch.no_grad()
    def published(self, number: int, known: torch.Tensor, vocabulary: int) -> dict[str, torch.Tensor]:
        tensors, width = dict[str, torch.Tensor](), len(self.whitening)
        for layer, (weight, bias) in enumerate(self.blocks()):
            tensors |= {f"{number}.{layer}.linear.weight": weight, f"{number}.{layer}.linear.bias": bias}
        projection = torch.zeros(vocabulary, width)
        projection[known] = self.project(torch.eye(width)).T
        tensors[f"{number}.{len(self.weights)}.weight"] = projection
        return {name: tensor.half().contiguous() for name, tensor in tensors.items()}


def _whitening(states: torch.Tensor) -> torch.Tensor:
    values, vectors = torch.linalg.eigh((states.T @ states / len(states)).double())
    floor = values.median().clamp_min(1e-3 * values.mean())  # the weakest directions are mostly noise
    return ((vectors * (values + floor).rsqrt()) @ vectors.T).float()


def _pairs(answers: list[list[int]], distance: int) -> torch.Tensor:
    """[pairs, 2]: the row of a state, and that of the token so many places after its own."""
    pairs = [pair for rows in answers for pair in zip(rows, rows[distance:], strict=False)]
    if not pairs:
        raise LlmcError(f"the model's answers are too few or too short for {distance} heads. Give more --tokens.")
    return torch.tensor(pairs)


def _train(
    head: _Head, states: torch.Tensor, labels: torch.Tensor, pairs: torch.Tensor, steps: Iterable[float], rest: float
) -> None:
    """`steps` gives the share of the way at each. `rest` is the logit of all the rows of zeros together."""
    groups = [{"params": [head.weights, head.biases, head.mixing]}, {"params": [head.own_rows]}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=DECAY, fused=True)
    waiting, halved = pairs[:0], "avx512_bf16" in cpu_features()
    for share in steps:
        for group, rate in zip(optimizer.param_groups, (RATE, ROW_RATE), strict=True):
            group["lr"] = rate * min(0.1 + 20 * share, 1 - share)
        if len(waiting) < STEP_ROWS:
            waiting = pairs[torch.randperm(len(pairs))]
        (rows, later), waiting = waiting[:STEP_ROWS].T, waiting[STEP_ROWS:]
        with torch.autocast("cpu", enabled=halved):
            logits = head(states[rows])
        optimizer.zero_grad()
        functional.cross_entropy(functional.pad(logits.float(), (0, 1), value=rest), labels[later]).backward()
        optimizer.step()


@torch.no_grad()
def _hits(head: _Head, states: torch.Tensor, labels: torch.Tensor, pairs: torch.Tensor) -> torch.Tensor:
    """How often each of the head's first five choices is right."""
    head.eval()
    choices = min(5, len(head.rows))
    blocks = (block.T for block in pairs.split(STEP_ROWS))
    hits = [head(states[rows]).topk(choices).indices == labels[later, None] for rows, later in blocks]
    return torch.cat(hits).float().mean(0)


def fit_heads(
    text: Text,
    weights: StoredWeights,
    vocabulary: int,
    *,
    heads: int,
    layers: int,
    epochs: int,
) -> Fitted:
    """`weights` are the model's."""
    torch.manual_seed(0)
    states, counts = torch.from_numpy(text.states), np.bincount(text.tokens, minlength=vocabulary)
    known = torch.from_numpy(np.flatnonzero(counts >= min(LEAST_COUNT, counts.max())))
    places = torch.full((vocabulary,), len(known))
    places[known] = torch.arange(len(known))
    labels, rest = places[text.tokens], math.log(max(vocabulary - len(known), 1))
    rows = torch.from_numpy(vocabulary_rows(weights, known.numpy(), states.shape[1]))
    rows, whitening = rows - rows.mean(0), _whitening(states)
    learnt = [answer for number, answer in enumerate(text.answers) if number % HELD_OUT]
    lessons = [(_pairs(learnt, n + 1), _pairs(text.answers[::HELD_OUT], n + 1)) for n in range(heads)]

    fitted = Fitted({}, [], [])
    for number, (pairs, held_out) in enumerate(lessons):
        head, count = _Head(layers, rows, whitening), -(-epochs * len(pairs) // STEP_ROWS)
        steps = tracked(range(count), f"Fitting head {number + 1} of {heads}")
        _train(head, states, labels, pairs, (step / count for step in steps), rest)
        hits = _hits(head, states, labels, held_out)
        fitted.tensors.update(head.published(number, known, vocabulary))
        fitted.first_choice.append(float(hits[0]))
        fitted.first_five.append(float(hits.sum()))
    return fitted
