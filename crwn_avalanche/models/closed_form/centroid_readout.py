"""The read-out of a ``CentroidNet``, and its validation. All of it follows from the centroids."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche.features.encoders.base import exporting
from crwn_avalanche.models.closed_form.algebra.clustering import weighted_means
from crwn_avalanche.models.closed_form.algebra.kernel import (
    SHARPNESS,
    Rows,
    Solution,
    Sphere,
    anchors_of,
    combine,
    fit_sphere,
    gains,
    kernel,
    solve,
)
from crwn_avalanche.models.closed_form.centroids import UNRANKED, CentroidMemory, Centroids
from crwn_avalanche.models.estimate import similar_groups
from crwn_avalanche.models.layers import take_shapes

# The covariance's shrinkage for the kernel regression and for the linear discriminant, chosen on validation data.
_SHRINKAGE = {False: 4.0, True: 0.1}
_FOLDS, _PROBES, _MOST_SOLVES = 5, 2000, 250
_KERNEL_VALUES = 2**21  # at a time, so that they stay in the processor's cache


class Validation(NamedTuple):
    """The scores ``(n, classes)`` of single examples by read-outs that lack them.

    Attributes:
        held_out: By one that lacks all the similar examples too.
        left_out: By one that has those.
        groups: The number of each example's group of similar ones.
    """

    held_out: Tensor
    left_out: Tensor
    labels: Tensor
    weights: Tensor
    groups: Tensor


class CentroidReadout(nn.Module):
    """Scores vectors by kernel ridge regression on the centroids, or by their linear discriminant.

    The discriminant is taken where it validates clearly better, as it does for classes that are single Gaussians.
    A checkpoint holds what takes long to solve. The whitening and the ``anchors`` are derived again on loading.

    Attributes:
        classes: The labels that have centroids, in an order that does not depend on their numbers.
        held: Which of their centroids validation held out.
        settings: The covariance's shrinkage, and the kernel's sharpness: 0 for the discriminant.
    """

    classes: Tensor
    held: Tensor
    neighbours: Tensor
    coefficients: Tensor
    settings: Tensor
    origin: Tensor
    shrunk: Tensor
    scale: Tensor
    anchors: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.sharpness = 0.0
        self.register_buffer("classes", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("held", torch.zeros(0, dtype=torch.bool))
        self.register_buffer("neighbours", torch.zeros(0, 0, dtype=torch.int32))
        self.register_buffer("coefficients", torch.zeros(0, 0))
        self.register_buffer("settings", torch.zeros(2))
        for name in (*Sphere._fields, "anchors"):
            self.register_buffer(name, torch.zeros(0), persistent=False)

    def fit(self, memory: CentroidMemory, ridge: float, linear: bool | None = None) -> Validation:
        """Solve for these centroids, on the CPU. ``linear`` settles which read-out it is."""
        stored = memory.classes(len(memory.sizes))
        present = [label for label, each in enumerate(stored) if len(each.ranks)]
        present.sort(key=lambda label: (int(stored[label].ranks.min()), float(stored[label].origin.sum())))
        self.classes = torch.tensor(present)
        parts = self._parts(memory)
        quota = math.ceil(_PROBES / len(parts))
        folds, groups = map(torch.cat, zip(*(_folds(part, quota) for part in parts), strict=True))
        is_single = torch.cat([part.ranks for part in parts]) != UNRANKED
        self.held = folds == 0
        rows = _rows(parts, self.held)
        self._derive(rows, _SHRINKAGE[False], SHARPNESS)

        # The first fold's factorisations also give the read-out. Further folds are for models that it leaves
        # with few probes, as long as they are cheap.
        probes, results = [(self.held & is_single).nonzero()[:, 0]], []
        results.append(_validate(rows, self.anchors, probes[0], ridge))
        for fold in range(1, min(int(folds.max()) + 1, _MOST_SOLVES // len(parts))):
            if sum(map(len, probes)) < _PROBES / 2:
                others = rows._replace(held=folds == fold)
                probes.append((others.held & is_single).nonzero()[:, 0])
                anchors = anchors_of(others, fit_sphere(others.kept(), _SHRINKAGE[False]))
                results.append(_validate(others, anchors, probes[-1], ridge))
        solution, labels = results[0][0], rows.labels[torch.cat(probes)]
        held_out = torch.cat([each.held_out for each, _ in results])
        left_out = torch.cat([each.left_out for each, _ in results])
        by_means = torch.cat([scores for _, scores in results])

        # A sign test. It is made before the gains, which cost the large classes that most probes belong to.
        wins = (by_means.argmax(1) == labels).int() - (left_out.argmax(1) == labels).int()
        if linear or (linear is None and wins.sum() > 2 + 2 * math.sqrt(wins.abs().sum())):
            self._derive(rows, _SHRINKAGE[True], 0.0)
            held_out = left_out = by_means
        else:
            sizes = rows.labels.bincount()
            self.neighbours = solution.neighbours.int()
            self.coefficients = solution.coefficients * gains(sizes)[:, None]
            kept = torch.stack([rows.labels[folds != fold].bincount() for fold in range(len(probes))])
            held_out = held_out * gains(kept)[folds[torch.cat(probes)]]
            left_out = left_out * gains(sizes - F.one_hot(labels, len(sizes)))
        held_out, left_out = (self._by_label(scores, len(stored)) for scores in (held_out, left_out))
        return Validation(
            held_out,
            left_out,
            self.classes[labels],
            rows.weights[torch.cat(probes)],
            labels * len(folds) + groups[torch.cat(probes)],
        )

    def restore(self, memory: CentroidMemory) -> None:
        """Derive what a checkpoint leaves out."""
        if len(self.classes):
            parts = self._parts(memory)
            self._derive(_rows(parts, self.held.cpu()), *self.settings.tolist())

    def _parts(self, memory: CentroidMemory) -> list[Centroids]:
        stored = memory.classes(len(memory.sizes))
        return [stored[label].decoded() for label in self.classes.tolist()]

    def _derive(self, rows: Rows, shrinkage: float, sharpness: float) -> None:
        self.settings = torch.tensor([shrinkage, sharpness])
        shrinkage, self.sharpness = self.settings.tolist()  # rounded as a checkpoint will round them
        # Held rows must not shape the whitening, which would hide how they differ from their class.
        self.origin, self.shrunk, self.scale = sphere = fit_sphere(rows.kept(), shrinkage)
        self.anchors = anchors_of(rows, sphere) if sharpness else sphere(weighted_means(*rows[:3])[0])

    def forward(self, vectors: Tensor, classes: int) -> Tensor:
        """Return the scores ``(batch, classes)``, with 0 for a class that has no centroid."""
        if not len(self.classes) or (not exporting() and not len(vectors)):
            return vectors.new_zeros(vectors.shape[0], classes)
        points = Sphere(self.origin, self.shrunk, self.scale)(vectors)
        if not self.sharpness:
            return self._by_label(points @ self.anchors.T, classes)
        batches = [points] if exporting() else points.split(max(_KERNEL_VALUES // len(self.anchors), 64))
        neighbours, plain = self.neighbours.long(), exporting() or points.device.type not in ("cpu", "cuda")
        scores = [
            combine(kernel(self.anchors, batch, self.sharpness), neighbours, self.coefficients, plain=plain)
            for batch in batches
        ]
        return self._by_label(torch.cat(scores), classes)

    def _by_label(self, scores: Tensor, classes: int) -> Tensor:
        count = len(self.classes)
        columns = self.classes.new_full((classes,), count)
        columns[self.classes] = torch.arange(count, device=columns.device)
        return F.pad(scores, (0, 1))[:, columns]

    def _load_from_state_dict(self, state_dict: Mapping[str, Tensor], prefix: str, *args: Any) -> None:  # type: ignore[override]
        take_shapes(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _rows(parts: list[Centroids], held: Tensor) -> Rows:
    vectors, weights, _ = map(torch.cat, zip(*parts, strict=True))
    sizes = torch.tensor([len(part.weights) for part in parts])
    return Rows(vectors, weights, torch.arange(len(parts)).repeat_interleave(sizes), held)


def _validate(rows: Rows, anchors: Tensor, probes: Tensor, ridge: float) -> tuple[Solution, Tensor]:
    """Return the kernel regression, and the probes' scores by the discriminant of the rows that are not held."""
    sphere = fit_sphere(kept := rows.kept(), _SHRINKAGE[True])
    return solve(rows, anchors, probes, ridge), sphere(rows.vectors[probes]) @ sphere(
        weighted_means(*kept[:3])[0]
    ).T


def _folds(centroids: Centroids, quota: int) -> tuple[Tensor, Tensor]:
    """Return the fold of each of a class's centroids, or -1 for none, and the number of its group of similar ones.

    A fold is whole groups, each around a sampled example, and never over half of the class.
    """
    groups = similar_groups(centroids.vectors, torch.zeros_like(centroids.ranks))
    sizes, wanted = groups.bincount().tolist(), min(len(groups) / _FOLDS, quota)
    fold_of, filled = torch.full((len(sizes),), -1), [0] * _FOLDS
    lowest = torch.full_like(fold_of, UNRANKED).scatter_reduce_(0, groups, centroids.ranks, "amin")
    # By the last bits of that rank. The rank itself would favour large groups, whose examples are the easy ones.
    order = (lowest % 2**32).argsort(stable=True)
    for group in order[lowest[order] != UNRANKED].tolist():
        for fold, count in enumerate(filled):
            if count < wanted and count + sizes[group] <= len(groups) / 2:
                fold_of[group], filled[fold] = fold, count + sizes[group]
                break
    return fold_of[groups], groups
