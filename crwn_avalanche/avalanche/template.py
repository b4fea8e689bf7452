"""The hooks of each step, sent only to those who listen.

Avalanche's evaluator copies the experience for every hook, eight times a step, whether or not a metric uses
it. That costs a tenth of a CRWN step.
"""

from collections.abc import Callable, Sequence
from typing import Any

from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.templates import SupervisedTemplate
from avalanche.training.templates.base import _group_experiences_by_stream

from crwn_avalanche.avalanche.streams import is_piece

_EMPTY_HOOKS = ("BasePlugin.", "BaseSGDPlugin.", "SupervisedPlugin.", "PluginMetric.")


def listens(plugin: Any, event: str) -> bool:
    if type(plugin) is EvaluationPlugin:
        return any(listens(part, event) for part in (*plugin.metrics, *plugin.loggers))
    hook = getattr(plugin, event, None)
    return hook is not None and not getattr(hook, "__qualname__", "").startswith(_EMPTY_HOOKS)


def _hook(event: str) -> Callable[..., None]:
    def notify(self: "StepHooks", **kwargs: Any) -> None:
        if event not in self._listeners:
            self._listeners[event] = [plugin for plugin in self.plugins if listens(plugin, event)]
        for plugin in self._listeners[event]:
            if type(plugin) is EvaluationPlugin and event not in vars(plugin):
                self._tell_evaluator(plugin, event)
            else:
                getattr(plugin, event)(self, **kwargs)

    return notify


class StepHooks(SupervisedTemplate):
    """Who listens is looked up again at every epoch; between online pieces, only if others have joined."""

    experience: Any

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._listeners: dict[str, list[Any]] = {}
        self._audience: list[int] = []
        self._for_loggers: tuple[Any, Any] = None, None  # an experience, and its copy that hides nothing

    def _tell_evaluator(self, evaluator: EvaluationPlugin, event: str) -> None:
        """What Avalanche's evaluator does on a hook, with one copy of the experience for a whole epoch."""
        own, experience = vars(evaluator), self.experience  # its attributes are slow to look up
        if not own["_active"]:
            return
        if self._for_loggers[0] is not experience:
            self._for_loggers = experience, None if experience is None else experience.logging()
        self.experience = self._for_loggers[1]
        try:
            for metric in own["metrics"]:
                if (hook := getattr(metric, event, None)) and (result := hook(self)) is not None:
                    for value in result if isinstance(result, Sequence) else [result]:
                        evaluator.publish_metric_value(value)
            for logger in own["loggers"]:
                logger.log_metrics(own["_metric_values"])
                if hasattr(logger, event):
                    getattr(logger, event)(self, own["_metric_values"])
            own["_metric_values"] = []
        finally:
            self.experience = experience

    def _train_cleanup(self) -> None:
        super()._train_cleanup()
        self._for_loggers = None, None

    def _eval_cleanup(self) -> None:
        super()._eval_cleanup()
        self._for_loggers = None, None

    def _look_again(self) -> None:
        self._for_loggers = None, None
        audience = [*map(id, (*self.plugins, *self.evaluator.metrics, *self.evaluator.loggers))]
        if audience != self._audience or not is_piece(self.experience):
            self._listeners, self._audience = {}, audience

    def _watch(self, streams: Sequence[Any]) -> None:
        """Name what periodic evaluation looks at, as Avalanche's own ``train`` would."""
        self._eval_streams = _group_experiences_by_stream(streams)

    def _before_train_dataset_adaptation(self, **kwargs: Any) -> None:
        self._look_again()
        _hook("before_train_dataset_adaptation")(self, **kwargs)

    def _before_training_epoch(self, **kwargs: Any) -> None:
        self._look_again()
        _hook("before_training_epoch")(self, **kwargs)

    def eval_epoch(self, **kwargs: Any) -> None:
        self._look_again()
        super().eval_epoch(**kwargs)

    _after_train_dataset_adaptation = _hook("after_train_dataset_adaptation")
    _after_training_epoch = _hook("after_training_epoch")
    _before_training_iteration = _hook("before_training_iteration")
    _before_forward = _hook("before_forward")
    _after_forward = _hook("after_forward")
    _before_backward = _hook("before_backward")
    _after_backward = _hook("after_backward")
    _before_update = _hook("before_update")
    _after_update = _hook("after_update")
    _after_training_iteration = _hook("after_training_iteration")
    _before_eval_iteration = _hook("before_eval_iteration")
    _before_eval_forward = _hook("before_eval_forward")
    _after_eval_forward = _hook("after_eval_forward")
    _after_eval_iteration = _hook("after_eval_iteration")
