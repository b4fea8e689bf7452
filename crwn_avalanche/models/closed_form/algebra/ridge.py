"""Ridge regression from sums, with exact leave-one-out scores and a search for the penalty."""

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.models.closed_form.algebra.matrices import Cholesky, symmetric_product
from crwn_avalanche.models.closed_form.algebra.sums import ClassSums, SummedExamples

_STEPS_A_DECADE = 2
# These are multiples of the Gram matrix's mean eigenvalue. Below the first, float32 rounds too much.
_FLOAT32_RIDGE = 1e-3
_LOWEST, _HIGHEST = 1e-4, 1e3
# A neighbour is better from half a step on, but the prediction of the distance is only approximate.
_WORTH_TRYING = 0.4


class Solution(NamedTuple):
    """A solved regression.

    Attributes:
        readout: ``(classes, size)``.
        scores: For each given example, those of the regression that lacks it and its copies.
        loss: The summed square loss of those scores.
        shift: The Gauss-Newton step in the ridge's logarithm towards the least loss, if it was asked for.
    """

    ridge: float
    readout: Tensor
    scores: Tensor
    loss: float
    shift: float


def solve(
    sums: ClassSums, ridge: float, examples: SummedExamples, *, float32: bool = False, shift: bool = False
) -> Solution:
    """Solve ``(HᵀH + ridge·I) W = HᵀY``.

    With ``float32``, a ridge that is far above that type's rounding is solved in it, which takes half the time
    and memory, and the solution is then corrected once in float64.
    """
    float32 = float32 and ridge >= _FLOAT32_RIDGE * _mean_eigenvalue(sums)
    factor = Cholesky(sums.gram.to(torch.float32 if float32 else torch.float64, copy=True), ridge)
    if float32 and factor.failed:
        return solve(sums, ridge, examples, shift=shift)
    wanted = sums.by_class.T
    weights = factor.solve(wanted)
    if float32:
        weights += factor.solve(wanted - symmetric_product(sums.gram, weights) - ridge * weights)
    if factor.failed or not weights.isfinite().all():
        raise CRWNError(f"no read-out with ridge={ridge}: raise it, or look for NaN and huge inputs")

    # The leave-one-out error is the residual over 1 - leverage, where leverage = hᵀ(HᵀH + ridge·I)⁻¹h.
    vectors, copies = examples.vectors.to(weights), examples.copies[:, None]
    targets = F.one_hot(examples.labels, weights.shape[1])
    half = factor.forward(vectors.T)
    rest = (1 - copies * half.to(weights).square().sum(0)[:, None]).clamp_min(1e-9)
    errors = (targets - vectors @ weights) / rest
    step = 0.0
    if shift:
        whole = factor.backward(half).T.to(weights)
        slopes = ridge * (whole @ weights - errors * copies * whole.square().sum(1, keepdim=True)) / rest
        step = -float((errors * slopes).sum() / (slopes.square().sum() + 1e-300))
    return Solution(ridge, weights.T, targets - errors, float(errors.square().sum()), step)


def search(
    sums: ClassSums,
    examples: SummedExamples,
    start: float | None,
    *,
    round_down: bool = False,
    float32: bool = False,
) -> Solution:
    """Solve with the power of √10 that gives ``examples`` the least leave-one-out loss.

    Each candidate takes a factorisation, so the search walks downhill from ``start``, and tries a neighbour only
    where the slope promises a gain. A ``start`` that is still the best therefore takes just one.

    Args:
        round_down: Take the power of ten at or below that ridge.
    """
    scale = _mean_eigenvalue(sums)
    if start is None or not _FLOAT32_RIDGE * scale < start < _HIGHEST / 10 * scale:
        mean_square = float(sums.gram.trace() / sums.counts.sum())
        start = max(mean_square / 10, 10 * _FLOAT32_RIDGE * scale)

    @functools.cache
    def at(step: int) -> Solution:
        return solve(sums, 10 ** (step / _STEPS_A_DECADE), examples, float32=float32, shift=True)

    step = round(_STEPS_A_DECADE * math.log10(start))
    best = at(step)
    direction = 1 if best.shift > 0 else -1
    while direction * best.shift > _WORTH_TRYING * math.log(10) / _STEPS_A_DECADE:
        step += direction
        if not _LOWEST * scale < 10 ** (step / _STEPS_A_DECADE) < _HIGHEST * scale:
            break
        if (neighbour := at(step)).loss >= best.loss:
            break
        best = neighbour
    return at(_STEPS_A_DECADE * math.floor(math.log10(best.ridge) + 1e-6)) if round_down else best


def _mean_eigenvalue(sums: ClassSums) -> float:
    """Return the mean of the Gram matrix's eigenvalues, as many as there can be that are not zero."""
    return max(float(sums.gram.trace()) / min(len(sums.gram), int(sums.counts.sum())), 1e-30)
