"""When work may be left out, because nobody could tell the difference.

Two shortcuts depend on this: FlyNet's gradients without autograd, and a run's reuse of scores. Avalanche lets
any plugin, metric or subclass look at anything at any time, so both are taken only while every part of a
strategy is one whose code we know.
"""

from typing import Any

from torch import nn

from crwn_avalanche._utils.torch_internals import has_hooks
from crwn_avalanche.avalanche.internals import loss_function
from crwn_avalanche.avalanche.plugins import only_keeps_score
from crwn_avalanche.data.batches import Batches
from crwn_avalanche.models.contexts.direct import DirectGradients


def direct_gradients(strategy: Any, assigned: int | None) -> DirectGradients | None:
    """Return FlyNet's gradient function, if every batch is of the one task and nothing needs a step's graph."""
    (label, *others), loader = strategy.training_labels, strategy.dataloader
    if others or strategy.parallel == "data" or not isinstance(loader, Batches):
        return None
    if assigned is None and not (isinstance(loader.task_labels, int) and loader.task_labels == label):
        return None
    if not (_runs_only_known_code(strategy) and _has_mean_cross_entropy(strategy)):
        return None
    with strategy.fabric.autocast():
        return DirectGradients.of(strategy.model, label)


def answers_by_label(strategy: Any) -> bool:
    """Return whether a task is evaluated with the shared tensors and its own, and with nothing else."""
    return not strategy.infers_tasks and _runs_only_known_code(strategy)


def _runs_only_known_code(strategy: Any) -> bool:
    """Return whether the strategy, its model and its loss are as shipped, and its plugins only keep score."""
    criterion = loss_function(strategy)
    return (
        _as_shipped(strategy)
        and _as_shipped(strategy.model)
        and (criterion == strategy.recipe.criterion or type(criterion) is nn.CrossEntropyLoss)
        and all(map(only_keeps_score, strategy.plugins))
        and not has_hooks(strategy.model)
    )


def _as_shipped(part: Any) -> bool:
    """Return whether an object is of one of our classes, with none of its methods replaced."""
    cls = type(part)
    replaced = (name for name, value in vars(part).items() if callable(value) and hasattr(cls, name))
    return cls.__module__.startswith("crwn_avalanche.") and not any(replaced)


def _has_mean_cross_entropy(strategy: Any) -> bool:
    loss = loss_function(strategy)
    if type(loss) is not nn.CrossEntropyLoss:
        return strategy.recipe.loss == "cross_entropy"
    return (
        loss.weight is None
        and loss.reduction == "mean"
        and not loss.label_smoothing
        and loss.ignore_index < 0
    )
