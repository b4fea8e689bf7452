"""Counting the confusion matrix of an evaluation."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from crwn_avalanche.avalanche.strategies.base import ContinualStrategy


class ConfusionCounter:
    """A plugin that counts the examples of an evaluation by their class and the answer."""

    observer = True

    def __init__(self) -> None:
        self._counts: Counter[tuple[int, int]] = Counter()

    def after_eval_iteration(self, strategy: ContinualStrategy, **kwargs: Any) -> None:
        self._counts.update(zip(strategy.mb_y.tolist(), strategy.mb_output.argmax(1).tolist(), strict=True))

    def result(self, names: list[str]) -> dict[str, Any]:
        """Return the counts as JSON values. An answer beyond the outputs' ``names`` goes by its number."""
        width = 1 + max(map(max, self._counts), default=-1)
        return {
            "classes": [*names, *map(str, range(len(names), width))],
            "counts": [[*cell, count] for cell, count in sorted(self._counts.items())],
        }


def accuracy_of(counts: Iterable[Sequence[int]], classes: Collection[int]) -> float | None:
    """Return the accuracy on the examples of these classes, from cells ``(true, predicted, count)``."""
    cells = [(true == predicted, count) for true, predicted, count in counts if true in classes]
    return sum(right * count for right, count in cells) / sum(count for _, count in cells) if cells else None
