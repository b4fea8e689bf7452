"""Tasks that each shuffle the pixels in a way of their own."""

import functools
import math
from collections.abc import Iterable

import torch
from torch import Tensor

from crwn_avalanche._utils.errors import check_int
from crwn_avalanche._utils.memory import check_memory
from crwn_avalanche._utils.seeding import generator
from crwn_avalanche.data.splitters import Base, NamedTask
from crwn_avalanche.data.tasks import OnDevices


def permuted(base: Base, n_experiences: int) -> Iterable[NamedTask]:
    """Make tasks that each permute the pixels, with all their channels, or the features of vectors."""
    check_int("n_experiences", n_experiences)
    size = math.prod(base.shape[-2:])
    check_memory(f"{n_experiences:,} permuted tasks", 8.0 * n_experiences * (n_experiences + size))
    for task in range(n_experiences):
        order = OnDevices(torch.randperm(size, generator=generator(base.seed, "permutation", task)))
        yield f"permutation {task}", base.with_transform(functools.partial(_permute, order))


def _permute(order: OnDevices, images: Tensor, indices: Tensor) -> Tensor:
    planes = images.reshape(-1, len(order.tensor))
    return planes.gather(1, order.on(images.device).expand_as(planes)).view_as(images)
