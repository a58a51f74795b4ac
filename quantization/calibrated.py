"""Quantization that makes the error in a matrix's outputs least, for inputs like those observed.

With H the second moment of the inputs, a row w stored as v costs (v - w) H (v - w). Three steps bring that down:
a grid for each group, weighted by H's diagonal; rounding that pushes each error onto the columns not yet rounded
(as GPTQ does); and coordinate descent over the grids and the codes.

Arrays here are [columns, rows], so that a column is contiguous and all rows advance together. The work is done on the
device that has the moments.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from llmc.abi import GROUP
from llmc.quantization.quantized import Quantized, pad_columns
from llmc.weight_format import MatrixFormat

DAMPING = 0.05  # of H's mean diagonal: directions that the sample text missed are not free
SWEEPS = 2
_BLOCK = 128  # columns between updates of all later ones
_TRIMS = (-0.3, 0.0, 0.3, 0.6)  # steps cut from each end of a group's range
_OVERSHOOTS = [quarters / 4 for quarters in range(-5, 5)]  # steps that a group's peak lies past the end
_GRID_WEIGHTS = {"cpu": 1 << 17, "cuda": 1 << 24}  # whose grids are searched at once: a CPU's cache holds so many


def add_moments(moments: Tensor, inputs: np.ndarray) -> None:
    """moments += inputs.T @ inputs, for float32 inputs [tokens, columns].

    If `moments` has a first axis of heads, a token's inputs are those of each head in turn, and may have spare ends.
    """
    x = torch.from_numpy(inputs).to(moments.device)
    if moments.ndim == 2:
        moments.addmm_(x.T, x)
    else:
        by_head = x.unflatten(1, (len(moments), -1))[..., : moments.shape[1]].transpose(0, 1)
        moments.baddbmm_(by_head.mT, by_head)


def quantize(matrix: np.ndarray, moments: Tensor, format: MatrixFormat) -> Quantized:
    """`moments` is H, [columns, columns], at any scale. The scales and any zeros are float16."""
    columns, top = matrix.shape[1], 2**format.bits - 1
    weights = torch.tensor(pad_columns(matrix), dtype=torch.float32, device=moments.device).T.contiguous()
    hessian = _damped(moments, len(weights))
    groups, importance = weights.unflatten(0, (-1, GROUP)), hessian.diag().view(-1, 1, GROUP)
    count = max(1, _GRID_WEIGHTS[weights.device.type] // groups[0].numel())
    shares, fit = importance / importance.sum(2, keepdim=True), _fit_grids if format.zeros else _fit_scales
    grids = [fit(*some, top) for some in zip(groups.split(count), shares.split(count), strict=True)]
    scales, zeros = (torch.cat(part)[:, 0] for part in zip(*grids, strict=True))
    codes = _round_compensating(weights, scales, zeros, hessian, top)
    for _ in range(SWEEPS):
        _descend(weights, codes, scales, zeros, hessian, format)

    def by_row(array: Tensor, dtype: torch.dtype) -> np.ndarray:
        return array.to(dtype).T.contiguous().cpu().numpy()

    stored_zeros = by_row(zeros, torch.float16) if format.zeros else None
    return Quantized(format.bits, by_row(codes[:columns], torch.uint8), by_row(scales, torch.float16), stored_zeros)


def _damped(moments: Tensor, size: int) -> Tensor:
    hessian = moments.new_zeros(size, size)
    torch.div(moments, moments.diag().mean().clamp_min(1e-30), out=hessian[: len(moments), : len(moments)])
    hessian.diagonal().add_(DAMPING)
    return hessian


def _storable(scale: Tensor, offset: Tensor | None, top: int) -> tuple[Tensor, Tensor]:
    """The scale and zero, as float16 holds them, of the grid offset + scale * code. With no offset, it is centred."""
    scale = scale.half().float()
    if offset is None:
        return scale, torch.full_like(scale, (top + 1) / 2)
    # Kernels subtract zero * sum(inputs) from a sum of products, so a zero far outside the codes would cost precision.
    return scale, (-offset * _inverse(scale)).clamp_(-top, 2 * top).half().float()


def _inverse(scale: Tensor) -> Tensor:
    return torch.where(scale == 0, 0.0, 1 / scale)


def _nearest(values: Tensor, inverse_scale: Tensor, zero: Tensor, top: int, out: Tensor | None = None) -> Tensor:
    return torch.addcmul(zero, values, inverse_scale, out=out).round_().clamp_(0, top)


def _fit_grids(groups: Tensor, share: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Round [groups, GROUP, rows] on several grids, refit each by weighted least squares, and keep the best."""
    low, high = groups.amin(1, keepdim=True).clamp_max(0), groups.amax(1, keepdim=True).clamp_min(0)
    step = (high - low).clamp_min(1e-20) / top
    unit = (groups - low) / step
    mean = share @ unit
    centred = unit - mean
    scale, offset, best_gain = torch.ones_like(low), torch.zeros_like(low), torch.zeros_like(low)
    for below in _TRIMS:
        for above in _TRIMS:
            codes = (unit - below).mul_(top / (top - below - above)).round_().clamp_(0, top)
            code_mean, covariance = share @ codes, share @ (centred * codes)
            slope = covariance / (share @ codes.sub_(code_mean).square_()).clamp_min(1e-6)
            better = slope * covariance > best_gain
            best_gain = torch.maximum(slope * covariance, best_gain)
            scale, offset = torch.where(better, slope, scale), torch.where(better, mean - slope * code_mean, offset)
    return _storable(scale * step, low + offset * step, top)


