"""RanPAC (McDonnell et al., 2023). With ``adapt="adaptformer"`` it adapts the backbone as the paper does."""

from collections.abc import Sequence
from typing import Unpack

import torch
from torch import Tensor

from crwn_avalanche._utils.errors import check_int
from crwn_avalanche._utils.memory import check_memory
from crwn_avalanche._utils.registry import register
from crwn_avalanche.models.closed_form.base import ClosedFormOptions
from crwn_avalanche.models.closed_form.regression import RidgeModel
from crwn_avalanche.models.closed_form.summed import SAMPLE_SIZE


@register("model")
class RanPAC(RidgeModel):
    """Ridge regression on ``relu(fW)``, where ``W`` is standard normal.

    Args:
        units: The columns of ``W``.
        ridge: A number, or ``auto``: the one with the least leave-one-out loss on a sample of all tasks so far,
            rounded down to a power of ten. The paper chooses that power on the latest task alone.
    """

    float32 = True
    rounds_ridge_down = (
        True  # on validation data, the square loss wants a larger ridge than the accuracy does
    )
    weight: Tensor

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        units: int = 10_000,
        ridge: float | str = "auto",
        sample_size: int = SAMPLE_SIZE,
        seed: int = 0,
        **options: Unpack[ClosedFormOptions],
    ) -> None:
        super().__init__(input_shape, num_classes, ridge=ridge, sample_size=sample_size, seed=seed, **options)
        check_int("units", units, 2)
        check_memory(f"the Gram matrix of {units:,} units", 4 * 8 * units**2 + 4 * units * self.size)
        self.register_buffer("weight", torch.randn(self.size, units, generator=self.generator("projection")))
        self.size = units
        self._start(readout=torch.zeros(num_classes, units))

    def vectors(self, features: Tensor) -> Tensor:
        return (super().vectors(features) @ self.weight).relu_()
