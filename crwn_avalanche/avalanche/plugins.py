"""Classify Avalanche's plugins, and keep its evaluation and early stopping on the right task."""

import contextlib
import importlib.util
import inspect
import os
import socket
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from avalanche.evaluation.metric_results import MetricValue
from avalanche.logging import TensorboardLogger
from avalanche.training.plugins import AGEMPlugin, EarlyStoppingPlugin, EvaluationPlugin, LRSchedulerPlugin
from avalanche.training.plugins.clock import Clock
from avalanche.training.templates import SupervisedTemplate
from avalanche.training.templates.base_sgd import PeriodicEval
from torch.optim.lr_scheduler import MultiStepLR

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.avalanche.internals import clear_queue, periodic_streams
from crwn_avalanche.avalanche.streams import whole_of

# By the file that defines them: plugins that reach into a network, which none of our models lets them.
_NEEDS = {
    "lfl": "a model of Avalanche's class BaseModel",
    "feature_distillation": "a model of Avalanche's class FeatureExtractorModel",
    "update_ncm": "a model of Avalanche's class TrainEvalModel. Use ClosedForm with the model NCM",
    "update_fecam": "a model of Avalanche's class TrainEvalModel. Use ClosedForm with the model FeCAM",
    "cope": "a network whose output is an embedding, where ours give logits",
}
# Where the metrics and loggers are defined that need nothing but each batch's logits and loss.
_SCORING = (
    *(
        f"avalanche.evaluation.metrics.{file}"
        for file in ("accuracy", "loss", "forgetting_bwt", "forward_transfer")
    ),
    *("avalanche.logging.", "crwn_avalanche."),
)
_EMPTY_HOOKS = ("BasePlugin.", "BaseSGDPlugin.", "SupervisedPlugin.", "PluginMetric.")
_EMPTY_EVENT_FILE = 128  # bytes, of which its header takes 88


def listens(plugin: Any, event: str) -> bool:
    """Return whether a plugin does anything in this hook."""
    if type(plugin) is EvaluationPlugin:
        return any(listens(part, event) for part in (*plugin.metrics, *plugin.loggers))
    hook = getattr(plugin, event, None)
    return hook is not None and not getattr(hook, "__qualname__", "").startswith(_EMPTY_HOOKS)


def check_usable(plugin: type, model: type) -> None:
    """Refuse at once what would otherwise fail after a task has been learned. A user's own model may do."""
    package, _, file = plugin.__module__.rpartition(".")
    if package != "avalanche.training.plugins":
        return
    need = _NEEDS.get(file) if model.__module__.startswith("crwn_avalanche.") else None
    if file == "gem" and not importlib.util.find_spec("quadprog"):
        need = "a solver: pip install quadprog"
    if file == "bic" and "verbose" not in inspect.signature(MultiStepLR).parameters:
        need = "an older torch, whose schedulers take the argument verbose"
    if need:
        raise CRWNError(f"{plugin.__name__} cannot run with {model.__name__}: it needs {need}")


def is_observer(plugin: Any) -> bool:
    """Return whether a plugin only looks. Then it runs on rank 0, hears of every task in order, and is not saved."""
    return getattr(plugin, "observer", False) is True


def spans_tasks(plugin: Any) -> bool | None:
    """Return whether the plugin carries something from task to task. None if there is no telling."""
    if is_observer(plugin) or isinstance(
        plugin, EvaluationPlugin | Clock | PeriodicEval | EarlyStoppingPlugin
    ):
        return False
    if isinstance(plugin, LRSchedulerPlugin):
        return bool(plugin.first_exp_only or not (plugin.reset_lr and plugin.reset_scheduler))
    return True if type(plugin).__module__.startswith(("avalanche.", f"{__package__}.plugin_fixes")) else None


def only_keeps_score(plugin: Any) -> bool:
    """Return whether a plugin is known to change nothing, and not to look at the model before a task's end."""
    if type(plugin) is EvaluationPlugin:
        return all(type(part).__module__.startswith(_SCORING) for part in (*plugin.metrics, *plugin.loggers))
    if is_observer(plugin):
        hooks = (name for name in dir(plugin) if name.startswith(("before_", "after_")))
        return all(name == "after_training_exp" or not listens(plugin, name) for name in hooks)
    return type(plugin) in (Clock, PeriodicEval)


