"""Nearest class mean, known on pretrained networks as SimpleCIL (Zhou et al., 2023)."""

from collections.abc import Sequence
from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche._utils.registry import register
from crwn_avalanche.models.closed_form.algebra.sums import ClassSums
from crwn_avalanche.models.closed_form.base import ClosedFormOptions
from crwn_avalanche.models.closed_form.summed import SAMPLE_SIZE, SummedModel


@register("model")
class NCM(SummedModel):
    """Predicts the class whose mean has the largest cosine with the input."""

    products = "none"

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        sample_size: int = SAMPLE_SIZE,
        seed: int = 0,
        **options: Unpack[ClosedFormOptions],
    ) -> None:
        super().__init__(input_shape, num_classes, sample_size=sample_size, seed=seed, **options)
        self._start(directions=torch.zeros(num_classes, self.size))

    def fit(self, sums: ClassSums) -> dict[str, Tensor]:
        return {"directions": F.normalize(sums.means)}

    def read(self, vectors: Tensor, readout: dict[str, Tensor]) -> Tensor:
        return F.normalize(vectors) @ readout["directions"].T
