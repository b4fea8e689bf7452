"""FeCAM (Goswami et al., 2023)."""

from collections.abc import Sequence
from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche._utils.errors import check_number
from crwn_avalanche._utils.memory import check_memory
from crwn_avalanche._utils.registry import register
from crwn_avalanche.models.closed_form.algebra.matrices import whitening
from crwn_avalanche.models.closed_form.algebra.sums import ClassSums
from crwn_avalanche.models.closed_form.base import ClosedFormOptions
from crwn_avalanche.models.closed_form.summed import SAMPLE_SIZE, SummedModel


@register("model")
class FeCAM(SummedModel):
    """Predicts the nearest class by a Mahalanobis distance of its own, on features of unit length.

    It keeps ``12 × features²`` bytes a class.

    Args:
        shrinkage: The multiple of its mean variance that is added to each covariance's diagonal.
    """

    products = "by class"

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        shrinkage: float = 3.0,
        sample_size: int = SAMPLE_SIZE,
        seed: int = 0,
        **options: Unpack[ClosedFormOptions],
    ) -> None:
        super().__init__(input_shape, num_classes, sample_size=sample_size, seed=seed, **options)
        check_number("shrinkage", shrinkage)
        check_memory(
            f"{num_classes:,} covariances of {self.size:,} features", 48 * num_classes * self.size**2
        )
        self.shrinkage = shrinkage
        whitenings = torch.zeros(num_classes, self.size, self.size)
        self._start(whitenings=whitenings, centres=torch.zeros(num_classes, self.size))

    def vectors(self, features: Tensor) -> Tensor:
        return F.normalize(super().vectors(features))

    def fit(self, sums: ClassSums) -> dict[str, Tensor]:
        whitenings, means = torch.zeros_like(sums.gram), sums.means
        for label in sums.counts.nonzero()[:, 0].tolist():
            covariance = sums.gram[label] / sums.counts[label] - means[label].outer(means[label])
            covariance.diagonal().add_(self.shrinkage * covariance.diagonal().mean() + 1e-12)
            deviations = covariance.diagonal().sqrt()
            whitenings[label] = whitening(covariance / deviations.outer(deviations))
        return {"whitenings": whitenings, "centres": (means[:, None] @ whitenings)[:, 0]}

    def read(self, vectors: Tensor, readout: dict[str, Tensor]) -> Tensor:
        """Return the squared distances, negated."""
        return -(vectors @ readout["whitenings"] - readout["centres"][:, None]).square().sum(2).T
