"""FlyNet: one wide, sparse, fixed layer whose units each task scales by its context."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from crwn_avalanche.errors import check_int, check_memory
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.encoders.sparse import paper_encoder
from crwn_avalanche.models.tasks import TaskState


class FlyNet(ContinualModel):
    """``y = α R (v ⊙ relu(Cx − mean(Cx)))``."""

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
        check_int("expansion", expansion)
        self.units = expansion * self.in_features
        check_memory(f"a model of {self.units:,} units", 4 * self.units * (3 * num_classes + 160))
        self.encoder = paper_encoder(self.feature_shape, self.units, self.generator("encoder"))
        readout = torch.rand(num_classes, self.units, generator=self.generator("readout"))
        self.register_buffer("readout", (2 * readout - 1) * self.units**-0.5)

    def make_task(self, generator: torch.Generator) -> nn.Module:
        v = torch.randn(self.units, generator=generator) * (2 / (self.units + 1)) ** 0.5
        return TaskState(alpha=nn.Parameter(torch.randn((), generator=generator)), v=nn.Parameter(v))

    def vector_of(self, task: TaskState) -> Tensor:
        return task.alpha * task.v

    def hidden(self, features: Tensor) -> Tensor:
        """``relu(Cx)`` as ``(batch, units)``, from the result of ``encode``."""
        return self.encoder(features)

    def projection(self) -> Tensor:
        """The dense ``C (units, inputs)``, with the subtraction of the mean folded in."""
        return self.encoder.projection()

    def forward_task(self, features: Tensor, task: TaskState) -> Tensor:
        # Scaling the read-out costs classes × units; scaling the activations would cost batch × units.
        return self.encoder.read(features, self.readout * self.vector_of(task))
