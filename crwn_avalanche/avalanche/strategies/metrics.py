"""An Avalanche metric that fills the accuracy matrix and logs its curves."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue
from avalanche.training.templates import SupervisedTemplate

from crwn_avalanche.avalanche.plugins import evaluation_follows, in_training
from crwn_avalanche.avalanche.strategies.shared_tests import SharedTests, Tally, tally
from crwn_avalanche.avalanche.streams import Piece, piece_of, whole_of
from crwn_avalanche.training.accuracy import AccuracyMatrix, Peaks, mean_of_all


@dataclasses.dataclass
class _Totals:
    """Running sums over the batches of one test experience. ``parts`` comes from ``SharedTests.parts``."""

    parts: int | None = None
    correct: Any = 0
    loss: Any = 0
    count: int = 0
    tally: Tally = dataclasses.field(default_factory=Tally)


@dataclasses.dataclass(frozen=True)
class Score:
    """The right answers, the examples and the summed loss of one test experience."""

    correct: int
    count: int
    loss: float

    @property
    def accuracy(self) -> float:
        return self.correct / self.count


class TaskMetrics(PluginMetric[dict[str, Any]]):
    """Keeps the accuracy matrix and logs its curves, in the ``EvaluationPlugin`` of any strategy.

    It emits ``accuracy/seen``, ``accuracy/mean``, ``accuracy/task_000``, ..., ``max_forgetting``, ``forgetting``,
    ``loss/train`` and ``loss/eval``, with the number of tasks learned as the step. What was not measured is not
    emitted, and is None in ``result``. Of the evaluations during a task, only one after its last step counts.
    Experiences may come in any order, again, and in pieces, and may share a test set.

    Args:
        stream: The name of the stream whose evaluations count.

    Examples:
        >>> from avalanche.training.plugins import EvaluationPlugin
        >>> tasks = crwn.DatasetTasks({"a": (torch.randn(40, 8), torch.arange(40) % 2)})
        >>> metrics = crwn.TaskMetrics()
        >>> evaluator = EvaluationPlugin(metrics, loggers=[])
        >>> strategy = crwn.CRWN(model=crwn.FlyNet(8, 2), train_steps=3, evaluator=evaluator)
        >>> _ = strategy.train(tasks.train_stream), strategy.eval(tasks.test_stream)
        >>> metrics.result()["accuracy_matrix"]
        [[...]]

    """

    def __init__(self, stream: str = "test") -> None:
        super().__init__()
        self.stream = stream
        self.reset()

    def reset(self) -> None:
        self.order: list[int] = []  # the position in its stream of each experience that was learned
        self.accuracy: dict[int, dict[int, float]] = {}  # by tasks learned, then by task
        self.sizes: dict[int, int] = {}  # the examples that each task is tested on
        self.unfinished: dict[str, list[Any]] = {}  # the pieces, examples, loss and its weight so far
        self._shared = SharedTests()
        self._peaks = Peaks()
        self._training = False
        self._losses: dict[int, float | None] = {}
        self._sums = _Totals()
        self._since_step: dict[int, _Totals] = {}  # evaluations during training, since the latest step
        self._tallies: dict[int, Tally] = {}
        # What the latest evaluation measured, unless tasks share its data.
        self._scores: dict[int, Score] = {}
        self._reused: dict[int, Score] = {}

    def _reuse(self, scores: dict[int, Score]) -> None:
        """Count these, by position, as part of the next evaluation."""
        self._reused = scores

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"order": self.order, "accuracy": self.accuracy, "sizes": self.sizes}
        state |= {"unfinished": self.unfinished} if self.unfinished else {}
        return state | ({"shared": vars(self._shared)} if self._shared.learned else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reset()
        self._shared.__dict__.update(state.get("shared", {}))
        self.__dict__.update({name: value for name, value in state.items() if name != "shared"})

    @property
    def learned(self) -> int:
        return len(self.order)

    @property
    def _matrix(self) -> AccuracyMatrix:
        return AccuracyMatrix(self.order, self.accuracy, self.sizes, self._shared.pooled, self._peaks)

    def result(self) -> dict[str, Any]:
        """Return the ``accuracy_matrix`` and its measures, under the keys that ``results.json`` has for them.

        ``final_accuracy``, and ``average_incremental_accuracy`` at each step, are over all test examples of the
        tasks so far. ``max_forgetting`` is a task's best earlier accuracy less its last, and ``forgetting`` starts
        from the accuracy right after the task was learned; both are means over all tasks but the last.
        """
        return self._matrix.measures()

    def before_training_exp(self, strategy: SupervisedTemplate) -> None:
        self._training = True
        self._train_sums: list[Any] = [0, 0]

    def before_training_epoch(self, strategy: SupervisedTemplate) -> None:
        self._new_epoch, self._since_step = True, {}

    def after_training_iteration(self, strategy: SupervisedTemplate) -> None:
        loss, count = (0, 0) if self._new_epoch else self._train_sums
        size, self._new_epoch, self._since_step = len(strategy.mb_y), False, {}
        self._train_sums = [loss + strategy.loss.detach() * size, count + size]

    def after_training_exp(self, strategy: SupervisedTemplate) -> list[MetricValue]:
        experience, (loss, count) = strategy.experience, self._train_sums
        self._training, self._train_sums, self._new_epoch, self._tallies = False, [0, 0], True, {}
        if (piece := piece_of(experience)) is None:
            # Joint training brings several at once.
            self._begin(experience, getattr(experience, "positions", [experience.current_experience]))
        else:
            loss, count = self._after_piece(piece, float(loss), count)
        values = self._values({"loss/train": float(loss) / count if count else None})
        latest, self._since_step = self._since_step, {}
        if not latest or evaluation_follows(strategy):
            return values
        values += [value for task, sums in latest.items() for value in self._record(task, sums)]
        return values + self.after_eval(strategy)

    def _begin(self, experience: Any, positions: list[int]) -> None:
        self.order += [task for task in positions if task not in self.order] or positions[-1:]
        if experience is not None:
            self._shared.learn(experience, self.stream)

    def _after_piece(self, piece: Piece, loss: float, count: int) -> tuple[float, int]:
        """Count an experience as learned from its first piece on, and return its loss after the last."""
        if piece.first or piece.key not in self.unfinished:
            self.unfinished[piece.key] = [0, 0, 0.0, 0]
            self._begin(piece.whole, piece.positions)
        self.order += [task for task in piece.positions if task not in self.order]
        self.accuracy.pop(self.learned, None)  # what was measured between two pieces no longer holds
        self._shared.pooled.pop(self.learned, None)
        pieces, examples, loss_before, count_before = self.unfinished.pop(piece.key)
        sums = loss_before + loss, count_before + count
        if piece.left(pieces, examples) == piece.size:
            return sums
        self.unfinished[piece.key] = [pieces + 1, examples + piece.size, *sums]
        return 0, 0

    def before_eval(self, strategy: SupervisedTemplate) -> list[MetricValue]:
        self._training = self._training and in_training(strategy)  # training may have ended in an error
        reused, self._reused, self._losses = self._reused, {}, {}
        values = [
            value
            for position, score in reused.items()
            for value in self._record(position, _Totals(None, score.correct, score.loss, score.count))
        ]
        self._scores = {}
        return values

    def before_eval_exp(self, strategy: SupervisedTemplate) -> None:
        if (piece := piece_of(strategy.experience)) is None or piece.first:
            self._sums = _Totals(self._shared.parts(whole_of(strategy.experience).origin_stream))

    def after_eval_iteration(self, strategy: SupervisedTemplate) -> None:
        sums, size = self._sums, len(strategy.mb_y)
        right = strategy.mb_output.argmax(1) == strategy.mb_y
        sums.correct, sums.loss = sums.correct + right.sum(), sums.loss + strategy.loss * size
        sums.count += size
        if sums.parts:
            sums.tally += tally(
                strategy.mb_task_id if len(strategy.mbatch) > 2 else None, strategy.mb_y, right
            )

    def after_eval_exp(self, strategy: SupervisedTemplate) -> list[MetricValue]:
        experience, whole = strategy.experience, whole_of(strategy.experience)
        if whole is not experience and self._sums.count != len(whole.dataset):
            return []  # more of its pieces are to come
        sums, self._sums = self._sums, _Totals()
        if self.stream not in (experience.origin_stream.name, whole.origin_stream.name):
            return []
        if self._training:
            self._since_step[whole.current_experience] = sums
            return []
        return self._record(whole.current_experience, sums)

    def _record(self, position: int, sums: _Totals) -> list[MetricValue]:
        scores = {position: (int(sums.correct), sums.count)}
        losses: dict[int, float | None] = {position: float(sums.loss) / sums.count}
        if sums.parts:
            scores = self._shared_scores(position, sums)
            losses = dict.fromkeys(scores, losses[position]) if sums.parts == 1 else dict.fromkeys(scores)
        else:
            self._scores[position] = Score(*scores[position], float(sums.loss))
        self._losses |= losses
        accuracies = {task: correct / count for task, (correct, count) in scores.items()}
        for task, accuracy in accuracies.items():
            self.accuracy.setdefault(self.learned, {})[task], self.sizes[task] = (
                accuracy,
                scores[task][1],
            )
        return self._values({f"accuracy/task_{task:03}": value for task, value in accuracies.items()})

    def _shared_scores(self, position: int, sums: _Totals) -> dict[int, tuple[int, int]]:
        """Return the right answers and the examples of each learned task, once all test data has been seen."""
        self._tallies[position] = sums.tally
        if len(self._tallies) != sums.parts:
            return {}
        counts, self._tallies = sum(self._tallies.values(), Tally()), {}
        correct, count = self._shared.score(self._shared.learned, counts)
        self._shared.pooled |= {self.learned: correct / count} if count else {}
        scores = {task: self._shared.score([task], counts) for task in self._shared.learned}
        return {task: score for task, score in scores.items() if score[1]}

    def after_eval(self, strategy: SupervisedTemplate) -> list[MetricValue]:
        losses, self._losses = self._losses, {}
        if not losses:
            return []
        loss = mean_of_all(losses.get(task) for task in set(self.order))
        return self._values({**self._matrix.curves(), "loss/eval": loss})

    def __str__(self) -> str:
        return "TaskMetrics"

    def _values(self, values: Mapping[str, float | None]) -> list[MetricValue]:
        return [
            MetricValue(self, tag, value, self.learned) for tag, value in values.items() if value is not None
        ]
