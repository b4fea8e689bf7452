"""Layer shapes, initialisers and heads that several models share."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche._utils.errors import check_int
from crwn_avalanche._utils.memory import check_memory
from crwn_avalanche.models.tasks import TaskState


def layer_shapes(inputs: int, width: int, depth: int, outputs: int) -> list[tuple[int, int]]:
    """Return ``(fan_out, fan_in)`` for each layer of an MLP with ``depth`` hidden layers."""
    check_int("width", width)
    check_int("depth", depth)
    weights = width * (inputs + (depth - 1) * width + outputs)
    check_memory(f"a network of width {width:,} and depth {depth:,}", 4 * weights)
    return [(fan_out, fan_in) for fan_in, fan_out in itertools.pairwise([inputs, *[width] * depth, outputs])]


def uniform(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Draw weights from ``U(±1/√fan_in)``, as ``nn.Linear`` does."""
    return (2 * torch.rand(*shape, generator=generator) - 1) * shape[-1] ** -0.5


def signs(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    return 2.0 * torch.randint(2, tuple(shape), generator=generator) - 1


def as_layers(weights: Iterable[Tensor]) -> TaskState:
    """Return a state that holds the matrices as ``layer0``, ``layer1`` and so on."""
    return TaskState(**{f"layer{i}": weight for i, weight in enumerate(weights)})


def through_layers(x: Tensor, count: int, layer: Callable[[int, Tensor], Tensor]) -> Tensor:
    """Apply ``layer(i, x)`` for each of ``count`` layers, with a ReLU between them."""
    for i in range(count):
        x = layer(i, x.relu() if i else x)
    return x


def take_shapes(module: nn.Module, state_dict: Mapping[str, Tensor], prefix: str) -> None:
    """Replace the module's own buffers by ones of the shapes that ``state_dict`` is about to fill."""
    for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
        if (stored := state_dict.get(prefix + name)) is not None:
            setattr(module, name, buffer.new_zeros(stored.shape))


def by_nearest_mean(features: Tensor, means: Tensor, otherwise: Tensor) -> Tensor:
    """Return the cosines with ``means`` of unit length. Those of zero are unknown; if all are, return ``otherwise``."""
    if not len(means):
        return otherwise
    known = means.abs().sum(1) > 0
    cosines = torch.where(known, F.normalize(features) @ means.T, -2)
    return torch.where(known.any(), F.pad(cosines, (0, otherwise.shape[1] - len(means)), value=-2), otherwise)


def cosine_logits(features: Tensor, weights: Tensor) -> Tensor:
    """Return the logits of a cosine head: 16 times the cosines of ``features`` with the rows of ``weights``."""
    return 16 * F.normalize(features) @ F.normalize(weights).T
