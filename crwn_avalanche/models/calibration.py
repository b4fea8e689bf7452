"""From a closed-form model's scores to a probability, and to the verdict that an image is like no known class."""

import dataclasses
import math

import torch
import torch.nn.functional as F
from torch import Tensor

# The share of the known classes' own images that is flagged as unknown.
_FLAGGED = 0.05
# Scores change as classes arrive, so all earlier evidence counts for no more than this many examples.
_REMEMBERED = 500
_FEWEST_TO_FLAG = 20


@dataclasses.dataclass(frozen=True)
class Calibration:
    """Fitted to the scores of examples that the read-out was solved without.

    Attributes:
        scale: The probabilities are the softmax of the scores times this.
        floor: An image whose best score is lower is unknown.
        examples: How many examples these rest on.
    """

    scale: float
    floor: float
    examples: int

    @property
    def flags(self) -> bool:
        """Whether ``floor`` rests on enough examples to be used."""
        return self.examples >= _FEWEST_TO_FLAG

    def is_unknown(self, scores: Tensor) -> Tensor:
        return (scores.amax(1) < self.floor) & self.flags


def calibrate(scores: Tensor, labels: Tensor, before: Calibration | None) -> Calibration | None:
    """``scores (n, classes)`` of held-out examples, with columns for the classes seen so far alone."""
    if not len(labels) or scores.shape[1] < 2:
        return before
    scores, count = scores.cpu().double(), len(labels)
    # As in Platt's scaling, examples that are all right leave a little doubt, where they would mean certainty.
    doubt = 1 / (count + 2) if (scores.argmax(1) == labels).all() else 0.0
    margin = float(scores.topk(2).values.diff().abs().median().clamp_min(1e-12))
    scales = torch.logspace(-2, 2.5, 181).double() / margin
    losses = [F.cross_entropy(scores * scale, labels, label_smoothing=doubt) for scale in scales]
    scale, floor = float(scales[torch.stack(losses).argmin()]), float(scores.amax(1).quantile(_FLAGGED))
    if before is None:
        return Calibration(scale, floor, count)
    old = min(before.examples, _REMEMBERED) / (min(before.examples, _REMEMBERED) + count)
    scale = math.exp(old * math.log(before.scale) + (1 - old) * math.log(scale))
    return Calibration(scale, old * before.floor + (1 - old) * floor, before.examples + count)
