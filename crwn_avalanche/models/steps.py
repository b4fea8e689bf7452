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
    at_once: int | None = None,
) -> float:
    """Minimise the loss of each batch with the recipe's optimiser, schedule and budget. Returns the last loss.

    Args:
        head: Those of the parameters that train at the recipe's ``head_lr``.
        guard: One that ``loss_of`` also reports to.
        at_once: Take a batch in parts of so many examples, to save memory. The loss must be a mean over them.
    """
    if not len(batches):
        raise CRWNError("there are no batches to train on")
    recipe, guard = recipe.for_task(first_task), guard or Guard()
    steps = recipe.steps or (recipe.epochs or 1) * len(batches)
    optimizer = recipe.make_optimizer(parameters, head)
    rates = [group["lr"] for group in optimizer.param_groups]
    epochs = itertools.chain.from_iterable(itertools.repeat(batches))
    for step, batch in enumerate(itertools.islice(epochs, steps)):
        optimizer.zero_grad()
        losses = []
        for part, share in _parts(batch, at_once) if at_once else [(batch, 1.0)]:
            guard.loss(loss := share * loss_of(part))
            loss.backward()
            losses.append(loss.detach())
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * recipe.lr_factor(step, steps, first_task)
        optimizer.step()
        if (step + 1) % len(batches) == 0:
            guard.settle()
    optimizer.zero_grad()
    guard.weights(parameters)
    guard.settle()
    return float(sum(losses))


def _parts(batch: Sequence[Tensor], size: int) -> list[tuple[Sequence[Tensor], float]]:
    """Return the parts of a batch, each with its share of the examples."""
    parts = zip(*(each.split(size) for each in batch), strict=True)
    return [(part, len(part[0]) / len(batch[0])) for part in parts]