def _fit_scales(groups: Tensor, share: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Likewise for grids without a zero. A group's largest weight takes the negative end, which has one more code."""
    low, high, middle = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True), (top + 1) // 2
    step = torch.where(high > -low, -high, -low) / middle
    unit = groups * _inverse(step).clamp_(-1e30, 1e30)
    scale, least = torch.ones_like(low), torch.full_like(low, torch.inf)
    for overshoot in _OVERSHOOTS:
        levels = (unit * (1 + overshoot / middle)).round_().clamp_(-middle, middle - 1)
        slope = share @ (unit * levels) / (share @ levels.square()).clamp_min(1e-12)
        error = share @ levels.mul_(slope).sub_(unit).square_()
        scale, least = torch.where(error < least, slope, scale), torch.minimum(error, least)
    return _storable(scale * step, None, top)


def _blocks(count: int) -> Iterator[slice]:
    return (slice(start, min(start + _BLOCK, count)) for start in range(0, count, _BLOCK))


def _factor(hessian: Tensor) -> Tensor:
    """Cholesky's. The damping nearly always lets float32 do, which most GPUs are far faster in."""
    factor, failed = torch.linalg.cholesky_ex(hessian)
    return torch.linalg.cholesky(hessian.double()).float() if failed else factor


def _round_compensating(weights: Tensor, scales: Tensor, zeros: Tensor, hessian: Tensor, top: int) -> Tensor:
    """The most active columns go first, while there are many others to absorb their errors."""
    order = hessian.diag().argsort(descending=True, stable=True)
    # H = U D U' with U unit upper triangular. Column j then aims at w[j] + the sum over i < j of U[i, j] * error[i].
    backwards = order.flip(0)
    factor = _factor(hessian[backwards][:, backwards]).flip(0, 1)
    feedback = factor.div_(factor.diag().clone()).T.contiguous()
    errors, codes = weights[order], torch.empty_like(weights)
    for block in _blocks(len(weights)):
        aims = torch.addmm(errors[block], feedback[block, : block.start], errors[: block.start])
        own, local, rounded = errors[block], feedback[block, block], torch.empty_like(aims)
        scale, zero = scales[order[block] // GROUP], zeros[order[block] // GROUP]
        columns = zip(aims, own, rounded, scale, _inverse(scale), zero, strict=True)
        for place, (aim, error, code, step, inverse, centre) in enumerate(columns):
            _nearest(aim.addmv_(own[:place].T, local[place, :place]), inverse, centre, top, code)
            error.addcmul_(centre - code, step)  # from the weight to its error
        codes[order[block]] = rounded
    return codes


def _refitted(
    codes: Tensor, scale: Tensor, zero: Tensor, local: Tensor, gradient: Tensor, format: MatrixFormat
) -> tuple[Tensor, Tensor]:
    """A group's best grid for its codes, from the normal equations for the changes of scale and offset."""
    top = 2**format.bits - 1
    if not format.zeros:
        levels = codes - zero
        curvature = ((local @ levels) * levels).sum(0)
        return _storable(scale - (gradient * levels).sum(0) * _inverse(curvature), None, top)
    ones = local.sum(0)
    a, b, c = ((local @ codes) * codes).sum(0), ones @ codes, ones.sum()
    u, v = (gradient * codes).sum(0), gradient.sum(0)
    determinant = a * c - b * b
    reciprocal = torch.where(determinant > 1e-4 * a * c, 1 / determinant, 0.0)  # 0 where the codes are all alike
    return _storable(scale - (c * u - b * v) * reciprocal, -zero * scale - (a * v - b * u) * reciprocal, top)


def _descend(
    weights: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor, hessian: Tensor, format: MatrixFormat
) -> None:
    """One sweep, in place: each group's best grid for its codes, then each of its codes, with all else held."""
    errors = ((codes.view(len(scales), GROUP, -1) - zeros[:, None]) * scales[:, None]).view_as(weights).sub_(weights)
    for group in range(len(scales)):
        span = slice(group * GROUP, (group + 1) * GROUP)
        local, own = hessian[span, span], codes[span]
        gradient = hessian[span] @ errors

        scale, zero = _refitted(own, scales[group], zeros[group], local, gradient, format)
        change = (own - zero) * scale - weights[span] - errors[span]
        pull = local @ change
        better = (change * (2 * gradient + pull)).sum(0) < 0  # rounding to float16 can undo a small gain
        scales[group], zeros[group] = torch.where(better, scale, scales[group]), torch.where(better, zero, zeros[group])
        gradient += torch.where(better, pull, 0.0)

        # From here on it is in steps of each row's grid.
        gradient *= _inverse(scales[group])
        before, steps = own.clone(), -1 / local.diag()
        for slope, step, coupling, old, code in zip(gradient, steps, local, before, own, strict=True):
            gradient.addr_(coupling, _nearest(slope, step, old, 2**format.bits - 1, code) - old)
        errors[span] = (own - zeros[group]) * scales[group] - weights[span]
