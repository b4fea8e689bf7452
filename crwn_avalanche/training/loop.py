"""The plain training loop: a model, batches and a recipe, with neither Avalanche nor Lightning."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from crwn_avalanche._utils.devices import moved
from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.seeding import seeded
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.guard import Guard
from crwn_avalanche.models.phases import finish_training, head_of, is_first_task, start_training
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.models.steps import Loader, minimise
from crwn_avalanche.training.features import FeatureCache, cached_origin


def train(model: nn.Module, batches: Loader, recipe: Recipe, *, task: int = 0, seed: int = 0) -> float:
    """Train with the recipe's loss, optimiser, schedule and budget, and return the last step's loss.

    A label out of range, or an input, loss or weight that is not finite, raises a ``CRWNError``. The steps
    before it are not undone: take a ``Snapshot`` for that.

    Args:
        model: A ``ContinualModel``, or any module from inputs to logits, whose unfrozen parameters then train.
            It ends in the mode that it began in.
        batches: Their size is the loader's own business. They are moved to the model's device.
        task: For a ``ContinualModel``, the label of the task to train. It is added if need be.
        seed: Seeds the global generators, for dropout and a loader's shuffling. They are put back afterwards.
    """
    device = next(model.parameters(), torch.empty(0)).device
    guard, features = Guard(), FeatureCache()

    def loss_of(batch: Sequence[Tensor]) -> Tensor:
        logits = _logits(model, batch, task, device, features, guard).float()
        loss = recipe.criterion(logits, guard.labels(moved(batch[1], device), logits.shape[1]))
        penalty = model.penalty([task]) if isinstance(model, ContinualModel) else None
        return loss if penalty is None else loss + penalty

    first = not isinstance(model, ContinualModel) or is_first_task(model, [task])
    with seeded(seed, device), _training(model, task) as parameters:
        head = head_of(model, recipe) if isinstance(model, ContinualModel) else ()
        return minimise(loss_of, parameters, batches, recipe, head=head, first_task=first, guard=guard)


@contextlib.contextmanager
def _training(model: nn.Module, task: int) -> Iterator[list[nn.Parameter]]:
    """Put the model into training mode, and yield the parameters to optimise."""
    was_training = model.training
    model.train()
    try:
        if isinstance(model, ContinualModel):
            parameters = start_training(model, [task])
        else:
            parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if not parameters:
            raise CRWNError(f"{type(model).__name__} has no parameter to train: all are frozen")
        yield parameters
    finally:
        if isinstance(model, ContinualModel):
            finish_training(model, [task] if model.has_task(task) else [])
        model.zero_grad()
        model.train(was_training)


def _logits(
    model: nn.Module,
    batch: Sequence[Tensor],
    task: int,
    device: torch.device,
    cache: FeatureCache,
    guard: Guard,
) -> Tensor:
    if isinstance(model, ContinualModel) and cached_origin(model, batch) is not None:
        return cache.logits(model, batch, task)
    x = moved(batch[0], device)
    guard.inputs(x)
    return model(x, task) if isinstance(model, ContinualModel) else model(x)
