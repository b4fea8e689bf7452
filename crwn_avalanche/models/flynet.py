"""FlyNet: one wide, sparse, fixed layer whose units each task scales by its context."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.tasks import TaskState


class FlyNet(ContinualModel):
    """``y = α R (v ⊙ relu(Cx − mean(Cx)))``."""

    index: Tensor
    readout: Tensor

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        expansion: int = 10,
        seed: int = 0,
        backbone: nn.Module | str | None = None,
    ) -> None:
        super().__init__(input_shape, num_classes, seed=seed, backbone=backbone)
        self.units = expansion * self.in_features
        draws = torch.rand(self.units, self.in_features, generator=self.generator("encoder"))
        self.register_buffer("index", draws.topk(min(7, self.in_features)).indices)
        readout = torch.rand(num_classes, self.units, generator=self.generator("readout"))
        self.register_buffer("readout", (2 * readout - 1) * self.units**-0.5)

    def make_task(self, generator: torch.Generator) -> nn.Module:
        v = torch.randn(self.units, generator=generator) * (2 / (self.units + 1)) ** 0.5
        return TaskState(alpha=nn.Parameter(torch.randn((), generator=generator)), v=nn.Parameter(v))

    def vector_of(self, task: TaskState) -> Tensor:
        return task.alpha * task.v

    def hidden(self, features: Tensor) -> Tensor:
        """``relu(Cx)`` as ``(batch, units)``, from the result of ``encode``."""
        sums = F.embedding_bag(self.index, features.T.contiguous(), mode="sum")
        return sums.sub_(sums.mean(0)).relu_().T

    def forward_task(self, features: Tensor, task: TaskState) -> Tensor:
        return ((self.readout * self.vector_of(task)) @ self.hidden(features).T).T
