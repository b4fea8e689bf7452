"""Ordinary dense networks: one for each task, or one for all."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.layers import layer_shapes, through_layers, uniform
from crwn_avalanche.models.tasks import TaskState
from crwn_avalanche.recipes import Recipe
from crwn_avalanche.registry import register


@register("model")
class MTLNet(ContinualModel):
    """A whole network for each task, with ``depth`` hidden layers of ``width`` units: the upper bound."""

    default_recipe = Recipe(lr=1e-3)

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        width: int = 256,
        depth: int = 2,
        seed: int = 0,
    ) -> None:
        super().__init__(input_shape, num_classes, seed=seed)
        self.shapes = layer_shapes(self.in_features, width, depth, num_classes)

    def make_task(self, generator: torch.Generator) -> nn.Module:
        return TaskState(
            **{f"layer{i}": nn.Parameter(uniform(shape, generator)) for i, shape in enumerate(self.shapes)}
        )

    def forward_task(self, features: Tensor, task: TaskState) -> Tensor:
        return through_layers(features, len(self.shapes), lambda i, x: F.linear(x, task[f"layer{i}"]))


@register("model")
class MLP(MTLNet):
    """One network that all tasks share, and that ignores task labels: for joint training and ``Naive``."""

    independent_tasks = False
    needs_task_labels = False

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        width: int = 256,
        depth: int = 2,
        seed: int = 0,
    ) -> None:
        super().__init__(input_shape, num_classes, width=width, depth=depth, seed=seed)
        self.weights: nn.Module = super().make_task(self.generator("weights"))

    def make_task(self, generator: torch.Generator) -> nn.Module:
        return TaskState()

    def forward_task(self, features: Tensor, task: TaskState | None) -> Tensor:
        return super().forward_task(features, self.weights)  # type: ignore[arg-type]
