"""The accuracy matrix, and the measures of continual learning that follow from it."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any


@dataclasses.dataclass
class Peaks:
    """Each task's best accuracy in the first ``steps`` steps of a stream."""

    best: dict[int, float] = dataclasses.field(default_factory=dict)
    steps: int = 0


@dataclasses.dataclass
class AccuracyMatrix:
    """Each task's accuracy after each step of a stream. A measure is None unless all that it needs was measured.

    Attributes:
        order: The task that each step learned. A task may come again.
        rows: Accuracies by the number of steps done, then by task. Row 0 is the untrained model's.
        sizes: The number of test examples of each task.
        overall: By step, the accuracy on all examples so far, for tasks that share test examples.
        peaks: Kept from step to step, so that the curves of a long stream do not take cubic time.
    """

    order: list[int] = dataclasses.field(default_factory=list)
    rows: dict[int, dict[int, float]] = dataclasses.field(default_factory=dict)
    sizes: dict[int, int] = dataclasses.field(default_factory=dict)
    overall: dict[int, float] = dataclasses.field(default_factory=dict)
    peaks: Peaks = dataclasses.field(default_factory=Peaks)

    @classmethod
    def from_lists(cls, matrix: Sequence[Sequence[float | None]], sizes: Sequence[int]) -> "AccuracyMatrix":
        """Build it from a list for each step of a stream whose tasks came once, in their order."""
        rows = ({task: value for task, value in enumerate(row) if value is not None} for row in matrix)
        return cls([*range(len(matrix))], dict(enumerate(rows, 1)), dict(enumerate(sizes)))

    @property
    def steps(self) -> int:
        return len(self.order)

    def measures(self) -> dict[str, Any]:
        """Return every measure under its key in ``results.json``."""
        self.peaks = Peaks()  # a run may take back scores of earlier steps
        latest, forgetting = self._latest(), self.forgetting()
        seen = [self.seen_accuracy(step) for step in range(1, self.steps + 1)]
        return {
            "final_accuracy": seen[-1] if seen else None,
            "average_incremental_accuracy": mean_of_all(seen),
            "mean_accuracy": self.mean_accuracy(),
            "learning_accuracy": mean_of_all(self._at(step, task) for task, step in latest.items()),
            "max_forgetting": self.max_forgetting(),
            "forgetting": forgetting,
            "backward_transfer": None if forgetting is None else 0.0 - forgetting,
            "forward_transfer": mean_of_all(
                self._gain(task, 0, self.order.index(task)) for task in [*latest][1:]
            ),
            "seen_accuracy": seen,
            "accuracy_matrix": self.as_lists(),
        }

    def curves(self) -> dict[str, float | None]:
        """Return the latest point of each curve, under its tag for loggers."""
        return {
            "accuracy/seen": self.seen_accuracy(self.steps),
            "accuracy/mean": self.mean_accuracy(),
            "max_forgetting": self.max_forgetting(),
            "forgetting": self.forgetting(),
        }

    def as_lists(self) -> list[list[float | None]]:
        """Return a list for each step, with a place for each task."""
        width = 1 + max([-1, *self.order, *(max(row, default=-1) for row in self.rows.values())])
        return [[*map(self.rows.get(step, {}).get, range(width))] for step in range(1, self.steps + 1)]

    def seen_accuracy(self, step: int) -> float | None:
        """Return the accuracy over all test examples of the tasks that had been learned by this step."""
        if step in self.overall:
            return self.overall[step]
        tasks, row = set(self.order[:step]), self.rows.get(step, {})
        if not (tasks and tasks <= row.keys() and tasks <= self.sizes.keys()):
            return None
        right = math.fsum(row[task] * self.sizes[task] for task in tasks)
        return right / sum(self.sizes[task] for task in tasks)

    def mean_accuracy(self) -> float | None:
        """Return the mean of the learned tasks' last accuracies, whatever their sizes."""
        return mean_of_all(self._at(self.steps, task) for task in dict.fromkeys(self.order))

    def forgetting(self) -> float | None:
        """Return the mean fall of the earlier tasks since each was learned, as Avalanche defines it."""
        now = self.steps
        return mean_of_all(self._gain(task, now, step) for task, step in self._latest().items() if step < now)

    def max_forgetting(self) -> float | None:
        """Return the mean fall of the earlier tasks from their best earlier accuracy (Chaudhry et al., 2018)."""
        peaks = self.peaks
        while peaks.steps < self.steps - 1:
            step = peaks.steps + 1
            tasks, row = set(self.order[:step]), self.rows.get(step, {})
            if not tasks <= row.keys():
                return None
            peaks.best |= {task: max(row[task], peaks.best.get(task, 0.0)) for task in tasks}
            peaks.steps = step
        last = {task: self._at(self.steps, task) for task in peaks.best if task != self.order[-1]}
        return mean_of_all(None if now is None else peaks.best[task] - now for task, now in last.items())

    def _latest(self) -> dict[int, int]:
        """Return the last step that learned each task."""
        return dict(zip(self.order, itertools.count(1)))

    def _at(self, step: int, task: int) -> float | None:
        return self.rows.get(step, {}).get(task)

    def _gain(self, task: int, start: int, end: int) -> float | None:
        first, second = self._at(start, task), self._at(end, task)
        return None if first is None or second is None else second - first


def base_and_novel(accuracies: Sequence[float | None], sizes: Sequence[int]) -> dict[str, float | None]:
    """Return the accuracy on the first task, that on all examples of the others, and the harmonic mean of the two."""
    base, *later = accuracies
    rows = {len(later): {task: value for task, value in enumerate(later) if value is not None}}
    novel = AccuracyMatrix([*range(len(later))], rows, dict(enumerate(sizes[1:]))).seen_accuracy(len(later))
    harmonic = None if base is None or novel is None else float(statistics.harmonic_mean([base, novel]))
    return {"base_accuracy": base, "novel_accuracy": novel, "harmonic_accuracy": harmonic}


def mean_of_all(values: Iterable[float | None]) -> float | None:
    """Return the mean, or None if a value is missing: a mean over some tasks would pass for one over all."""
    measured = []
    for value in values:
        if value is None:
            return None
        measured.append(value)
    return statistics.fmean(measured) if measured else None
