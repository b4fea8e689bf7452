"""Scores that draw on those of similar classes.

A regression spreads the score of a doubtful image over the classes that resemble each other. The pattern of all its
scores therefore says more than the highest one does, and the sums tell which pattern each class gives.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche._utils.errors import check_memory
from crwn_avalanche.models.closed_form.sums import Sums

# A class with far fewer examples than this scores much lower on new images than on its own.
_AMPLE = 100


def support(counts: Tensor) -> Tensor:
    """``n / (n + 100)`` for each class's ``n`` examples, as a share of the largest."""
    shares = counts / (counts + _AMPLE)
    return shares / shares.max().clamp_min(1e-9)


def blended(
    sums: Sums, readout: Tensor, balance: float, vectors: Tensor, labels: Tensor, scores: Tensor
) -> tuple[Tensor, Tensor]:
    """The blended read-out, and the blended ``scores`` that ``ridge.solve`` gave for these vectors and labels.

    Each of those examples is left out of its own blend too, or it would look more like its class than a new one does.
    """
    seen = sums.counts.nonzero()[:, 0]
    check_memory(f"blending {len(seen):,} classes", 4 * 8 * len(seen) ** 2)
    plain, counts = readout[seen], sums.counts[seen].to(readout)
    totals = sums.by_class[seen] @ plain.T
    readout = readout.index_copy(0, seen, _shares(totals, counts, balance) @ plain)

    targets, scores = F.one_hot(labels, len(readout))[:, seen].to(plain), scores.clone()
    for row, target, fitted in zip(scores, targets, vectors.to(plain) @ plain.T, strict=True):
        # By the Sherman-Morrison formula, these are the totals of a regression that lacks this example.
        without = torch.addr(totals, target - fitted, target - row[seen]).addr_(target, target, alpha=-1)
        row[seen] = _shares(without, counts - target, balance) @ row[seen]
    return readout, scores


def _shares(totals: Tensor, counts: Tensor, balance: float) -> Tensor:
    """How much of each class's score (columns) goes into each blend (rows).

    ``totals[a, b]`` is the sum of the scores for class ``b`` over the examples of class ``a``.
    """
    patterns = F.normalize(totals / totals.diagonal().clamp_min(1e-30).sqrt(), eps=1e-30)
    return patterns * support(counts).clamp_min(1e-3) ** -balance
