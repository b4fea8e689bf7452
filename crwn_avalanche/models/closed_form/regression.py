"""Closed-form models whose read-out is a ridge regression."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError, check_number
from crwn_avalanche.models.closed_form.algebra.ridge import search, solve
from crwn_avalanche.models.closed_form.algebra.sums import SummedExamples
from crwn_avalanche.models.closed_form.summed import SummedModel


class RidgeModel(SummedModel):
    """Regresses one-hot labels on the model's vectors.

    Args:
        ridge: The penalty, or ``auto`` for the one with the least leave-one-out loss on the sample.
    """

    knee = 0.1  # chosen on validation data
    rounds_ridge_down = False

    def __init__(
        self, input_shape: Sequence[int] | int, num_classes: int, *, ridge: float | str, **options: Any
    ) -> None:
        super().__init__(input_shape, num_classes, **options)
        if ridge != "auto":
            check_number("ridge, unless it is auto,", ridge)
        elif not self.sample.size:
            raise CRWNError(
                "ridge: auto is chosen on the sample, so with sample_size 0 give the ridge a number"
            )
        self.ridge = ridge

    def read(self, vectors: Tensor, readout: dict[str, Tensor]) -> Tensor:
        return vectors @ readout["readout"].T

    def solve(self, examples: SummedExamples) -> tuple[dict[str, Tensor], Tensor]:
        readout, scores = self._regress(examples)
        return {"readout": readout}, scores

    def _regress(self, examples: SummedExamples) -> tuple[Tensor, Tensor]:
        """Return the read-out, and the leave-one-out scores of ``examples``."""
        chosen = self.catalog.ridge
        if not isinstance(self.ridge, str):
            solution = solve(self.sums, self.ridge, examples, float32=self.float32)
        elif chosen and not self.sample.represents(self.counts):
            solution = solve(self.sums, chosen, examples, float32=self.float32)
        else:
            solution = search(
                self.sums, examples, chosen, round_down=self.rounds_ridge_down, float32=self.float32
            )
            self.catalog.ridge = solution.ridge
        return solution.readout, solution.scores
