"""Measure whether representations cluster by task and by class, from histograms of pairwise cosines."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche._utils.errors import NotApplicable, check_int
from crwn_avalanche._utils.seeding import generator
from crwn_avalanche.analysis import inspection
from crwn_avalanche.analysis.examples import by_task
from crwn_avalanche.models.abilities import Represents

_BINS = 4000
_BLOCK_NUMBERS = 2**22  # 16 MB of representations at a time
_BLOCK_ROWS = 512


@dataclasses.dataclass(frozen=True, eq=False)
class Similarity:
    """Histograms of the cosine similarities of pairs within groups and across groups.

    Attributes:
        intra: How many pairs within a group fall into each of 4,000 equal bins from -1 to 1, ``(4000,)``.
        inter: The same for pairs across groups.
        intra_mean: The mean cosine within a group, not rounded to bins.
        inter_mean: The same across groups.
        tasks: The labels of the tasks whose examples were paired.
    """

    intra: np.ndarray
    inter: np.ndarray
    intra_mean: float
    inter_mean: float
    tasks: list[int]

    @property
    def edges(self) -> np.ndarray:
        """The bins' limits, ``(4001,)``."""
        return np.linspace(-1, 1, len(self.intra) + 1)

    @property
    def separation(self) -> float:
        """The probability that an intra pair is more similar than an inter pair (the AUC). A tied bin counts half."""
        intra, inter = self.intra / self.intra.sum(), self.inter / self.inter.sum()
        return min(float(intra @ (inter.cumsum() - inter / 2)), 1.0)


@torch.no_grad()
def task_similarity(
    model: nn.Module,
    data: Any,
    *,
    tasks: Sequence[int] | None = None,
    examples: int = 100,
    shuffle_tasks: bool = False,
    seed: int = 0,
) -> Similarity:
    """Measure whether representations cluster by task or by class.

    Intra pairs share a task and differ in class; inter pairs share a class and differ in task.

    Args:
        model: One with a wide layer or a hash before its read-out, such as ``FlyNet`` or ``GSH``.
        data: A stream of experiences, a benchmark (its test data), or a dict from task labels to datasets.
        tasks: The labels of the tasks to use; by default all that are learned and in ``data``.
        examples: How many are drawn from each task. Every pair of them is counted.
        shuffle_tasks: The control: the same representations, dealt out to the tasks at random.
        seed: Decides which examples are drawn, and the shuffle.
    """
    sample = _Sample(model, data, tasks, examples, seed, least_tasks=2)
    task = sample.task
    if shuffle_tasks:
        task = task[torch.randperm(len(task), generator=generator(seed, "control"))]
    inter = sample.count(sample.target, task, "no two tasks have a class in common")
    intra = sample.count(task, sample.target, "no task has two classes")
    return Similarity(intra[0], inter[0], intra[1], inter[1], sample.labels)


@torch.no_grad()
def class_similarity(
    model: nn.Module, data: Any, *, tasks: Sequence[int] | None = None, examples: int = 100, seed: int = 0
) -> Similarity:
    """Measure whether representations cluster by class within each task.

    Intra pairs share a class, and inter pairs do not.

    Args:
        model: As for ``task_similarity``.
        data: A stream of experiences, a benchmark (its test data), or a dict from task labels to datasets.
        tasks: The labels of the tasks to use; by default all that are learned and in ``data``.
        examples: How many are drawn from each task.
        seed: Decides which examples are drawn.

    Examples:
        >>> model = crwn.FlyNet(8, 2)
        >>> model.add_task(0)
        >>> data = {0: [(torch.eye(8)[row % 2], row % 2) for row in range(6)]}
        >>> crwn.analysis.class_similarity(model, data).separation
        1.0
    """
    sample = _Sample(model, data, tasks, examples, seed, least_tasks=1)
    both = torch.stack([sample.task, sample.target]).unique(dim=1, return_inverse=True)[1]
    intra = sample.count(both, torch.arange(len(both)), "no class has two examples in one task")
    inter = sample.count(sample.task, sample.target, "no task has two classes")
    return Similarity(intra[0], inter[0], intra[1], inter[1], sample.labels)


class _Sample:
    """Encoded examples of some tasks. Their representations are many times wider, and are made a block at a time."""

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        tasks: Sequence[int] | None,
        count: int,
        seed: int,
        least_tasks: int,
    ) -> None:
        check_int("examples", count, 2)
        self.model = inspection.continual(model)
        inspection.require(self.model, Represents, "hashed representation to compare")
        examples = by_task(data, self.model)
        self.labels = inspection.chosen_tasks(self.model, tasks, examples)
        if len(self.labels) < least_tasks:
            raise NotApplicable("comparing tasks takes at least two")
        batches = [
            (self.model.encode(x.to(self.model.device)), y.cpu(), torch.full((len(y),), label))
            for label in self.labels
            for x, y in examples[label].draw(count, seed)
        ]
        self.features, self.target, self.task = (torch.cat(part) for part in zip(*batches, strict=True))
        self.width = inspection.represent(self.model, self.features[:1], self.labels[:1], [1]).shape[1]

    def count(self, same: Tensor, different: Tensor, if_none: str) -> tuple[np.ndarray, float]:
        """Return the histogram and mean of the cosines of all pairs that agree in one key and differ in another."""
        counts, total = torch.zeros(_BINS, dtype=torch.int64), 0.0
        size = min(max(_BLOCK_NUMBERS // self.width, 1), _BLOCK_ROWS)
        for key in same.unique():
            blocks = (same == key).nonzero()[:, 0].split(size)
            for number, rows in enumerate(blocks):
                left = self._directions(rows)
                for columns in blocks[number:]:
                    wanted = (different[rows, None] != different[columns]) & (rows[:, None] < columns)
                    right = left if columns is rows else self._directions(columns)
                    cosines = (left @ right.T).cpu()[wanted].double()
                    bins = ((cosines + 1) * (_BINS / 2)).long().clamp_(0, _BINS - 1)
                    counts += torch.bincount(bins, minlength=_BINS)
                    total += float(cosines.sum())
        if not np.isfinite(total):
            raise NotApplicable("the representations are not finite: training has diverged")
        if not counts.any():
            raise NotApplicable(f"there are no pairs to compare: among the examples drawn, {if_none}")
        return counts.numpy(), total / int(counts.sum())

    def _directions(self, rows: Tensor) -> Tensor:
        labels, sizes = self.task[rows].unique_consecutive(return_counts=True)
        features = self.features[rows.to(self.features.device)]
        represented = inspection.represent(self.model, features, labels.tolist(), sizes.tolist())
        return F.normalize(represented.float(), dim=1)
