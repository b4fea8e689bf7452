"""Agglomerative clustering of weighted vectors, which needs no seed and never splits a cluster."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# Ward's criterion has the power 1. A higher one evens out the clusters' sizes, which validated better.
_SIZE_POWER = 1.6
# The vectors that are clustered at a time. Time and memory grow with its square.
_AT_ONCE = 1024


def weighted_means(vectors: Tensor, weights: Tensor, clusters: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the total weight of each cluster, given the number of each vector's."""
    totals = weights.new_zeros(int(clusters.max()) + 1).index_add_(0, clusters, weights)
    shares = (weights / totals[clusters])[:, None]
    return vectors.new_zeros(len(totals), vectors.shape[1]).index_add_(0, clusters, vectors * shares), totals


def cluster(vectors: Tensor, weights: Tensor, count: int) -> Tensor:
    """Return for each vector the number of its cluster, of which there are at most ``count``.

    Vectors are compared by their direction from the mean. By distance, most would fall into one central cluster.
    """
    clusters = torch.arange(min(count, len(vectors)))
    centred = vectors - (weights / weights.sum()) @ vectors
    means, totals = centred[:count], weights[:count]
    for start in range(count, len(vectors), _AT_ONCE):
        some = slice(start, start + _AT_ONCE)
        clusters = torch.cat([clusters, len(means) + torch.arange(len(centred[some]))])
        means, totals = torch.cat([means, centred[some]]), torch.cat([totals, weights[some]])
        directions = F.normalize(means)
        joined = torch.from_numpy(
            _ward((directions @ directions.T).numpy(), (totals / totals.mean()).numpy(), count)
        )
        clusters, (means, totals) = joined[clusters], weighted_means(means, totals, joined)
    return clusters


def _ward(gram: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """Join mutual nearest neighbours in rounds. SciPy's linkage takes no weights."""
    clusters = np.arange(len(gram))
    while len(gram) > count:
        lengths, rows = gram.diagonal(), np.arange(len(gram))
        sizes = weights[:, None] * weights / (weights[:, None] + weights)
        costs = (lengths[:, None] + lengths - 2 * gram) * sizes**_SIZE_POWER
        costs = np.maximum(costs, costs.T)  # rounding must not keep the nearest pair from being mutual
        np.fill_diagonal(costs, np.inf)
        nearest = costs.argmin(1)
        first = rows[(nearest[nearest] == rows) & (rows < nearest)]
        # Only the cheapest pairs, since joining them may make others cheaper than the rest.
        first = first[costs[first, nearest[first]].argsort(kind="stable")][: max(1, (len(gram) - count) // 3)]
        second = nearest[first]
        share = weights[first] / (weights[first] + weights[second])
        gram[first] = share[:, None] * gram[first] + (1 - share[:, None]) * gram[second]
        gram[:, first] = share * gram[:, first] + (1 - share) * gram[:, second]
        weights[first] += weights[second]
        kept = ~np.isin(rows, second)
        numbers = kept.cumsum() - 1
        numbers[second] = numbers[first]
        clusters, gram, weights = numbers[clusters], gram[kept][:, kept], weights[kept]
    return clusters
