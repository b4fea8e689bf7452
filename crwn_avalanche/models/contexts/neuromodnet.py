"""NeuroModNet: a fixed random MLP in which each task scales the input of every layer."""

from collections.abc import Sequence
from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche._utils.registry import register
from crwn_avalanche.features.backbones.backbone import BackboneOptions
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.layers import as_layers, layer_shapes, through_layers, uniform
from crwn_avalanche.models.tasks import TaskState


@register("model")
class NeuroModNet(ContinualModel):
    """A fixed random MLP, with a learned context of gains on the input of every layer for each task.

    Each layer computes ``W (α v ⊙ x)`` with ``W`` fixed, and ``α`` and ``v`` learned for each task.

    Args:
        width: The units of each hidden layer.
        depth: The number of hidden layers.

    Examples:
        A task has a number for each input of the three layers, and an ``α`` for each layer:

        >>> model = crwn.NeuroModNet(8, 3, width=16)
        >>> model.add_task(0)
        >>> model.parameters_per_task(0)
        43

    """

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        width: int = 256,
        depth: int = 2,
        seed: int = 0,
        **options: Unpack[BackboneOptions],
    ) -> None:
        super().__init__(input_shape, num_classes, seed=seed, **options)
        self.shapes = layer_shapes(self.in_features, width, depth, num_classes)
        draws = self.generator("weights")
        self.weights = as_layers(uniform(shape, draws) for shape in self.shapes)

    def make_task(self, generator: torch.Generator) -> nn.Module:
        tensors = {}
        for i, (_, fan_in) in enumerate(self.shapes):
            tensors[f"v{i}"] = nn.Parameter(
                torch.randn(fan_in, generator=generator) * (2 / (fan_in + 1)) ** 0.5
            )
            tensors[f"alpha{i}"] = nn.Parameter(torch.randn((), generator=generator))
        return TaskState(**tensors)

    def forward_task(self, features: Tensor, task: TaskState) -> Tensor:
        def layer(i: int, x: Tensor) -> Tensor:
            return F.linear(x * _context(task, i), self.weights[f"layer{i}"])

        return through_layers(features, len(self.shapes), layer)

    def vector_of(self, task: TaskState) -> Tensor:
        return torch.cat([_context(task, i) for i in range(len(self.shapes))])


def _context(task: TaskState, layer: int) -> Tensor:
    return task[f"alpha{layer}"] * task[f"v{layer}"]