def keeps_examples(part: object) -> bool:
    return hasattr(part, "storage_policy") or isinstance(part, AGEMPlugin)


def is_avalanches_method(part: object) -> bool:
    """Return whether this is one of Avalanche's learning methods, as a plugin or a strategy, and no user's own."""
    modules = ("avalanche.training.plugins.", "avalanche.training.supervised.")
    return type(part).__module__.startswith(modules) and not isinstance(part, EvaluationPlugin)


def touches_eval_batches(plugin: Any) -> bool:
    only_looks = is_observer(plugin) or isinstance(plugin, EvaluationPlugin)
    return not only_looks and (
        listens(plugin, "before_eval_iteration") or listens(plugin, "before_eval_forward")
    )


def publish(evaluator: EvaluationPlugin, values: list[MetricValue]) -> None:
    """Record and log values now. Avalanche would queue them, and log them again at the next hook."""
    for value in values:
        evaluator.publish_metric_value(value)
    for logger in evaluator.loggers:
        logger.log_metrics(values)
    clear_queue(evaluator)


def forget_watched(strategy: SupervisedTemplate) -> None:
    """Drop the values that EarlyStopping would read, so that it never acts on an earlier task's."""
    results = strategy.evaluator.last_metric_results
    for key in _watched(strategy):
        del results[key]


def watch_current_task(strategy: SupervisedTemplate, labels: list[int]) -> None:
    """Point EarlyStopping at the task in training. It reads the last key that starts as it expects."""
    if not _watched(strategy):
        return
    results = strategy.evaluator.last_metric_results
    endings = [f"/Task{label:03}" for label in labels]
    for ending in [*endings, f"/Exp{whole_of(strategy.experience).current_experience:03}"]:
        for key in _watched(strategy):
            if ending in key:
                results[key] = results.pop(key)


def _watched(strategy: SupervisedTemplate) -> list[str]:
    starts = tuple(p.metric_key for p in strategy.plugins if isinstance(p, EarlyStoppingPlugin))
    return [key for key in strategy.evaluator.last_metric_results if key.startswith(starts)] if starts else []


def in_training(strategy: SupervisedTemplate) -> bool:
    """Return whether a call of ``train`` is under way. ``is_training`` is false during periodic evaluation."""
    return periodic_streams(strategy) is not None


def evaluation_follows(strategy: SupervisedTemplate) -> bool:
    """Return whether periodic evaluation will run once more when the experience has ended."""
    return any(plugin.do_final for plugin in strategy.plugins if isinstance(plugin, PeriodicEval))


def evaluate_at_end(strategy: SupervisedTemplate, changed: bool) -> None:
    """Make periodic evaluation end on the final model, which may have ``changed`` since the last epoch.

    Avalanche decides that before the first epoch, when it knows of no early stop and no budget in steps.
    """
    every = strategy.eval_every
    if every > 0 and (changed or (strategy.clock.train_exp_epochs - 1) % every):
        for plugin in strategy.plugins:
            if isinstance(plugin, PeriodicEval):
                plugin.do_final = True


def name_learned(evaluator: EvaluationPlugin, position: int) -> None:
    """Tell Avalanche's forgetting and transfer which experience is learned. They would take the piece's number."""
    for metric in evaluator.metrics:
        if hasattr(metric, "train_exp_id"):
            metric.train_exp_id = position


@contextlib.contextmanager
def without_loggers() -> Iterator[None]:
    """Silence Avalanche's warning of an evaluator without a logger, which it gives even for ``None``."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No loggers specified")
        yield


def drop_loggers(evaluator: EvaluationPlugin) -> None:
    """Close the loggers of a rank other than 0, whose copy of the user's script has opened its own."""
    for logger in evaluator.loggers:
        if isinstance(logger, TensorboardLogger):
            logger.writer.close()
            ours = f"events.out.tfevents.*.{socket.gethostname()}.{os.getpid()}.*"
            for events in Path(logger.writer.get_logdir()).glob(ours):
                if events.stat().st_size < _EMPTY_EVENT_FILE:  # an earlier process may have had our number
                    events.unlink()
    evaluator.loggers = []
