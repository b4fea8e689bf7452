"""Ridge regression from sums alone."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche.errors import CRWNError, check_number
from crwn_avalanche.models.sums import Sums

_STEPS_A_DECADE = 2


def check_ridge(ridge: object) -> None:
    if ridge != "auto":
        check_number("ridge, unless it is auto,", ridge)


def whitening(covariance: Tensor) -> Tensor:
    """The matrix ``A`` for which ``‖xA‖`` is the Mahalanobis length of ``x``. NaN where there is none."""
    factor, failed = torch.linalg.cholesky_ex(covariance)
    inverse = torch.linalg.solve_triangular(factor, torch.eye(len(factor)).to(factor), upper=False)
    return inverse.T * (math.nan if failed else 1)


def solve(sums: Sums, ridge: float, vectors: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The read-out ``(classes, size)``, and what it would score each of these summed examples if it lacked that one."""
    system = sums.gram.clone()
    system.diagonal().add_(ridge)
    factor, failed = torch.linalg.cholesky_ex(system)
    del system
    readout = torch.cholesky_solve(sums.by_class.T, factor).T
    if failed or not readout.isfinite().all():
        raise CRWNError(f"no read-out with ridge={ridge}: raise it, or look for NaN and huge inputs")
    vectors, targets = vectors.to(factor), F.one_hot(labels, len(readout)).to(factor)
    leverage = torch.linalg.solve_triangular(factor, vectors.T, upper=False).square().sum(0)
    return readout, targets - (targets - vectors @ readout.T) / (1 - leverage).clamp_min(1e-9)[:, None]


def choose(sums: Sums, held_gram: Tensor, held_by_class: Tensor, start: float | None) -> float:
    """The ridge with the least square loss on the held-out sums, for a read-out of all the others.

    That loss is exact for every example so far, though none is kept. The search steps from ``start`` along
    powers of √10, each for one factorisation in float32. ``held_gram`` must be zero above its diagonal.
    """
    typical = max(float(sums.gram.diagonal().mean()), 1e-30)
    wanted = (sums.by_class.float() - held_by_class).T

    @functools.cache
    def loss(step: int) -> float:
        ridge = 10 ** (step / _STEPS_A_DECADE)
        if not 1e-4 * typical < ridge < 1e3 * typical:
            return math.inf
        system = sums.gram.float().sub_(held_gram)
        system.diagonal().add_(ridge)
        factor, failed = torch.linalg.cholesky_ex(system)
        weights = torch.cholesky_solve(wanted, factor)
        products = 2 * held_gram @ weights - held_gram.diagonal()[:, None] * weights
        value = float((weights * (products - 2 * held_by_class.T)).sum(dtype=torch.float64))
        return math.inf if failed or math.isnan(value) else value

    start = start if start and 1e-3 * typical < start < 1e2 * typical else typical / 10
    best = round(_STEPS_A_DECADE * math.log10(start))
    for direction in (1, -1) if held_by_class.any() else ():
        while loss(best + direction) < loss(best):
            best += direction
    return 10 ** (best / _STEPS_A_DECADE)
