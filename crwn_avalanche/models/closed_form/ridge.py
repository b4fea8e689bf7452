"""Ridge regression from sums alone."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError, check_number
from crwn_avalanche.models.closed_form.sums import Sums, symmetric_product

# For the calibration of scores that are regressed on 0 and 1. Chosen on validation data.
KNEE = 0.1
_STEPS_A_DECADE = 2
# As a share of the mean diagonal. Below it, float32's rounding is too much for one correction.
_ROUGH_RIDGE = 1e-3


def check_ridge(ridge: object) -> None:
    if ridge != "auto":
        check_number("ridge, unless it is auto,", ridge)


def whitening(covariance: Tensor) -> Tensor:
    """The matrix ``A`` for which ``‖xA‖`` is the Mahalanobis length of ``x``. NaN where there is none."""
    factor, failed = torch.linalg.cholesky_ex(covariance)
    inverse = torch.linalg.solve_triangular(factor, torch.eye(len(factor)).to(factor), upper=False)
    return inverse.T * (math.nan if failed else 1)


def solve(
    sums: Sums, ridge: float, vectors: Tensor, labels: Tensor, *, rough: bool = False
) -> tuple[Tensor, Tensor]:
    """The read-out ``(classes, size)``, and what it would score each of these summed examples if it lacked that one.

    With ``rough``, a ridge that is far above float32's rounding is solved in that type, which takes half the time
    and memory, and the solution is then corrected once in float64.
    """
    rough = rough and ridge >= _ROUGH_RIDGE * _typical(sums)
    factor = Factor(sums.gram.to(torch.float32 if rough else torch.float64, copy=True), ridge)
    if rough and factor.failed:
        return solve(sums, ridge, vectors, labels)
    wanted = sums.by_class.T
    weights = factor.solve(wanted)
    if rough:
        weights += factor.solve(wanted - symmetric_product(sums.gram, weights) - ridge * weights)
    if factor.failed or not weights.isfinite().all():
        raise CRWNError(f"no read-out with ridge={ridge}: raise it, or look for NaN and huge inputs")
    vectors, targets = vectors.to(weights), F.one_hot(labels, weights.shape[1]).to(weights)
    leverage = factor.half_solve(vectors.T).to(weights).square().sum(0)
    return weights.T, targets - (targets - vectors @ weights) / (1 - leverage).clamp_min(1e-9)[:, None]


def choose(sums: Sums, held_gram: Tensor, held_by_class: Tensor, start: float | None) -> float:
    """The ridge with the least square loss on the held-out sums, for a read-out of all the others.

    That loss is exact for every example so far, though none is kept. The search steps from ``start`` along
    powers of √10, each for one factorisation in float32, and tries a neighbour only if the loss's slope and
    curvature promise a gain there.
    """
    typical, stride = _typical(sums), math.log(10) / _STEPS_A_DECADE
    wanted = (sums.by_class.float() - held_by_class).T

    def inner(one: Tensor, other: Tensor) -> float:
        return float((one * other).sum(dtype=torch.float64))

    def loss_at(step: int) -> tuple[float, float, float]:
        """The loss, and its first two derivatives by the ridge's logarithm."""
        ridge = 10 ** (step / _STEPS_A_DECADE)
        if not 1e-4 * typical < ridge < 1e3 * typical:
            return math.inf, 0, 0
        factor = Factor(sums.gram.float().sub_(held_gram), ridge)
        weights = factor.solve(wanted)
        first = -ridge * factor.solve(weights)
        second = first - 2 * ridge * factor.solve(first)
        at_weights, at_first = symmetric_product(held_gram, torch.cat([weights, first], 1)).chunk(2, 1)
        error = at_weights - held_by_class.T
        loss = inner(weights, error - held_by_class.T)
        if factor.failed or math.isnan(loss):
            return math.inf, 0, 0
        return loss, 2 * inner(first, error), 2 * (inner(second, error) + inner(first, at_first))

    start = start if start and 1e-3 * typical < start < 1e2 * typical else typical / 10
    best = round(_STEPS_A_DECADE * math.log10(start))
    loss, slope, curvature = loss_at(best) if held_by_class.any() else (0, 0, 1)
    direction = -1 if slope > 0 else 1
    while direction * slope + curvature * stride / 2 <= 0:
        there, slope, curvature = loss_at(best + direction)
        if not there < loss:
            break
        best, loss = best + direction, there
    return 10 ** (best / _STEPS_A_DECADE)


class Factor:
    """The Cholesky factor of ``system + ridge·I``, made in the place of ``system``'s lower triangle."""

    def __init__(self, system: Tensor, ridge: float) -> None:
        system.diagonal().add_(ridge)
        # Transposed, it has LAPACK's layout, which spares slow copies of a matrix of gigabytes.
        status = system.new_empty((), dtype=torch.int32)
        upper, status = torch.linalg.cholesky_ex(system.T, upper=True, out=(system.T, status))
        self.lower, self.failed = upper.T, bool(status)

    def half_solve(self, columns: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.lower, columns.to(self.lower), upper=False)

    def solve(self, columns: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.lower.T, self.half_solve(columns), upper=True).to(columns)


def _typical(sums: Sums) -> float:
    return max(float(sums.gram.diagonal().mean()), 1e-30)
