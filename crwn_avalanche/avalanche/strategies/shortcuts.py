"""When a strategy may leave out work because nobody could tell the difference.

Avalanche lets any plugin, metric or subclass look at anything, at any time. So the shortcuts are taken only
while every part of a strategy is one whose code we know.
"""

from typing import TYPE_CHECKING, Any

from torch import nn
from torch.nn.modules import module as torch_modules

from crwn_avalanche.avalanche.plugins import only_keeps_score

if TYPE_CHECKING:
    from crwn_avalanche.avalanche.strategies.loop import ExperienceLoop


def is_plain(strategy: "ExperienceLoop") -> bool:
    """Whether the strategy, its model and its loss are as shipped, and its plugins do no more than keep score."""
    criterion, model = strategy._criterion, strategy.model
    return (
        _as_shipped(strategy)
        and _as_shipped(model)
        and (criterion == strategy.recipe.criterion or type(criterion) is nn.CrossEntropyLoss)
        and all(map(only_keeps_score, strategy.plugins))
        and not (model._forward_hooks or model._forward_pre_hooks or model._backward_hooks)
        and not (torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks)
    )


def answers_by_label(strategy: "ExperienceLoop") -> bool:
    """Whether a plain strategy evaluates a task with the shared tensors and that task's own, and no others."""
    return strategy.model.router is None and not strategy._infers_tasks() and is_plain(strategy)


def _as_shipped(part: Any) -> bool:
    """Of one of our classes, with none of its methods replaced."""
    cls = type(part)
    replaced = (name for name, value in vars(part).items() if callable(value) and hasattr(cls, name))
    return cls.__module__.startswith("crwn_avalanche.") and not any(replaced)
