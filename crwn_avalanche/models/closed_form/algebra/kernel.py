"""Kernel ridge regression of each class against its nearest neighbours, at a cost linear in the classes."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche.models.closed_form.algebra.clustering import weighted_means
from crwn_avalanche.models.closed_form.algebra.matrices import Cholesky, add_products

# All were chosen on validation data.
SHARPNESS = 3.0
# A class is solved against this many other rows, and against the means of this many classes for the rest.
_NEAR, _FAR = 640, 128
# Powers of a class's size. Its rows' weights are divided by the first, and its scores by the second.
_BALANCE, _GAIN = 0.5, 0.62


class Rows(NamedTuple):
    """Weighted vectors of the classes 0, 1, and so on. ``held`` marks those that validation leaves out."""

    vectors: Tensor
    weights: Tensor
    labels: Tensor
    held: Tensor

    def kept(self) -> "Rows":
        return Rows(*(tensor[~self.held] for tensor in self))


class Sphere(NamedTuple):
    """A map onto the unit sphere: centre, whiten, append a 1, and normalise.

    The 1 keeps a vector's length from being lost, which matters in few dimensions and fades in many.
    Whitening multiplies by ``scale · (I − shrunk shrunkᵀ)``.
    """

    origin: Tensor
    shrunk: Tensor
    scale: Tensor

    def whiten(self, vectors: Tensor) -> Tensor:
        centred = (vectors - self.origin) * self.scale
        return centred - centred @ self.shrunk @ self.shrunk.T

    def __call__(self, vectors: Tensor) -> Tensor:
        return F.normalize(F.pad(self.whiten(vectors), (0, 1), value=1.0))


def fit_sphere(rows: Rows, shrinkage: float) -> Sphere:
    """Whiten by the pooled covariance within the classes, plus ``shrinkage`` times its mean eigenvalue."""
    means, _ = weighted_means(rows.vectors, rows.weights, rows.labels)
    origin, (count, size) = means.mean(0), rows.vectors.shape
    scale = 1 / (float((rows.vectors - origin).abs().max()) or 1.0)
    spread = (rows.vectors - means[rows.labels]).mul_(
        (rows.weights / rows.weights.sum()).sqrt()[:, None] * scale
    )
    # The smaller of the two Gram matrices has the same eigenvalues, so a few long vectors cost little.
    gram = torch.zeros(min(count, size), min(count, size))
    add_products(gram, spread if count >= size else spread.T)
    values, directions = torch.linalg.eigh(gram)
    values = values.clamp_min(0)
    if count < size:
        directions = F.normalize(spread.T @ directions, dim=0)
    floor = (shrinkage * values.sum() + 1e-8) / size
    sphere = Sphere(origin, directions * (1 - (floor / (floor + values)).sqrt()).sqrt(), torch.tensor(scale))
    # Give each coordinate the typical size of the appended 1.
    typical = float(sphere.whiten(rows.vectors[:: count // 1000 + 1]).square().mean().sqrt()) or 1.0
    return sphere._replace(scale=sphere.scale / typical)


def anchors_of(rows: Rows, sphere: Sphere) -> Tensor:
    """Return the points that inputs are compared with: the rows on the sphere, and then their classes' means."""
    points, kept = sphere(rows.vectors), ~rows.held
    return torch.cat([points, weighted_means(points[kept], rows.weights[kept], rows.labels[kept])[0]])


def kernel(points: Tensor, others: Tensor, sharpness: float = SHARPNESS) -> Tensor:
    """Return ``exp(sharpness · (cos − 1))`` for each pair."""
    return (points @ others.T).sub_(1).mul_(sharpness).exp_()


def combine(similarities: Tensor, neighbours: Tensor, coefficients: Tensor, *, plain: bool = False) -> Tensor:
    """Return the scores ``(batch, classes)``, given the kernel ``(anchors, batch)``.

    Args:
        neighbours: ``(classes, n)``: the anchors that each class's score draws on.
        coefficients: Their weights, in the same shape.
        plain: Use only operations that every device and ONNX have.
    """
    if plain:
        return (similarities[neighbours] * coefficients[:, :, None]).sum(1).T
    return F.embedding_bag(neighbours, similarities, per_sample_weights=coefficients, mode="sum").T


