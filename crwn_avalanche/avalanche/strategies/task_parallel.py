"""Task-parallel training, in which each rank learns another task.

Asked for one experience, the ranks also learn the next ones of its stream, and keep the results aside.
Each is handed to the model, the metrics and the loggers when its own turn comes, so the user's loop sees
what it would see on one device. A result is dropped if the settings have changed by then.
"""

import contextlib
import copy
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from avalanche.evaluation.metric_results import MetricValue
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.plugins.clock import Clock
from avalanche.training.templates.base_sgd import PeriodicEval
from lightning.fabric import Fabric
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError, check_choice, warn
from crwn_avalanche.avalanche.internals import loss_function, periodic_streams, set_periodic_streams
from crwn_avalanche.avalanche.plugins import is_observer, publish, spans_tasks
from crwn_avalanche.avalanche.strategies.hardware import gather
from crwn_avalanche.avalanche.strategies.metrics import TaskMetrics
from crwn_avalanche.avalanche.streams import is_piece
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.phases import finish_training


def choose_mode(wanted: str, model: ContinualModel, plugins: Sequence[Any], fabric: Fabric) -> str:
    """Choose how the processes share the work: ``single``, ``task`` or ``data``."""
    check_choice("parallel", wanted, ("auto", "task", "data"))
    wrong = [f"{type(p).__name__} carries state from task to task" for p in plugins if spans_tasks(p)]
    if not model.independent_tasks:
        wrong.insert(0, f"the tasks of {type(model).__name__} share trained weights")
    if wanted == "task" and wrong:
        raise CRWNError(f"parallel='task' would give wrong results, because {wrong[0]}: use parallel='data'")
    if fabric.world_size == 1:
        return "single"
    doubts = [
        f"{type(p).__name__} may need to see every task (if it does not, set parallel='task')"
        for p in plugins
        if spans_tasks(p) is None
    ]
    if wanted != "auto":
        mode, reason = wanted, "that was asked for"
    else:
        mode, reason = (
            ("data", (wrong + doubts)[0]) if wrong or doubts else ("task", "the tasks are independent")
        )
    if fabric.is_global_zero:
        logging.getLogger("lightning.fabric").info(
            f"{mode}-parallel on {fabric.world_size} processes: {reason}"
        )
    return mode


@dataclasses.dataclass
class _Learned:
    tensors: dict[str, Tensor]
    values: list[tuple[int | None, str, Any, int]]  # the metric's position, and name, value and step
    clock: Clock


