"""All that a ``CentroidNet`` keeps of its classes: weighted centroids, at a byte for each number."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche.models.closed_form.algebra.clustering import cluster, weighted_means
from crwn_avalanche.models.layers import take_shapes

UNRANKED = torch.iinfo(torch.int64).max
# One in this many of a class's centroids is a single example, drawn at random.
_SINGLES = 8


class Centroids(NamedTuple):
    """The centroids of one class, on the CPU.

    Attributes:
        ranks: The digest, as a positive number, of each that is an example drawn at random, and otherwise ``UNRANKED``.
            Only those can stand for new inputs in validation: a mean is easier to classify, and an outlier harder.
    """

    vectors: Tensor
    weights: Tensor
    ranks: Tensor

    @classmethod
    def of_examples(cls, vectors: Tensor, weights: Tensor, digests: Tensor) -> "Centroids":
        return cls(vectors, weights, digests % UNRANKED)

    def only(self, rows: Tensor) -> "Centroids":
        return Centroids(*(tensor[rows] for tensor in self))

    def encoded(self) -> "Stored":
        origin = (self.weights / self.weights.sum())[None] @ self.vectors
        scales = (self.vectors - origin).abs().amax(1) / 127
        codes = ((self.vectors - origin) / scales[:, None]).nan_to_num_(0, 0, 0).round_().to(torch.int8)
        return Stored(origin, codes, scales, self.weights, self.ranks)


class Stored(NamedTuple):
    """The same as they are kept: a centroid is the class's ``origin``, plus its int8 ``codes`` times its scale."""

    origin: Tensor
    codes: Tensor
    scales: Tensor
    weights: Tensor
    ranks: Tensor

    def decoded(self) -> Centroids:
        return Centroids(self.origin + self.codes * self.scales[:, None], self.weights, self.ranks)


def compress(parts: list[Centroids], count: int) -> tuple[Centroids, list[Tensor]]:
    """Join the parts into at most ``count`` centroids. Also return, for each part, where each of its rows went."""
    vectors, weights, ranks = map(torch.cat, zip(*parts, strict=True))
    # Copies become one row, and sorting by rank makes the result the same for any order of the examples.
    keys = torch.where(ranks == UNRANKED, -1 - torch.arange(len(ranks)), ranks)
    keys, places = keys.unique(return_inverse=True)
    first = torch.full_like(keys, len(ranks)).scatter_reduce_(0, places, torch.arange(len(ranks)), "amin")
    vectors, ranks, weights = (
        vectors[first],
        ranks[first],
        torch.zeros(len(keys)).index_add_(0, places, weights),
    )
    if len(ranks) > count:
        singles = ranks.argsort(stable=True)[: min(count // _SINGLES, int((ranks != UNRANKED).sum()))]
        others = torch.ones(len(ranks), dtype=torch.bool).index_fill_(0, singles, False)
        clusters = torch.zeros_like(ranks).index_copy_(0, singles, torch.arange(len(singles)))
        clusters[others] = len(singles) + cluster(vectors[others], weights[others], count - len(singles))
        (vectors, weights), places = weighted_means(vectors, weights, clusters), clusters[places]
        ranks = torch.cat([ranks[singles], torch.full((count - len(singles),), UNRANKED)])
    return Centroids(vectors, weights, ranks), list(places.split([len(part.ranks) for part in parts]))


class CentroidMemory(nn.Module):
    """The centroids of all classes, in the order of their labels. It is replaced, and never changed in place."""

    sizes: Tensor
    origins: Tensor
    codes: Tensor
    scales: Tensor
    weights: Tensor
    ranks: Tensor

    def __init__(self, size: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("sizes", torch.zeros(classes, dtype=torch.int64))
        self.register_buffer("origins", torch.zeros(classes, size))
        self.register_buffer("codes", torch.zeros(0, size, dtype=torch.int8))
        self.register_buffer("scales", torch.zeros(0))
        self.register_buffer("weights", torch.zeros(0))
        self.register_buffer("ranks", torch.zeros(0, dtype=torch.int64))

    def classes(self, count: int) -> list[Stored]:
        """Return the first ``count`` classes. One that the memory does not have yet has no centroids."""
        sizes = [*self.sizes.tolist(), *[0] * (count - len(self.sizes))]
        origins = F.pad(self.origins.cpu().float(), (0, 0, 0, len(sizes) - len(self.sizes)))
        columns = self.codes.cpu(), self.scales.cpu().float(), self.weights.cpu().float(), self.ranks.cpu()
        return (
            [*map(Stored, origins[:count, None], *(column.split(sizes) for column in columns))]
            if sizes
            else []
        )

    def with_classes(self, classes: list[Stored]) -> "CentroidMemory":
        """Return a memory of these classes alone."""
        memory = CentroidMemory(self.codes.shape[1], 0)
        if classes:
            memory.origins, memory.codes, memory.scales, memory.weights, memory.ranks = map(
                torch.cat, zip(*classes, strict=True)
            )
            memory.sizes = torch.tensor([len(each.ranks) for each in classes])
        return memory.to(self.codes.device)

    def _load_from_state_dict(self, state_dict: Mapping[str, Tensor], prefix: str, *args: Any) -> None:  # type: ignore[override]
        take_shapes(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)
