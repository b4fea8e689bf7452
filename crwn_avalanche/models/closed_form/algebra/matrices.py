"""Symmetric matrices that are kept as their lower triangle, and their Cholesky factors."""

import math

import torch
from torch import Tensor

_BLOCK = 512


def add_products(gram: Tensor, vectors: Tensor) -> None:
    """Add ``HᵀH`` to the lower triangle of ``gram``, at half the cost of the whole product."""
    with torch.autocast(vectors.device.type, enabled=False):
        for start in range(0, len(gram), _BLOCK):
            end = start + _BLOCK
            if gram.dtype == vectors.dtype:
                gram[start:end, :end].addmm_(vectors[:, start:end].T, vectors[:, :end])
            else:
                gram[start:end, :end] += vectors[:, start:end].T @ vectors[:, :end]


def symmetric(lower: Tensor) -> Tensor:
    """Return the symmetric matrix that has this lower triangle."""
    return lower.tril() + lower.tril(-1).mT


def symmetric_product(lower: Tensor, columns: Tensor) -> Tensor:
    """Return ``symmetric(lower) @ columns``, without making a second matrix of that size."""
    result = torch.zeros(columns.shape, dtype=columns.dtype, device=columns.device)
    for start in range(0, len(lower), _BLOCK):
        rows = slice(start, start + _BLOCK)
        left = lower[rows, :start]
        result[rows] += left @ columns[:start] + symmetric(lower[rows, rows]) @ columns[rows]
        result[:start].addmm_(left.T, columns[rows])
    return result


def whitening(covariance: Tensor) -> Tensor:
    """Return the matrix ``A`` for which ``‖xA‖`` is the Mahalanobis length of ``x``, or NaN if there is none."""
    factor, failed = torch.linalg.cholesky_ex(covariance)
    inverse = torch.linalg.solve_triangular(factor, torch.eye(len(factor)).to(factor), upper=False)
    return inverse.T * (math.nan if failed else 1)


class Cholesky:
    """The factor ``L`` of ``system + ridge·I = LLᵀ``, which overwrites the lower triangle of ``system``."""

    def __init__(self, system: Tensor, ridge: float | Tensor) -> None:
        system.diagonal().add_(ridge)
        # Transposed, it has LAPACK's layout, which spares slow copies of a matrix of gigabytes.
        status = system.new_empty((), dtype=torch.int32)
        upper, status = torch.linalg.cholesky_ex(system.T, upper=True, out=(system.T, status))
        self.lower, self.failed = upper.T, bool(status)

    def forward(self, columns: Tensor) -> Tensor:
        """Return ``L⁻¹ columns``."""
        return torch.linalg.solve_triangular(self.lower, columns.to(self.lower), upper=False)

    def backward(self, columns: Tensor) -> Tensor:
        """Return ``L⁻ᵀ columns``."""
        return torch.linalg.solve_triangular(self.lower.T, columns.to(self.lower), upper=True)

    def solve(self, columns: Tensor) -> Tensor:
        return self.backward(self.forward(columns)).to(columns)
