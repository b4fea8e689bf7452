"""Estimates of accuracy: which examples to hold out together, and how far the result can be trusted."""

import dataclasses
import math

import numpy as np
import torch
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from torch import Tensor

# With fewer examples, the interval spans most of the scale.
FEWEST = 10
# The share of a class's diameter within which photographs from one sitting lie.
SIMILAR = 0.7
_MOST_LINKED = 2000


@dataclasses.dataclass(frozen=True)
class Estimate:
    """An accuracy on examples that the model had not learned.

    Attributes:
        accuracy: From 0 to 1.
        examples: How many examples it rests on.
        groups: How many groups of similar examples those form. Each is one independent observation.
    """

    accuracy: float
    examples: int
    groups: int

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval."""
        z, n, share = 1.96, self.groups, self.accuracy
        centre = (share * n + z**2 / 2) / (n + z**2)
        half = z * math.sqrt(n * share * (1 - share) + z**2 / 4) / (n + z**2)
        return max(centre - half, 0.0), min(centre + half, 1.0)

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.accuracy:.1%} on {self.examples:,} examples (95% interval: {low:.1%} to {high:.1%})"


def similar_groups(vectors: Tensor, labels: Tensor, share: float = SIMILAR) -> Tensor:
    """Number the groups of similar examples within each class, by average linkage.

    Examples are similar if they lie closer than ``share`` of their class's diameter, which is taken as the upper
    quartile of its distances. That needs no scale, so it suits any features.
    """
    groups, count = torch.zeros(len(labels), dtype=torch.int64), 0
    for rows in labels.argsort(stable=True).split(labels.bincount().tolist()):
        if len(rows):
            groups[rows] = count + _groups_of(vectors[rows].cpu().float(), share)
            count += len(rows)
    return groups


def _groups_of(vectors: Tensor, share: float) -> Tensor:
    if len(vectors) < 3:
        return torch.arange(len(vectors))
    vectors = vectors - vectors.mean(0)
    # Linkage takes memory with the square of the examples, so those of a large class go with the nearest of a few.
    step = math.ceil(len(vectors) / _MOST_LINKED)
    linked = vectors[::step]
    distances = squareform(torch.cdist(linked, linked).numpy(), checks=False)
    numbers = fcluster(linkage(distances, "average"), share * np.quantile(distances, 0.75), "distance")
    groups = torch.from_numpy(numbers).long() - 1
    if step == 1:
        return groups
    return torch.cat([groups[torch.cdist(some, linked).argmin(1)] for some in vectors.split(_MOST_LINKED)])


def hold_out(groups: Tensor, labels: Tensor, share: float, generator: torch.Generator) -> Tensor:
    """Return a mask of whole groups that hold about ``share`` of each class. Each class keeps a group."""
    held = torch.zeros(len(labels), dtype=torch.bool)
    for label in labels.unique():
        own, sizes = groups[labels == label].unique(return_counts=True)
        order = torch.randperm(len(own), generator=generator)[1:]
        before = sizes[order].cumsum(0) - sizes[order]
        held |= torch.isin(groups, own[order[before < max(round(share * int(sizes.sum())), 1)]])
    return held
