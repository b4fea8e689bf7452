"""Streaming linear discriminant analysis (Hayes and Kanan, 2020)."""

from collections.abc import Sequence
from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche._utils.errors import check_number
from crwn_avalanche._utils.memory import check_memory
from crwn_avalanche._utils.registry import register
from crwn_avalanche.models.closed_form.algebra.matrices import symmetric, whitening
from crwn_avalanche.models.closed_form.algebra.sums import ClassSums, SummedExamples
from crwn_avalanche.models.closed_form.base import ClosedFormOptions
from crwn_avalanche.models.closed_form.summed import SAMPLE_SIZE, SummedModel


@register("model")
class SLDA(SummedModel):
    """Models each class as a Gaussian, all with one covariance.

    It is the exact covariance within the classes, whereas the paper's running estimate depends on the order.

    Args:
        shrinkage: The share of the covariance that is replaced by a sphere of the same variance.
    """

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        shrinkage: float = 0.1,
        sample_size: int = SAMPLE_SIZE,
        seed: int = 0,
        **options: Unpack[ClosedFormOptions],
    ) -> None:
        super().__init__(input_shape, num_classes, sample_size=sample_size, seed=seed, **options)
        check_number("shrinkage", shrinkage, below=1)
        check_memory(f"the covariance of {self.size:,} features", 8 * 8 * self.size**2)
        self.shrinkage = shrinkage
        self._start(
            origin=torch.zeros(self.size),
            whitening=torch.zeros(self.size, self.size),
            centres=torch.zeros(num_classes, self.size),
        )

    def fit(self, sums: ClassSums) -> dict[str, Tensor]:
        count = sums.counts.sum()
        covariance = (symmetric(sums.gram) - sums.by_class.T @ sums.means) / count
        # Measured from the data's mean, a large offset neither sets the scale nor cancels the digits of a distance.
        origin = (sums.by_class.sum(0) / count).float().double()
        means = (sums.means - origin) * (sums.counts > 0)[:, None]
        # Classes of one example each have no variance, but their distances still give a scale.
        spread = (sums.counts.double() @ means.square()).mean() / count
        variance = covariance.diagonal().clamp_min(0).mean() + 1e-6 * spread + 1e-30
        rounding = 1e-13 * sums.gram.diagonal() / count
        covariance.mul_(1 - self.shrinkage).diagonal().add_(self.shrinkage * variance + rounding)
        matrix = whitening(covariance)
        return {"origin": origin, "whitening": matrix, "centres": means @ matrix}

    def solve(self, examples: SummedExamples) -> tuple[dict[str, Tensor], Tensor]:
        """Return the read-out and leave-one-out scores. Folds would shift all distances where examples are few."""
        readout, (vectors, labels, copies) = self.fit(self.sums), examples
        white = (vectors.double() - readout["origin"]) @ readout["whitening"]
        own, counts = white - readout["centres"][labels], self.sums.counts.double()
        # Without an example, its class's mean moves away, and the covariance loses a term of rank one.
        further = counts[labels] / (counts[labels] - copies)
        lost, length = (1 - self.shrinkage) * copies * further / counts.sum(), own.square().sum(1)
        along = (own * white).sum(1, keepdim=True) - own @ readout["centres"].T
        gain = lost / (1 - lost * length).clamp_min(1e-9)  # by the Sherman-Morrison formula
        scores = self.read(vectors.double(), readout) - gain[:, None] * along.square() / 2
        is_own = F.one_hot(labels, self.num_classes).bool()
        return readout, torch.where(is_own, scores * further[:, None] ** 2, scores)

    def read(self, vectors: Tensor, readout: dict[str, Tensor]) -> Tensor:
        """Return half the squared Mahalanobis distances, negated."""
        white, centres = (vectors - readout["origin"]) @ readout["whitening"], readout["centres"]
        return white @ centres.T - (centres.square().sum(1) + white.square().sum(1, keepdim=True)) / 2
