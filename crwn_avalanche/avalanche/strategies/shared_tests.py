"""Scoring each task when the test stream's experiences do not pair off with the training stream's."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from crwn_avalanche.avalanche.benchmarks.loading import classes_by_task, task_labels_in
from crwn_avalanche.avalanche.streams import length_of

Tally = Counter[tuple[int, int, bool]]  # test examples by task label, class, and whether the answer was right


def tally(task_labels: Tensor | None, targets: Tensor, right: Tensor) -> Tally:
    labels = [0] * len(targets) if task_labels is None else task_labels.tolist()
    return Counter(zip(labels, targets.tolist(), right.tolist(), strict=True))


class SharedTests:
    """Tests a task on the examples of its classes, and of its task label if the test data has that.

    Attributes:
        learned: By position, the task labels and the classes of an experience; no classes stand for all.
        length: Of the training stream, unless that is lazy.
        pooled: By tasks learned, the accuracy on the examples of any of them.
    """

    def __init__(self) -> None:
        self.learned: dict[int, list[list[int]]] = {}
        self.length: int | None = None
        self.pooled: dict[int, float] = {}

    def learn(self, experience: Any, test_name: str) -> None:
        stream = experience.origin_stream
        self.length = length_of(stream)
        tests = getattr(getattr(stream, "benchmark", None), f"{test_name}_stream", None)
        if tests is not None and length_of(tests) == self.length:
            return
        by_task = classes_by_task(experience) if hasattr(experience.dataset, "targets") else {}
        scope = [task_labels_in(experience), sorted(set().union(*by_task.values()))]
        self.learned.update(
            dict.fromkeys(getattr(experience, "positions", [experience.current_experience]), scope)
        )

    def parts(self, test_stream: Any) -> int | None:
        """Return the length of the test stream, if its experiences do not pair off with the learned ones."""
        length = length_of(test_stream) if self.learned else None
        return length if length != self.length and (self.length or length == 1) else None

    def score(self, tasks: Iterable[int], counts: Tally) -> tuple[int, int]:
        """Return the right answers and the examples of these tasks, each counted once."""
        keys = set()
        for labels, classes in (self.learned[task] for task in tasks):
            of_classes = [key for key in counts if not classes or key[1] in classes]
            keys.update([key for key in of_classes if key[0] in labels] or of_classes)
        return sum(counts[key] for key in keys if key[2]), sum(counts[key] for key in keys)
