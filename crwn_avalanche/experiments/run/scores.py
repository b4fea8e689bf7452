"""Evaluate only those tasks whose score may have changed.

The paper's run would otherwise evaluate 666 times and not 71, which takes about as long as its training.
"""

import collections
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from crwn_avalanche._utils.digests import tensors_digest
from crwn_avalanche._utils.text import percent
from crwn_avalanche.avalanche.benchmarks.loading import task_labels_in
from crwn_avalanche.avalanche.datasets import is_fixed
from crwn_avalanche.avalanche.strategies.base import ContinualStrategy
from crwn_avalanche.avalanche.strategies.hardware import gather
from crwn_avalanche.avalanche.strategies.metrics import Score, TaskMetrics
from crwn_avalanche.avalanche.strategies.shortcuts import answers_by_label
from crwn_avalanche.models.tasks import task_of_key


@dataclasses.dataclass
class _Known:
    """A score, a digest of all that decided it, and the rows of the accuracy matrix that it was copied to."""

    score: Score
    basis: str
    rows: list[int] = dataclasses.field(default_factory=list)


class Scores:
    """Evaluates experiences of one stream for a strategy whose one metric is ``metrics``.

    A score is used again while its examples are fixed and the shared tensors, the task's own and its entry in
    the catalog have the same digest. Nothing is taken on trust from ``independent_tasks``.

    Attributes:
        reusing: Whether the latest evaluation used any score again.
    """

    def __init__(self, strategy: ContinualStrategy, metrics: TaskMetrics, stream: Any) -> None:
        self._strategy, self._metrics, self._stream = strategy, metrics, stream
        self._known: dict[int, _Known] = {}
        self._labels: dict[int, list[int] | None] = {}  # by position; None if its examples may vary
        self.reusing = False

    def evaluate(self, positions: range, remember: bool) -> int:
        """Fill the matrix's latest row at these positions. Returns how many of them had to be evaluated."""
        bases = self._bases(positions) if remember else {}
        same = self._unchanged(bases)
        self._metrics._reuse({position: known.score for position, known in same.items()})
        fresh = [position for position in positions if position not in same]
        scores = self._evaluate(fresh)
        for known in same.values():
            known.rows.append(self._metrics.learned)
        for position in bases.keys() & scores.keys():
            self._known[position] = _Known(scores[position], bases[position])
        self.reusing = bool(same)
        return len(fresh)

    def evaluate_afresh(self, positions: range) -> list[str]:
        """Evaluate them all, and take back the copies of any score that proves wrong. Returns a phrase for each."""
        same = self._unchanged(self._bases([p for p, known in self._known.items() if known.rows]))
        scores, faults = self._evaluate(positions), []
        for position, known in same.items():
            if (now := scores[position].accuracy) != known.score.accuracy:
                faults.append(
                    f"task {position} scored {percent(known.score.accuracy)}% and now {percent(now)}%"
                )
                for row in known.rows:
                    del self._metrics.accuracy[row][position]
        return faults

    def _evaluate(self, positions: Sequence[int]) -> dict[int, Score]:
        whole = not positions or positions[-1] - positions[0] < len(positions)
        first = positions[0] if positions else 0
        self._strategy.eval(self._stream[slice(first, first + len(positions)) if whole else positions])
        return self._metrics._scores

    def _unchanged(self, bases: dict[int, str]) -> dict[int, _Known]:
        """Return the scores that still hold on every process. They share each evaluation, so all must agree."""
        same = {p for p, basis in bases.items() if p in self._known and self._known[p].basis == basis}
        return {p: self._known[p] for p in sorted(same.intersection(*gather(self._strategy.fabric, same)))}

    def _bases(self, positions: Sequence[int]) -> dict[int, str]:
        """Return a digest of all that decides the score, for each position where that is known."""
        model = self._strategy.model
        if not (positions and model.needs_task_labels and answers_by_label(self._strategy)):
            return {}
        tensors: dict[int | None, dict[str, Tensor]] = collections.defaultdict(dict)
        for key, tensor in model.state_dict().items():
            tensors[task_of_key(key)][key] = tensor.detach()
        shared = tensors_digest(tensors[None], [model.catalog.common, model.awaits_filters])

        def digest(label: int) -> str:
            return tensors_digest(tensors[label], [vars(model.catalog[label]), model.has_task(label)])

        return {
            position: json.dumps([shared, *map(digest, labels)])
            for position in positions
            if (labels := self._labels_at(position))
        }

    def _labels_at(self, position: int) -> list[int] | None:
        if position not in self._labels:
            experience = self._stream[position]
            self._labels[position] = (
                task_labels_in(experience) if is_fixed(experience.dataset.eval()) else None
            )
        return self._labels[position]
