"""Calibration of a closed-form model's scores: probabilities, and a threshold for unknown images."""

import bisect
import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

# The share of the known classes' own images that is flagged as unknown.
_FLAGGED = 0.05
FEWEST_TO_FLAG = 20


@dataclasses.dataclass(frozen=True)
class Calibration:
    """A temperature and a threshold, fitted to the scores of held-out examples.

    Attributes:
        scale: The probabilities are the softmax of the scores, bent at the ``knee``, times this.
        floor: An image whose best score is lower is unknown.
        examples: How many examples these rest on.
        knee: Above it, scores count by their logarithm. A regression's score is itself much like a probability,
            so no factor alone makes its softmax right for both the sure and the unsure images.
        external: Whether it was fitted to the user's labelled data. Updates then leave it as it is.
    """

    scale: float
    floor: float
    examples: int
    knee: float | None = None
    external: bool = False

    def logits(self, scores: Tensor) -> Tensor:
        return _bent(scores, self.knee) * self.scale

    @property
    def flags(self) -> bool:
        """Whether ``floor`` rests on enough examples to be used."""
        return self.examples >= FEWEST_TO_FLAG

    def is_unknown(self, scores: Tensor) -> Tensor:
        return (scores.amax(1) < self.floor) & self.flags


def _bent(scores: Tensor, knee: float | None) -> Tensor:
    """Return ``asinh(scores / knee)``, but leave outputs that are ruled out as far below the others as they are."""
    return scores if knee is None else torch.minimum((scores / knee).asinh(), scores.clamp_max(0) + 100)


def balanced_weights(labels: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return a weight for each example, so that all classes count alike and the weights add up to 1."""
    weights = torch.ones(len(labels), dtype=torch.float64) if weights is None else weights.double()
    weights = weights / labels.bincount(weights)[labels]
    return weights / weights.sum()


def calibrate(
    scores: Tensor, labels: Tensor, knee: float | None, weights: Tensor | None = None
) -> Calibration:
    """Fit a calibration to the ``scores (n, classes)`` of held-out examples, with all classes counting alike."""
    weights = balanced_weights(labels, weights)
    best, order = scores.double().amax(1).sort()
    floor = float(best[(weights[order].cumsum(0) - _FLAGGED).abs().argmin()])
    scores, count = _bent(scores.double(), knee), len(labels)
    # As in Platt's scaling, examples that are all right leave a little doubt, where they would mean certainty.
    doubt = 1 / (count + 2) if (scores.argmax(1) == labels).all() else 0.0
    margin = float(scores.topk(2).values.diff().abs().median().clamp_min(1e-12))
    scales = torch.logspace(-2, 2.5, 181).double() / margin

    def loss(step: int) -> float:
        losses = F.cross_entropy(scores * scales[step], labels, reduction="none", label_smoothing=doubt)
        return float(weights @ losses)

    # The loss is convex in the scale, so the best is the first after which it no longer falls.
    step = bisect.bisect_left(range(len(scales) - 1), True, key=lambda i: loss(i) <= loss(i + 1))
    return Calibration(float(scales[step]), floor, count, knee)