class Solution(NamedTuple):
    """The arguments of ``combine``, and the scores ``(probes, classes)`` of some held rows.

    Attributes:
        held_out: By a regression that lacks all held rows.
        left_out: By one that lacks only one copy of the row, which weighs as much as the lightest row.
    """

    neighbours: Tensor
    coefficients: Tensor
    held_out: Tensor
    left_out: Tensor


def solve(rows: Rows, anchors: Tensor, probes: Tensor, ridge: float) -> Solution:
    """Regress each class's indicator on its own rows, the rows nearest to its mean, and other classes' means.

    A mean stands for the rows of its class that are not among the nearest. A row's ridge is inverse to its weight.

    Args:
        probes: The numbers of the held rows to score.
        ridge: That of a row of the mean weight.
    """
    count, sizes = len(rows.labels), rows.labels.bincount()
    classes, totals = len(sizes), torch.zeros(len(sizes)).index_add_(0, rows.labels, rows.weights)
    weights = rows.weights / totals[rows.labels] ** _BALANCE
    weights = weights / weights.mean()
    totals = torch.zeros(classes).index_add_(0, rows.labels, weights)
    near, far = min(count, int(sizes.max()) + _NEAR), min(classes, _FAR)
    held, directions = F.pad(rows.held, (0, classes)), F.normalize(anchors[count:])
    neighbours = torch.empty(classes, near + far, dtype=torch.int64)
    whole, without = torch.zeros(2, classes, near + far)
    place = torch.full((count,), -1).index_copy_(0, probes, torch.arange(len(probes)))
    one_copy = rows.weights.min() / rows.weights
    corrections = torch.full((len(probes), classes), math.nan)
    cosines = (row for some in directions.split(64) for row in some @ anchors.T)
    for label, cosine in enumerate(cosines):
        is_own = rows.labels == label
        close = cosine[:count].masked_fill(is_own, 2).topk(near).indices
        rest = totals.index_add(0, rows.labels[close], -weights[close])
        rest *= rows.labels[close].bincount(minlength=classes) < sizes
        distant = cosine[count:].masked_fill(rest <= 0, -2).topk(far).indices
        # With the held rows last, the factor's leading block is that of the system without them.
        chosen = torch.cat([close, count + distant])
        order = held[chosen].int().argsort(stable=True)
        chosen, kept = chosen[order], len(chosen) - int(held[chosen].sum())
        targets = F.pad(is_own[close].float(), (0, far))[order]
        system = kernel(points := anchors[chosen], points)
        ridges = ridge / torch.cat([weights[close], rest[distant]])[order].clamp_min(1e-9) + 1e-5
        factor = Cholesky(system, ridges)
        halfway = factor.forward(targets[:, None]).repeat(1, 2)
        halfway[kept:, 1] = 0
        neighbours[label], (whole[label], without[label]) = chosen, factor.backward(halfway).T
        # Without a share t of its weight, a row's residual λα grows by 1 / (1 − t·h). Its leverage h is
        # 1 − λ·(K⁻¹)ᵢᵢ, and the factor's trailing block gives that diagonal.
        last, ridges = chosen[kept:], ridges[kept:]
        inverse = torch.linalg.solve_triangular(factor.lower[kept:, kept:], torch.eye(len(last)), upper=False)
        growth = 1 - one_copy[last] + one_copy[last] * ridges * inverse.square().sum(0)
        scores, where = targets[kept:] - ridges * whole[label, kept:] / growth, place[last]
        corrections[where[where >= 0], label] = scores[where >= 0]
    held_out, left_out = torch.zeros(2, len(probes), classes)
    for start in range(0, len(probes), 128):
        some = slice(start, start + 128)
        similarities = kernel(anchors, anchors[probes[some]])
        held_out[some], left_out[some] = (
            combine(similarities, neighbours, each) for each in (without, whole)
        )
    left_out = torch.where(corrections.isnan(), left_out, corrections)
    return Solution(neighbours, whole, held_out, left_out)


def gains(sizes: Tensor) -> Tensor:
    """Return a factor for each class's scores, given the number of its rows along the last axis.

    A class of few rows covers little of its ground, so its new examples score lower than those of a large one.
    """
    return (sizes.amax(-1, keepdim=True) / sizes) ** _GAIN
