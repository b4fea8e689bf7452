"""Nearest class mean, known on pretrained networks as SimpleCIL (Zhou et al., 2023)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import Unpack

from crwn_avalanche._utils.registry import register
from crwn_avalanche.models.closed_form.base import SolvedModel
from crwn_avalanche.models.closed_form.sums import Sums
from crwn_avalanche.models.encoded import EncoderOptions


@register("model")
class NCM(SolvedModel):
    """Predicts the class whose mean has the largest cosine with the input."""

    products = "none"

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        seed: int = 0,
        **options: Unpack[EncoderOptions],
    ) -> None:
        super().__init__(input_shape, num_classes, seed=seed, **options)
        self._start(directions=torch.zeros(num_classes, self.size))

    def fit(self, sums: Sums) -> dict[str, Tensor]:
        return {"directions": F.normalize(sums.means)}

    def scores(self, vectors: Tensor, **read_out: Tensor) -> Tensor:
        return F.normalize(vectors) @ read_out["directions"].T
