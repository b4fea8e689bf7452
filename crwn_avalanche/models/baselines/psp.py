"""Parameter superposition (Cheung et al., 2019)."""

from collections.abc import Sequence
from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche._utils.errors import check_choice
from crwn_avalanche._utils.memory import check_memory
from crwn_avalanche._utils.registry import register
from crwn_avalanche.features.backbones.backbone import BackboneOptions
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.layers import as_layers, layer_shapes, signs, through_layers
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.models.tasks import TaskState


@register("model")
class PSPNet(ContinualModel):
    """Parameter superposition: an MLP with shared weights, and a fixed random context for each task.

    Each layer computes ``W (x O_t)``: ``W`` is shared and trained, ``O_t`` is fixed and random.

    Args:
        width: The units of each hidden layer.
        depth: The number of hidden layers.
        context: ``orthogonal`` for a uniformly drawn orthogonal matrix, ``binary`` for a diagonal of ±1.

    Examples:
        >>> model = crwn.PSPNet(8, 3, width=16, context="binary")
        >>> model.add_task(0)
        >>> model(torch.randn(5, 8), 0).shape, model.parameters_per_task(0)
        (torch.Size([5, 3]), 0)

    """

    independent_tasks = False
    default_recipe = Recipe(lr=1e-4)

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        width: int = 256,
        depth: int = 2,
        context: str = "orthogonal",
        seed: int = 0,
        **options: Unpack[BackboneOptions],
    ) -> None:
        super().__init__(input_shape, num_classes, seed=seed, **options)
        check_choice("context", context, ("orthogonal", "binary"))
        self.binary = context == "binary"
        self.shapes = layer_shapes(self.in_features, width, depth, num_classes)
        if not self.binary:
            check_memory("a task's orthogonal contexts", 8 * sum(fan_in**2 for _, fan_in in self.shapes))
        draws = self.generator("weights")
        xavier = [torch.randn(shape, generator=draws) * (2 / sum(shape)) ** 0.5 for shape in self.shapes]
        self.weights = as_layers(map(nn.Parameter, xavier))

    def make_task(self, generator: torch.Generator) -> nn.Module:
        draw = _binary if self.binary else _orthogonal
        return TaskState(**{f"context{i}": draw(shape[1], generator) for i, shape in enumerate(self.shapes)})

    def forward_task(self, features: Tensor, task: TaskState) -> Tensor:
        def layer(i: int, x: Tensor) -> Tensor:
            context = task[f"context{i}"]
            turned = x * context.to(x.dtype) if self.binary else x @ context
            return F.linear(turned, self.weights[f"layer{i}"])

        return through_layers(features, len(self.shapes), layer)


def _binary(size: int, generator: torch.Generator) -> Tensor:
    return signs([size], generator).to(torch.int8)


def _orthogonal(size: int, generator: torch.Generator) -> Tensor:
    q, r = torch.linalg.qr(torch.randn(size, size, generator=generator))
    return (q * r.diagonal().sign()).contiguous()  # without the signs, QR's convention would bias the draw
