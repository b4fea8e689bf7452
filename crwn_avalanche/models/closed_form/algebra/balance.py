"""Corrections of a regression's scores for rare classes and for classes that resemble each other."""

import torch
import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche._utils.memory import check_memory
from crwn_avalanche.models.closed_form.algebra.sums import ClassSums, SummedExamples

# A class with far fewer examples than this scores much lower on new images than on its own.
_AMPLE = 100


def rescaled(sums: ClassSums, readout: Tensor, scores: Tensor, power: float) -> tuple[Tensor, Tensor]:
    """Divide each class's row of ``readout`` and column of ``scores`` by a power of its strength."""
    strength = (sums.means * readout).sum(1) * _support(sums.counts)
    weights = strength.clamp_min(1e-3) ** -power
    return readout * weights[:, None], scores * weights


def pattern_matched(
    sums: ClassSums, readout: Tensor, examples: SummedExamples, scores: Tensor, power: float
) -> tuple[Tensor, Tensor]:
    """Project ``readout``, and the leave-one-out ``scores`` of ``examples``, on each class's mean scores.

    A regression spreads the score of a doubtful image over similar classes, so the pattern of all its scores says
    more than the highest one does. Each example is left out of the patterns too, or it would look more like its
    class than a new one does.
    """
    seen = sums.counts.nonzero()[:, 0]
    check_memory(f"the score patterns of {len(seen):,} classes", 4 * 8 * len(seen) ** 2)
    plain, counts = readout[seen], sums.counts[seen].to(readout)
    totals = sums.by_class[seen] @ plain.T
    readout = readout.index_copy(0, seen, _patterns(totals, counts, power) @ plain)

    targets, scores = F.one_hot(examples.labels, len(readout))[:, seen].to(plain), scores.clone()
    fits = examples.vectors.to(plain) @ plain.T
    for row, target, fitted, copies in zip(scores, targets, fits, examples.copies.tolist(), strict=True):
        # By the Sherman-Morrison formula, these are the totals of a regression that lacks this example.
        without = torch.addr(totals, target - fitted, target - row[seen], alpha=copies)
        without.addr_(target, target, alpha=-copies)
        row[seen] = _patterns(without, counts - copies * target, power) @ row[seen]
    return readout, scores


def _patterns(totals: Tensor, counts: Tensor, power: float) -> Tensor:
    """Return how much of each class's plain score (columns) goes into each class's new one (rows).

    ``totals[a, b]`` is the sum of the scores for class ``b`` over the examples of class ``a``.
    """
    patterns = F.normalize(totals / totals.diagonal().clamp_min(1e-30).sqrt(), eps=1e-30)
    return patterns * _support(counts).clamp_min(1e-3) ** -power


def _support(counts: Tensor) -> Tensor:
    """Return ``n / (n + 100)`` for each class's ``n`` examples, as a share of the largest."""
    shares = counts / (counts + _AMPLE)
    return shares / shares.max().clamp_min(1e-9)
