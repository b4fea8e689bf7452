"""The state that the pieces of an online experience share: the optimiser's, the schedule, and the router's sums."""

import copy
import dataclasses
import math
from typing import Any

from torch import Tensor

from crwn_avalanche._utils.errors import NotApplicable
from crwn_avalanche._utils.seeding import derive_seed
from crwn_avalanche.avalanche.streams import Piece
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.routing.density import DensityFit

_ENDLESS = 2**62


def check_online(model: ContinualModel) -> None:
    if model.needs_boundaries:
        raise NotApplicable(
            f"{type(model).__name__} cannot learn online: it adapts its network to a whole task, so it must be told "
            "where that ends"
        )


@dataclasses.dataclass
class OnlineTask:
    """An experience of which some pieces have been learned.

    Attributes:
        seed: What the whole experience would be shuffled by.
        labels: The tasks that the pieces have trained.
        passed: The examples, counted once for each epoch over their piece.
        moments: By a parameter's name, the very dict in which the optimiser keeps its state.
        densities: By task label, what the router has seen.
    """

    seed: int
    labels: list[int] = dataclasses.field(default_factory=list)
    pieces: int = 0
    examples: int = 0
    passed: int = 0
    steps: int = 0
    is_first_task: bool = False
    moments: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    densities: dict[int, DensityFit] = dataclasses.field(default_factory=dict)

    def enter(self, piece: Piece, labels: list[int]) -> int:
        """Go on to the next piece. Returns its seed."""
        self.piece, self.left = piece, piece.left(self.pieces, self.examples)
        self.labels = sorted({*self.labels, *labels})
        self.length = _ENDLESS if self.left is None else self.examples + self.left
        self.pieces, self.examples = self.pieces + 1, self.examples + piece.size
        return derive_seed(self.seed, "piece", self.pieces)

    @property
    def ends(self) -> bool:
        return self.left == self.piece.size

    @property
    def ends_epoch(self) -> bool:
        """Whether the latest pass over a piece has made the passes add up to one more over the experience."""
        return self.passed % self.length < self.piece.size

    def plan(self, budget: int | None, epochs: int, batches: int) -> tuple[int, int]:
        """Return the steps of this piece, and those of all pieces, over which the schedule runs.

        A budget in steps is shared out by size, but no piece is passed over for want of a step.
        """
        size = self.piece.size
        if self.left is None:
            return batches if budget else epochs * batches, _ENDLESS
        if not budget:
            return epochs * batches, self.steps + epochs * math.ceil(batches * self.left / size)
        steps_left = max(budget - self.steps, math.ceil(self.left / size))
        return max(steps_left * size // self.left, 1), self.steps + steps_left

    def copy(self) -> "OnlineTask":
        """Return a copy to go back to if a piece is refused. The router sees a piece only once it has been learned."""
        other = copy.copy(self)
        other.moments = {
            name: {key: value.clone() if isinstance(value, Tensor) else value for key, value in state.items()}
            for name, state in self.moments.items()
        }
        return other

    def to_plain(self) -> dict[str, Any]:
        plain = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {**plain, "densities": {label: fit.to_plain() for label, fit in self.densities.items()}}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "OnlineTask":
        densities = {label: DensityFit.from_plain(fit) for label, fit in plain["densities"].items()}
        return cls(**{**plain, "densities": densities})
