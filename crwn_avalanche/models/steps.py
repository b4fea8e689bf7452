"""The steps of plain gradient descent by a recipe."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from crwn_avalanche._utils.devices import without_tf32
from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.models.guard import Guard
from crwn_avalanche.models.recipe import Recipe


class Loader(Protocol):
    """Gives one epoch of batches ``[x, y, ...]`` each time that it is iterated, as a ``DataLoader`` does."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Sequence[Tensor]]: ...


@torch.enable_grad()
@without_tf32()
def minimise(
    loss_of: Callable[[Any], Tensor],
    parameters: Sequence[Tensor],
    batches: Loader,
    recipe: Recipe,
    *,
    head: Collection[Tensor] = (),
    first_task: bool = True,
    guard: Guard | None = None,
) -> float:
    """Minimise the loss of each batch with the recipe's optimiser, schedule and budget. Returns the last loss.

    Args:
        head: Those of the parameters that train at the recipe's ``head_lr``.
        guard: One that ``loss_of`` also reports to.
    """
    if not len(batches):
        raise CRWNError("there are no batches to train on")
    recipe, guard = recipe.for_task(first_task), guard or Guard()
    steps = recipe.steps or (recipe.epochs or 1) * len(batches)
    optimizer = recipe.make_optimizer(parameters, head)
    rates = [group["lr"] for group in optimizer.param_groups]
    epochs = itertools.chain.from_iterable(itertools.repeat(batches))
    for step, batch in enumerate(itertools.islice(epochs, steps)):
        guard.loss(loss := loss_of(batch))
        optimizer.zero_grad()
        loss.backward()
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * recipe.lr_factor(step, steps, first_task)
        optimizer.step()
        if (step + 1) % len(batches) == 0:
            guard.settle()
    optimizer.zero_grad()
    guard.weights(parameters)
    guard.settle()
    return loss.item()
