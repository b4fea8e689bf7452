"""The accuracy matrix and what follows from it, as an Avalanche metric."""

import math
import statistics
from collections.abc import Iterable
from typing import Any

from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue
from avalanche.training.templates import SupervisedTemplate


class TaskMetrics(PluginMetric[dict[str, Any]]):
    """Curves over tasks under tags that never change, for the ``EvaluationPlugin`` of any strategy.

    It emits ``accuracy/mean``, ``accuracy/task_000``, ..., ``forgetting``, ``loss/train`` and ``loss/eval``,
    with the number of tasks learned as the step. What was not measured is not emitted, and is None in
    ``result``. Evaluation in the middle of a task is ignored. Experiences may come in any order, and again.

    Args:
        stream: The name of the stream whose evaluations count.
    """

    def __init__(self, stream: str = "test") -> None:
        super().__init__()
        self.stream = stream
        self.reset()

    def reset(self) -> None:
        self.order: list[int] = []  # the position in its stream of each experience that was learned
        self.accuracy: dict[int, dict[int, float]] = {}  # by tasks learned, then by task
        self.sizes: dict[int, int] = {}  # the examples that each task is tested on
        self._training = False
        self._losses: dict[int, float] = {}
        self._sums: list[Any] = [0, 0, 0]

    def state_dict(self) -> dict[str, Any]:
        return {"order": self.order, "accuracy": self.accuracy, "sizes": self.sizes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reset()
        self.__dict__.update(state)

    @property
    def learned(self) -> int:
        return len(self.order)

    def result(self) -> dict[str, Any]:
        """Forgetting is a task's accuracy right after it was learned less its last, averaged over all
        tasks but the last. Forward transfer is its accuracy just before it was learned less that of the
        untrained model, averaged over all tasks but the first. The final accuracy, and the
        incremental one that is averaged over the steps, weigh every test example alike."""
        width = 1 + max([-1, *self.order, *map(max, self.accuracy.values())])
        matrix = [[self._at(i + 1, j) for j in range(width)] for i in range(self.learned)]
        pooled = [self._pooled(step) for step in range(1, self.learned + 1)]
        return {
            **self._means(),
            "final_accuracy": pooled[-1] if pooled else None,
            "average_incremental_accuracy": _mean(pooled),
            "accuracy_matrix": matrix,
        }

    def _pooled(self, step: int) -> float | None:
        """The accuracy over all test examples of the tasks that had been learned by then."""
        tasks, scores = set(self.order[:step]), self.accuracy.get(step, {})
        if not tasks <= scores.keys() & self.sizes.keys():
            return None
        return math.fsum(scores[task] * self.sizes[task] for task in tasks) / sum(
            self.sizes[task] for task in tasks
        )

    def _means(self) -> dict[str, float | None]:
        n, latest = self.learned, {task: step for step, task in enumerate(self.order, 1)}
        forgetting = _mean(self._gain(task, n, step) for task, step in latest.items() if step < n)
        return {
            "mean_accuracy": _mean(self._at(n, task) for task in latest),
            "learning_accuracy": _mean(self._at(step, task) for task, step in latest.items()),
            "forgetting": forgetting,
            "backward_transfer": None if forgetting is None else 0.0 - forgetting,
            "forward_transfer": _mean(self._gain(task, 0, self.order.index(task)) for task in [*latest][1:]),
        }

    def before_training_exp(self, strategy: SupervisedTemplate) -> None:
        self._training = True
        self._train_sums: list[Any] = [0, 0]

    def before_training_epoch(self, strategy: SupervisedTemplate) -> None:
        self._new_epoch = True

    def after_training_iteration(self, strategy: SupervisedTemplate) -> None:
        loss, count = (0, 0) if self._new_epoch else self._train_sums
        size, self._new_epoch = len(strategy.mb_y), False
        self._train_sums = [loss + strategy.loss.detach() * size, count + size]

    def after_training_exp(self, strategy: SupervisedTemplate) -> list[MetricValue]:
        self._training = False
        # Joint training brings several at once.
        positions = getattr(strategy.experience, "positions", [strategy.experience.current_experience])
        self.order += [task for task in positions if task not in self.order] or positions[-1:]
        (loss, count), self._train_sums, self._new_epoch = self._train_sums, [0, 0], True
        return self._values({"loss/train": float(loss) / count if count else None})

    def before_eval(self, strategy: SupervisedTemplate) -> None:
        self._losses = {}

    def before_eval_exp(self, strategy: SupervisedTemplate) -> None:
        self._sums = [0, 0, 0]

    def after_eval_iteration(self, strategy: SupervisedTemplate) -> None:
        size = len(strategy.mb_y)
        batch = (strategy.mb_output.argmax(1) == strategy.mb_y).sum(), strategy.loss * size, size
        self._sums = [old + new for old, new in zip(self._sums, batch, strict=True)]

    def after_eval_exp(self, strategy: SupervisedTemplate) -> list[MetricValue]:
        (correct, loss, count), self._sums = self._sums, [0, 0, 0]
        if self._training or strategy.experience.origin_stream.name != self.stream:
            return []
        task = strategy.experience.current_experience
        accuracy = self.accuracy.setdefault(self.learned, {})[task] = int(correct) / count
        self._losses[task], self.sizes[task] = float(loss) / count, count
        return self._values({f"accuracy/task_{task:03}": accuracy})

    def after_eval(self, strategy: SupervisedTemplate) -> list[MetricValue]:
        losses, self._losses = self._losses, {}
        if not losses:
            return []
        result = self._means()
        loss = _mean(losses.get(task) for task in set(self.order))
        return self._values(
            {"accuracy/mean": result["mean_accuracy"], "forgetting": result["forgetting"], "loss/eval": loss}
        )

    def __str__(self) -> str:
        return "TaskMetrics"

    def _at(self, learned: int, task: int) -> float | None:
        return self.accuracy.get(learned, {}).get(task)

    def _gain(self, task: int, start: int, end: int) -> float | None:
        first, second = self._at(start, task), self._at(end, task)
        return None if first is None or second is None else second - first

    def _values(self, values: dict[str, float | None]) -> list[MetricValue]:
        return [
            MetricValue(self, tag, value, self.learned) for tag, value in values.items() if value is not None
        ]


def _mean(values: Iterable[float | None]) -> float | None:
    """None unless every value was measured: a mean over some tasks would pass for one over all."""
    listed = list(values)
    measured = [value for value in listed if value is not None]
    return statistics.fmean(measured) if listed and len(measured) == len(listed) else None
