"""Streaming linear discriminant analysis (Hayes and Kanan, 2020)."""

from collections.abc import Sequence

import torch
from torch import Tensor
from typing_extensions import Unpack

from crwn_avalanche._utils.errors import check_memory, check_number
from crwn_avalanche._utils.registry import register
from crwn_avalanche.models.closed_form import ridge as regression
from crwn_avalanche.models.closed_form.base import SolvedModel
from crwn_avalanche.models.closed_form.sums import Sums, symmetric
from crwn_avalanche.models.encoded import EncoderOptions


@register("model")
class SLDA(SolvedModel):
    """A Gaussian for each class, all with one covariance.

    That is the exact covariance within the classes, where the paper's running estimate depends on the order.

    Args:
        shrinkage: The share of the covariance that is replaced by a sphere of the same variance.
    """

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        shrinkage: float = 0.1,
        seed: int = 0,
        **options: Unpack[EncoderOptions],
    ) -> None:
        super().__init__(input_shape, num_classes, seed=seed, **options)
        check_number("shrinkage", shrinkage, below=1)
        check_memory(f"the covariance of {self.size:,} features", 8 * 8 * self.size**2)
        self.shrinkage = shrinkage
        self._start(whitening=torch.zeros(self.size, self.size), centres=torch.zeros(num_classes, self.size))

    def fit(self, sums: Sums) -> dict[str, Tensor]:
        covariance = (symmetric(sums.gram) - sums.by_class.T @ sums.means) / sums.counts.sum()
        # Classes of one example each have no variance, but the data's own size still gives a scale.
        variance = covariance.diagonal().mean() + 1e-6 * sums.means.square().mean() + 1e-30
        covariance.mul_(1 - self.shrinkage).diagonal().add_(self.shrinkage * variance)
        whitening = regression.whitening(covariance)
        return {"whitening": whitening, "centres": sums.means @ whitening}

    def scores(self, vectors: Tensor, **read_out: Tensor) -> Tensor:
        """Half the squared Mahalanobis distance, negated."""
        white, centres = vectors @ read_out["whitening"], read_out["centres"]
        return white @ centres.T - (centres.square().sum(1) + white.square().sum(1, keepdim=True)) / 2
