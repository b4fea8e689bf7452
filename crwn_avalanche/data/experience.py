"""The training examples of one experience, as a method gets them."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from crwn_avalanche._utils.devices import moved
from crwn_avalanche.data.batches import Batches, ChainedTasks, Order
from crwn_avalanche.data.tasks import TaskData


@dataclasses.dataclass(frozen=True)
class ExperienceData:
    """The training examples of one experience, whichever framework brings them.

    Attributes:
        targets: The class of each example, ``(n,)`` on the CPU.
        device: Where the batches are put.
        load: Makes a loader from the rows that are wanted, a batch size and a seed.
    """

    targets: Tensor
    device: torch.device
    load: Callable[[Tensor, int, int | None], Any]

    @classmethod
    def of(cls, task: TaskData, device: torch.device) -> "ExperienceData":
        def load(rows: Tensor, size: int, seed: int | None) -> Batches:
            return Batches(ChainedTasks([task], rows), 0, Order(len(rows), size, seed))

        return cls(task.targets, device, load)

    @property
    def classes(self) -> list[int]:
        return self.targets.unique().tolist()

    def batches(self, size: int = 64, seed: int | None = None) -> "Pairs":
        """Return batches ``(x, y)``: in order and as for a test, or with a ``seed`` shuffled and augmented."""
        return Pairs(self.load(torch.arange(len(self.targets)), size, seed), self.device)

    def only(self, rows: Tensor) -> "ExperienceData":
        """Return the examples at these indices, or under this mask."""
        chosen = torch.arange(len(self.targets))[rows]
        return ExperienceData(
            self.targets[rows], self.device, lambda some, *how: self.load(chosen[some], *how)
        )

    def at_most(self, count: int) -> "ExperienceData":
        """Return up to ``count`` evenly spaced examples of each class."""
        by_class = ((self.targets == label).nonzero()[:, 0] for label in self.classes)
        spaced = (rows[torch.linspace(0, len(rows) - 1, min(count, len(rows))).long()] for rows in by_class)
        return self.only(torch.cat(list(spaced)))


@dataclasses.dataclass(frozen=True)
class Pairs:
    """A loader's inputs and labels on a device. Each iteration is one epoch."""

    loader: Any
    device: torch.device

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for batch in self.loader:
            yield moved(batch[0], self.device), moved(batch[1], self.device).long()
