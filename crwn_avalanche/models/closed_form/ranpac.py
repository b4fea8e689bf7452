"""RanPAC (McDonnell et al., 2023), without its adapting of the backbone on the first task."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import Unpack

from crwn_avalanche._utils.errors import check_int, check_memory
from crwn_avalanche._utils.registry import register
from crwn_avalanche.models.closed_form import ridge as regression
from crwn_avalanche.models.closed_form.base import CALIBRATED_ON, SolvedModel
from crwn_avalanche.models.closed_form.sums import Portion, Sums, add_products
from crwn_avalanche.models.encoded import EncoderOptions

_RIDGES = torch.logspace(-8, 8, 17, dtype=torch.float64)
# The search works on products of examples, so it is cheap only while there are not too many.
_MOST_EXAMPLES = 5000


@register("model")
class RanPAC(SolvedModel):
    """Ridge regression on ``relu(fW)``, where ``W`` is standard normal.

    Args:
        units: The columns of ``W``.
        ridge: A number, or ``auto``: for each task, the power of ten from 1e-8 to 1e8 with which four fifths of
            that task best predict the rest.
    """

    rough_products = True
    knee = regression.KNEE
    weight: Tensor

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        units: int = 10_000,
        ridge: float | str = "auto",
        seed: int = 0,
        **options: Unpack[EncoderOptions],
    ) -> None:
        super().__init__(input_shape, num_classes, seed=seed, **options)
        check_int("units", units, 2)
        regression.check_ridge(ridge)
        check_memory(f"the Gram matrix of {units:,} units", 4 * 8 * units**2 + 4 * units * self.size)
        self.register_buffer("weight", torch.randn(self.size, units, generator=self.generator("projection")))
        self.size, self.ridge = units, ridge
        self._start(readout=torch.zeros(num_classes, units))

    def vectors(self, features: Tensor) -> Tensor:
        return (super().vectors(features) @ self.weight).relu_()

    def scores(self, vectors: Tensor, **read_out: Tensor) -> Tensor:
        return vectors @ read_out["readout"].T

    @torch.no_grad()
    def solve(self, sums: Sums, portion: Portion, choose: bool | None = None) -> float | None:
        ridge = self.catalog.ridge if isinstance(self.ridge, str) else self.ridge
        if ridge is None or (choose is not False and self.ridge == "auto" and portion.held.any()):
            ridge = self._choose(portion, len(sums.counts))
        rows, total = portion.held_rows(CALIBRATED_ON), sums.merge(self.sums)
        vectors = self.vectors_of(portion, rows)
        readout, scores = regression.solve(total, ridge, vectors, portion.labels[rows], rough=True)
        accuracy = self._adopt(total, {"readout": readout}, scores, portion.labels[rows])
        self.catalog.ridge = ridge
        return accuracy

    def _choose(self, portion: Portion, classes: int) -> float:
        """On the examples' products, a smaller system than the units' that the paper's code solves."""
        rows = torch.randperm(len(portion.labels), generator=self.generator("split"))[:_MOST_EXAMPLES]
        vectors, held = self.vectors_of(portion, rows), portion.held[rows]
        targets = F.one_hot(portion.labels[rows], classes).to(vectors.device, torch.float64)
        fitted = vectors[~held]
        across, among = (vectors[held] @ fitted.T).double(), fitted.new_zeros(len(fitted), len(fitted))
        add_products(among, fitted.T)
        # A ridge that is lost in the rounding of the products would leave the whole system singular.
        lost = int((1e-7 * float(among.diagonal().sum()) > _RIDGES).sum())

        def loss(ridge: float) -> float:
            factor = regression.Factor(among.to(torch.float64, copy=True), ridge)
            errors = across @ factor.solve(targets[~held]) - targets[held]
            return math.inf if factor.failed else float(errors.square().sum())

        return min(_RIDGES[min(lost, len(_RIDGES) - 1) :].tolist(), key=loss)
