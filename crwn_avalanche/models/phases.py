"""Begin and end the training of a task: which parameters may change, and when."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from crwn_avalanche._utils.devices import without_tf32
from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.recipe import Recipe


def is_first_task(model: ContinualModel, labels: Sequence[int]) -> bool:
    """Return whether training on these tasks, which is yet to start, is on the model's first.

    Without task labels every experience has the same label, so only the first visit counts.
    """
    return not model.tasks or (model.needs_task_labels and model.task_labels == list(labels))


def head_of(model: ContinualModel, recipe: Recipe) -> list[nn.Parameter]:
    """Return the parameters that train at the recipe's ``head_lr``."""
    if recipe.head_lr is None:
        return []
    if not (head := model.head_parameters()):
        raise CRWNError(
            f"head_lr is the rate of a last layer, and {type(model).__name__} trains none of its own"
        )
    return head


def start_training(model: ContinualModel, labels: Sequence[int]) -> list[nn.Parameter]:
    """Add these tasks and hold all others still. Returns the parameters to optimise, none of them frozen."""
    _release(model)
    for label in labels:
        model.add_task(label)
    wanted = dict.fromkeys(p for label in labels for p in model.task_parameters(label) if p.requires_grad)
    model.held_parameters = [
        p.requires_grad_(False) for p in model.parameters() if p.requires_grad and p not in wanted
    ]
    model.train(model.training)  # the modules of the held parameters go into evaluation mode
    return list(wanted)


def finish_training(model: ContinualModel, labels: Sequence[int]) -> None:
    """Drop what these tasks needed only for training, and release the parameters that were held still."""
    model.zero_grad()
    for label in labels:
        model.finish_task(label)
    _release(model)


def _release(model: ContinualModel) -> None:
    while model.held_parameters:
        model.held_parameters.pop().requires_grad_(True)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch to evaluation mode without gradients, and afterwards back to the mode that the model had."""
    training = model.training
    model.eval()
    try:
        with torch.no_grad(), without_tf32():
            yield
    finally:
        model.train(training)
