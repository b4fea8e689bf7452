"""Ordinary dense networks: one for each task, or one for all."""

from collections.abc import Mapping, Sequence
from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche._utils.registry import register
from crwn_avalanche.models.encoded import EncodedModel, EncoderOptions
from crwn_avalanche.models.layers import as_layers, layer_shapes, through_layers, uniform
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.models.tasks import TaskState


@register("model")
class MTLNet(EncodedModel):
    """A separate MLP for each task: the upper bound.

    Args:
        width: The units of each hidden layer.
        depth: The number of hidden layers.
    """

    default_recipe = Recipe(lr=1e-3)

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        width: int = 256,
        depth: int = 2,
        seed: int = 0,
        **options: Unpack[EncoderOptions],
    ) -> None:
        super().__init__(input_shape, num_classes, seed=seed, **options)
        self.shapes = layer_shapes(self.size, width, depth, num_classes)

    def make_task(self, generator: torch.Generator) -> TaskState:
        return as_layers(nn.Parameter(uniform(shape, generator)) for shape in self.shapes)

    def forward_task(self, features: Tensor, task: TaskState) -> Tensor:
        return through_layers(
            self.vectors(features), len(self.shapes), lambda i, x: F.linear(x, task[f"layer{i}"])
        )


@register("model")
class MLP(MTLNet):
    """One network that all tasks share: for joint training, ``Naive`` and Avalanche's other strategies.

    It ignores task labels, except in the task scenario. There each task answers among its own classes, and
    where tasks share classes, each has a last layer of its own.
    """

    independent_tasks = False
    can_have_heads = True

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        width: int = 256,
        depth: int = 2,
        seed: int = 0,
        **options: Unpack[EncoderOptions],
    ) -> None:
        super().__init__(input_shape, num_classes, width=width, depth=depth, seed=seed, **options)
        self.weights: TaskState = super().make_task(self.generator("weights"))

    @property
    def needs_task_labels(self) -> bool:  # type: ignore[override]
        return bool(self.catalog.heads)

    def make_task(self, generator: torch.Generator) -> TaskState:
        if not self.catalog.heads:
            return TaskState()
        return TaskState(head=nn.Parameter(uniform(self.shapes[-1], generator)))

    def shared_parameters(self) -> list[nn.Parameter]:
        """Return the shared weights and all tasks' heads, which replay has to keep in step with the layers below."""
        return [*super().shared_parameters(), *self.tasks.parameters()]

    def head_parameters(self) -> list[nn.Parameter]:
        return [*self.tasks.parameters(), self.weights.get_parameter(f"layer{len(self.shapes) - 1}")]

    def forward_task(self, features: Tensor, task: TaskState | None) -> Tensor:
        layers = [self.weights[f"layer{i}"] for i in range(len(self.shapes))]
        if task is not None and self.catalog.heads:
            layers[-1] = task.head
        return through_layers(self.vectors(features), len(layers), lambda i, x: F.linear(x, layers[i]))

    def _prepare_task(self, label: int, stored: Mapping[str, Tensor]) -> None:
        self.catalog.heads = "head" in stored
        super()._prepare_task(label, stored)
