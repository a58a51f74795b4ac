"""Asymmetric 4-bit quantization that makes the error in a matrix's outputs least, for inputs like those observed.

With H the second moment of the inputs, a row w stored as v costs (v - w) H (v - w). Three steps bring that down:
a grid for each group, weighted by H's diagonal; rounding that pushes each error onto the columns not yet rounded
(as GPTQ does); and coordinate descent over the grids and the codes.

Arrays here are [columns, rows], so that a column is contiguous and all rows advance together.
"""

import numpy as np
import torch
from torch import Tensor

from llmc.abi import GROUP
from llmc.quantization.quantized import Quantized, pad_columns

TOP = 15  # the highest code
DAMPING = 0.05  # of H's mean diagonal: directions that the sample text missed are not free
SWEEPS = 2
_BLOCK = 128  # columns between updates of all later ones
_TRIMS = (-0.3, 0.0, 0.3, 0.6)  # steps cut from each end of a group's range


def add_moments(moments: np.ndarray, inputs: np.ndarray) -> None:
    """moments += inputs.T @ inputs, for float32 inputs [tokens, columns].

    If `moments` has a first axis of heads, a token's inputs are those of each head in turn, and may have spare ends.
    """
    x, sums = torch.from_numpy(inputs), torch.from_numpy(moments)
    if sums.ndim == 2:
        sums.addmm_(x.T, x)
    else:
        by_head = x.unflatten(1, (len(sums), -1))[..., : sums.shape[1]].transpose(0, 1)
        sums.baddbmm_(by_head.mT, by_head)


def quantize(matrix: np.ndarray, moments: np.ndarray) -> Quantized:
    """`moments` is H, [columns, columns], at any scale. The scales and zeros are float16."""
    columns = matrix.shape[1]
    weights = torch.from_numpy(np.ascontiguousarray(pad_columns(matrix).T, np.float32))
    hessian = _damped(torch.from_numpy(moments), len(weights))
    grids = [_fit_grid(*group) for group in zip(weights.split(GROUP), hessian.diag().split(GROUP), strict=True)]
    scales, zeros = (torch.stack(part) for part in zip(*grids, strict=True))
    codes = _round_compensating(weights, scales, zeros, hessian)
    for _ in range(SWEEPS):
        _descend(weights, codes, scales, zeros, hessian)
    return Quantized(4, codes[:columns].T.to(torch.uint8).numpy(), scales.T.half().numpy(), zeros.T.half().numpy())


def _damped(moments: Tensor, size: int) -> Tensor:
    hessian = torch.zeros(size, size)
    hessian[: len(moments), : len(moments)] = moments / moments.diag().mean().clamp_min(1e-30)
    hessian.diagonal().add_(DAMPING)
    return hessian


def _storable(scale: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and zero, as float16 holds them, of the grid offset + scale * code."""
    scale = scale.half().float()
    # Kernels subtract zero * sum(inputs) from a sum of products, so a zero far outside the codes would cost precision.
    return scale, (-offset * _inverse(scale)).clamp_(-TOP, 2 * TOP).half().float()


def _inverse(scale: Tensor) -> Tensor:
    return torch.where(scale == 0, 0.0, 1 / scale)


def _nearest(values: Tensor, inverse_scale: Tensor, zero: Tensor) -> Tensor:
    return torch.addcmul(zero, values, inverse_scale).round_().clamp_(0, TOP)


def _fit_grid(group: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """Round [GROUP, rows] on grids near its range, refit each by weighted least squares, and keep the best."""
    low, high = group.amin(0).clamp_max(0), group.amax(0).clamp_min(0)
    step, share = (high - low).clamp_min(1e-20) / TOP, importance / importance.sum()
    unit = (group - low) / step
    mean = share @ unit
    centred = unit - mean
    scale, offset, best_gain = torch.ones_like(low), torch.zeros_like(low), torch.zeros_like(low)
    for below in _TRIMS:
        for above in _TRIMS:
            codes = (unit - below).mul_(TOP / (TOP - below - above)).round_().clamp_(0, TOP)
            code_mean, covariance = share @ codes, share @ (centred * codes)
            slope = covariance / (share @ codes.sub_(code_mean).square_()).clamp_min(1e-6)
            better = slope * covariance > best_gain
            best_gain = torch.maximum(slope * covariance, best_gain)
            scale, offset = torch.where(better, slope, scale), torch.where(better, mean - slope * code_mean, offset)
    return _storable(scale * step, low + offset * step)


def _round_compensating(weights: Tensor, scales: Tensor, zeros: Tensor, hessian: Tensor) -> Tensor:
    """The most active columns go first, while there are many others to absorb their errors."""
    order = hessian.diag().argsort(descending=True, stable=True)
    # H = U D U' with U unit upper triangular. Column j then aims at w[j] + the sum over i < j of U[i, j] * error[i].
    backwards = order.flip(0)
    factor = torch.linalg.cholesky(hessian[backwards][:, backwards].double()).float().flip(0, 1)
    feedback = factor.div_(factor.diag().clone()).T.contiguous()
    inverses, errors, codes = _inverse(scales), weights[order], torch.empty_like(weights)
    for start in range(0, len(weights), _BLOCK):
        end = min(start + _BLOCK, len(weights))
        aims = torch.addmm(errors[start:end], feedback[start:end, :start], errors[:start])
        for place, column in enumerate(order[start:end].tolist(), start):
            aim, group = aims[place - start] + feedback[place, start:place] @ errors[start:place], column // GROUP
            codes[column] = code = _nearest(aim, inverses[group], zeros[group])
            errors[place].addcmul_(zeros[group] - code, scales[group])  # from the weight to its error
    return codes


def _descend(weights: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor, hessian: Tensor) -> None:
    """One sweep, in place: each group's best grid for its codes, then each of its codes, with all else held."""
    errors = ((codes.view(len(scales), GROUP, -1) - zeros[:, None]) * scales[:, None]).view_as(weights).sub_(weights)
    for group in range(len(scales)):
        span = slice(group * GROUP, (group + 1) * GROUP)
        local, own = hessian[span, span], codes[span]
        gradient = hessian[span] @ errors

        # The normal equations for the changes of scale and offset.
        ones = local.sum(0)
        a, b, c = ((local @ own) * own).sum(0), ones @ own, ones.sum()
        u, v = (gradient * own).sum(0), gradient.sum(0)
        determinant = a * c - b * b
        reciprocal = torch.where(determinant > 1e-4 * a * c, 1 / determinant, 0.0)  # 0 where the codes are all alike
        scale, zero = _storable(
            scales[group] - (c * u - b * v) * reciprocal, -zeros[group] * scales[group] - (a * v - b * u) * reciprocal
        )
        change = (own - zero) * scale - weights[span] - errors[span]
        pull = local @ change
        better = (change * (2 * gradient + pull)).sum(0) < 0  # rounding to float16 can undo a small gain
        scales[group], zeros[group] = torch.where(better, scale, scales[group]), torch.where(better, zero, zeros[group])
        gradient += torch.where(better, pull, 0.0)

        scale, steps = scales[group], -_inverse(scales[group]) / local.diag()[:, None]
        for index, code in enumerate(own):
            moved = _nearest(gradient[index], steps[index], code)
            gradient.addr_(local[index], (moved - code).mul_(scale))
            code.copy_(moved)
        errors[span] = (own - zeros[group]) * scale - weights[span]
