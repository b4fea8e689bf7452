"""The plain training loop: a model, batches and a recipe, with neither Avalanche nor Lightning."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from crwn_avalanche._utils.devices import moved
from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.seeding import seeded
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.guard import Guard
from crwn_avalanche.models.phases import finish_training, start_training
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.training.features import FeatureCache, cached_origin


class Loader(Protocol):
    """Gives one epoch of batches ``[x, y, ...]`` each time that it is iterated, as a ``DataLoader`` does."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Sequence[Tensor]]: ...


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
    if not len(batches):
        raise CRWNError("there are no batches to train on")
    steps = recipe.steps or (recipe.epochs or 1) * len(batches)
    device = next(model.parameters(), torch.empty(0)).device
    guard, features = Guard(), FeatureCache()
    with seeded(seed, device), torch.enable_grad(), _training(model, task) as parameters:
        optimizer = recipe.make_optimizer(parameters)
        first_task = not isinstance(model, ContinualModel) or model.task_labels == [task]
        epochs = itertools.chain.from_iterable(itertools.repeat(batches))
        for step, batch in enumerate(itertools.islice(epochs, steps)):
            logits = _logits(model, batch, task, device, features, guard).float()
            loss = recipe.criterion(logits, guard.labels(moved(batch[1], device), logits.shape[1]))
            if isinstance(model, ContinualModel) and (penalty := model.penalty([task])) is not None:
                loss = loss + penalty
            guard.loss(loss)
            optimizer.zero_grad()
            loss.backward()
            for group in optimizer.param_groups:
                group["lr"] = recipe.lr * recipe.lr_factor(step, steps, first_task)
            optimizer.step()
            if (step + 1) % len(batches) == 0:
                guard.settle()
        guard.weights(parameters)
        guard.settle()
    return loss.item()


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
