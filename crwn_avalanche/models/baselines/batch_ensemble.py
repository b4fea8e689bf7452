"""BatchEnsemble (Wen et al., 2020)."""

from collections.abc import Sequence
from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche._utils.registry import register
from crwn_avalanche.models.encoded import EncodedModel, EncoderOptions
from crwn_avalanche.models.layers import as_layers, layer_shapes, signs, through_layers
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.models.tasks import TaskState


@register("model")
class BatchEnsembleNet(EncodedModel):
    """BatchEnsemble: an MLP with shared weights, which each task scales by factors of rank one.

    Each layer computes ``s_t ⊙ W (r_t ⊙ x)``. ``W`` trains only until a second task arrives.

    Args:
        width: The units of each hidden layer.
        depth: The number of hidden layers.
    """

    independent_tasks = False
    default_recipe = Recipe(optimizer="adam", lr=1e-2, first_task_lr=1e-4, weight_decay=1e-4)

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
        draws = self.generator("weights")
        kaiming = [torch.randn(shape, generator=draws) * (2 / shape[1]) ** 0.5 for shape in self.shapes]
        self.weights = as_layers(map(nn.Parameter, kaiming))

    def make_task(self, generator: torch.Generator) -> nn.Module:
        factors = {}
        for i, (fan_out, fan_in) in enumerate(self.shapes):
            factors[f"r{i}"] = nn.Parameter(signs([fan_in], generator))
            factors[f"s{i}"] = nn.Parameter(signs([fan_out], generator))
        return TaskState(**factors)

    def shared_parameters(self) -> list[nn.Parameter]:
        return super().shared_parameters() if len(self.tasks) <= 1 else []

    def can_forget(self, label: int) -> bool:
        return label != self.task_labels[0]

    def forward_task(self, features: Tensor, task: TaskState) -> Tensor:
        def layer(i: int, x: Tensor) -> Tensor:
            return task[f"s{i}"] * F.linear(task[f"r{i}"] * x, self.weights[f"layer{i}"])

        return through_layers(self.vectors(features), len(self.shapes), layer)

    def vector_of(self, task: TaskState) -> Tensor:
        return torch.cat(list(task.parameters()))