class TaskParallel:
    """Learns the experiences of one ``ContinualStrategy`` in rounds, each rank another."""

    def __init__(self, strategy: Any) -> None:
        self.strategy = strategy
        self._ahead: dict[tuple, _Learned | None] = {}
        self._stream: Any = None

    def learn(self, experience: Any, kwargs: dict[str, Any]) -> None:
        strategy = self.strategy
        key, learned = self._key(experience, kwargs), None
        if is_piece(experience):
            warn(
                "The pieces of an online stream follow one another, so every process learns them all. To share "
                "their batches, set parallel='data'."
            )
        elif self._evaluates_other_tasks(experience):
            warn(
                "eval_streams hold other tasks than the one in training, so tasks cannot be learned side by "
                "side. For the speed-up, train one experience a call, with only its own in eval_streams."
            )
        else:
            known = any(map(strategy.model.has_task, strategy.labels_of(experience)))
            if key not in self._ahead or known or experience.origin_stream is not self._stream:
                self._learn_round(experience, kwargs)
            learned = self._ahead.pop(key)
        if learned is None:  # also after bad input, whose error every rank then meets for itself
            with strategy.working_alone():
                strategy.train_experience(experience, **kwargs)
        else:
            self._commit(experience, learned)

    def _evaluates_other_tasks(self, experience: Any) -> bool:
        watched = [other for stream in periodic_streams(self.strategy) for other in stream]
        elsewhere = any(other.current_experience != experience.current_experience for other in watched)
        return self.strategy.eval_every >= 0 and elsewhere

    def _key(self, experience: Any, kwargs: dict[str, Any]) -> tuple:
        s = self.strategy
        groups = [{k: v for k, v in group.items() if k != "params"} for group in s.optimizer.param_groups]
        budget = s.train_steps or -s.train_epochs
        watched = [id(stream[0].origin_stream) for stream in periodic_streams(s)] if s.eval_every >= 0 else []
        parts = [*map(id, (s.optimizer, loss_function(s), *s.plugins)), *watched]
        settings = repr((s.recipe, s.seed, s.train_mb_size, budget, groups, kwargs, parts))
        return experience.current_experience, len(experience.dataset), settings

    def _learn_round(self, experience: Any, kwargs: dict[str, Any]) -> None:
        strategy, fabric = self.strategy, self.strategy.fabric
        jobs = [(experience, periodic_streams(strategy))]
        taken = {*strategy.model.task_labels, *strategy.labels_of(experience)}
        while len(jobs) < fabric.world_size:
            position = experience.current_experience + len(jobs)
            watched = periodic_streams(strategy) if strategy.eval_every >= 0 else []
            upcoming, *own = (_at(e.origin_stream, position) for e in [experience, *(s[0] for s in watched)])
            if upcoming is None or None in own or taken & set(strategy.labels_of(upcoming)):
                break
            taken.update(strategy.labels_of(upcoming))
            jobs.append((upcoming, [[other] for other in own]))
        keys = [self._key(job, kwargs) for job, _ in jobs]
        mine = None
        if fabric.global_rank < len(jobs):
            with contextlib.suppress(CRWNError):
                job, eval_streams = jobs[fabric.global_rank]
                mine = self._learn_aside(job, eval_streams, fabric.global_rank, kwargs)
        self._stream = experience.origin_stream
        self._ahead = dict(zip(keys, gather(fabric, mine), strict=False))

    def _learn_aside(
        self, experience: Any, eval_streams: list, ahead: int, kwargs: dict[str, Any]
    ) -> _Learned:
        """Learn with copies of the metrics and a clock at zero, and leave the strategy as it was."""
        strategy, model = self.strategy, self.strategy.model
        labels = strategy.labels_of(experience)
        new = [label for label in labels if not model.has_task(label)]
        clock, recorder = Clock(), _Recorder()
        clock.train_exp_counter = strategy.clock.train_exp_counter + ahead
        metrics = copy.deepcopy(strategy.evaluator.metrics)
        plugins = [plugin for plugin in strategy.plugins if not is_observer(plugin)]
        with self._using(metrics, [recorder], clock, plugins, ahead > 0), self._watching(eval_streams):
            self._evaluate(kwargs)  # gives EarlyStopping the value that it starts from
            recorder.values.clear()
            clock.total_iterations = 0
            strategy.train_experience(experience, **kwargs)
        tensors = {key: value.cpu() for label in labels for key, value in model.task_state(label).items()}
        for label in new:
            model.remove_task(label)
        places = {id(metric): i for i, metric in enumerate(metrics)}
        values = [(places.get(id(v.origin)), v.name, v.value, v.x_plot) for v in recorder.values]
        return _Learned(tensors, values, clock)

    def _commit(self, experience: Any, learned: _Learned) -> None:
        strategy, evaluator, clock = self.strategy, self.strategy.evaluator, self.strategy.clock
        strategy.enter_experience(experience)
        strategy.model.load_state_dict(learned.tensors, strict=False)
        finish_training(strategy.model, [])
        # Metrics such as forgetting must hear which task was learned, but have nothing new to say.
        # Only TaskMetrics has, since its copy on the other rank did not know of the tasks before this one.
        with self._using(evaluator.metrics, [recorder := _Recorder()], Clock(), [evaluator]):
            strategy.evaluator.before_training_exp(strategy)
            self._evaluate({})
            strategy.evaluator.after_training_exp(strategy)
        values = []
        for place, name, value, step in learned.values:
            origin = None if place is None else evaluator.metrics[place]
            if not isinstance(origin, TaskMetrics):
                values.append(MetricValue(origin, name, value, step + clock.train_iterations))
            elif name == "loss/train":
                values.append(MetricValue(origin, name, value, origin.learned))
        publish(evaluator, values + [v for v in recorder.values if isinstance(v.origin, TaskMetrics)])
        totals = {name: vars(clock)[name] + vars(learned.clock)[name] for name in _RUNNING}
        clock.__dict__.update(vars(learned.clock), **totals, train_exp_counter=clock.train_exp_counter)
        for plugin in filter(is_observer, strategy.plugins):
            plugin.after_training_exp(strategy)
        clock.train_exp_counter += 1

    def _evaluate(self, kwargs: dict[str, Any]) -> None:
        PeriodicEval(self.strategy.eval_every).before_training(self.strategy, **kwargs)

    @contextlib.contextmanager
    def _using(
        self, metrics: list, loggers: list, clock: Clock, plugins: list, ahead: bool | None = None
    ) -> Iterator[None]:
        strategy = self.strategy
        evaluator = EvaluationPlugin(metrics, loggers=loggers, collect_all=False)
        swaps = {id(strategy.evaluator): evaluator, id(strategy.clock): clock}
        plugins = [swaps.get(id(plugin), plugin) for plugin in plugins]
        with strategy.working_alone(ahead, evaluator=evaluator, clock=clock, plugins=plugins):
            yield

    @contextlib.contextmanager
    def _watching(self, eval_streams: list) -> Iterator[None]:
        before = periodic_streams(self.strategy)
        set_periodic_streams(self.strategy, eval_streams)
        try:
            yield
        finally:
            set_periodic_streams(self.strategy, before)


_RUNNING = ("train_iterations", "total_iterations")


class _Recorder:
    def __init__(self) -> None:
        self.values: list[MetricValue] = []

    def log_metrics(self, values: list[MetricValue]) -> None:
        self.values += values


def _at(stream: Any, position: int) -> Any:
    """Return the experience at this position of the whole stream, if ``stream``, which may be a slice, holds it."""
    if not isinstance(stream, Sequence):
        return None
    positions = getattr(stream, "slice_ids", None) or range(len(stream))
    return stream[positions.index(position)] if position in positions else None
