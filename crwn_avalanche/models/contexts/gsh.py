"""Geometric sensitive hashing: a linear hash of FlyNet's random layer, for all tasks or for each."""

from collections.abc import Sequence
from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche._utils.errors import check_int, check_number
from crwn_avalanche._utils.memory import check_memory
from crwn_avalanche._utils.registry import register
from crwn_avalanche.features.backbones.backbone import BackboneOptions
from crwn_avalanche.features.encoders.sparse import paper_encoder
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.layers import uniform
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.models.tasks import TaskState


class _Hashing(ContinualModel):
    """The base of GSH and TGSH, which compute ``readout @ hash @ relu(Cx)``, linear after the ReLU."""

    default_recipe = Recipe(optimizer="adam", lr=1e-3, schedule="linear", warmup_steps=30, loss="square")
    readout: Tensor

    def _build(self, expansion: int, hash_size: int, hash_penalty: float) -> None:
        check_int("expansion", expansion)
        check_int("hash_size", hash_size)
        check_number("hash_penalty", hash_penalty, zero=True)
        self.units = expansion * self.in_features
        self.hash_size, self.hash_penalty = hash_size, hash_penalty
        # Training keeps four numbers for each weight: itself, its gradient and Adam's two averages.
        size = 4 * self.units * (4 * hash_size + 3 * self.num_classes + 160)
        check_memory(f"a hash of size {hash_size:,} over {self.units:,} units", size)
        self.encoder = paper_encoder(self.feature_shape, self.units, self.generator("encoder"))

    def _draw_hash(self, generator: torch.Generator) -> nn.Parameter:
        return nn.Parameter(uniform((self.hash_size, self.units), generator))

    def _draw_readout(self) -> Tensor:
        return uniform((self.num_classes, self.hash_size), self.generator("readout"))

    def _hash_of(self, task: TaskState) -> Tensor:
        raise NotImplementedError

    def hidden(self, features: Tensor) -> Tensor:
        """Return ``relu(Cx)`` as ``(batch, units)``, given the result of ``encode``."""
        return self.encoder(features)

    def projection(self) -> Tensor:
        """Return the dense ``C (units, inputs)``."""
        return self.encoder.projection()

    def represent(self, features: Tensor, task: TaskState) -> Tensor:
        """Return the hash ``B relu(Cx)`` as ``(batch, hash_size)``."""
        return F.linear(self.hidden(features), self._hash_of(task))

    def class_weights(self, task: TaskState) -> Tensor:
        """Return the product of read-out and hash, ``(classes, units)``."""
        return self.readout @ self._hash_of(task)

    def forward_task(self, features: Tensor, task: TaskState) -> Tensor:
        return self.encoder.read(features, self.class_weights(task))


@register("model")
class GSH(_Hashing):
    """Geometric sensitive hashing: ``y = A B relu(Cx)``.

    Both matrices are trained and shared by all tasks, so it forgets.

    Args:
        expansion: Units of the random layer for each input value.
        hash_size: The rows ``p`` of the hash ``B``.
        readout_penalty: ``λ1`` in the loss term ``λ1 ‖A‖²``.
        hash_penalty: ``λ2`` in the loss term ``λ2 ‖B‖²``.
    """

    independent_tasks = False
    needs_task_labels = False

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        expansion: int = 10,
        hash_size: int = 32,
        readout_penalty: float = 1e-3,
        hash_penalty: float = 1e-3,
        seed: int = 0,
        **options: Unpack[BackboneOptions],
    ) -> None:
        super().__init__(input_shape, num_classes, seed=seed, **options)
        check_number("readout_penalty", readout_penalty, zero=True)
        self._build(expansion, hash_size, hash_penalty)
        self.readout_penalty = readout_penalty
        self.readout = nn.Parameter(self._draw_readout())
        self.hash = self._draw_hash(self.generator("hash"))

    def make_task(self, generator: torch.Generator) -> nn.Module:
        return TaskState()

    def _hash_of(self, task: TaskState) -> Tensor:
        return self.hash

    def penalty(self, labels: Sequence[int]) -> Tensor:
        return (
            self.readout_penalty * self.readout.square().sum() + self.hash_penalty * self.hash.square().sum()
        )


@register("model")
class TGSH(_Hashing):
    """Geometric sensitive hashing with a hash for each task: ``y = R Bᵗ relu(Cx)``.

    ``R`` is fixed. CRWN is its diagonal case.

    Args:
        expansion: Units of the random layer for each input value.
        hash_size: The rows ``p`` of each hash ``Bᵗ``.
        hash_penalty: ``λ`` in the loss term ``λ ‖Bᵗ‖²``.

    Examples:
        >>> model = crwn.TGSH(8, 3, hash_size=4)
        >>> model.add_task(0)
        >>> model.task(0).hash.shape
        torch.Size([4, 80])

    """

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        expansion: int = 10,
        hash_size: int = 32,
        hash_penalty: float = 1e-3,
        seed: int = 0,
        **options: Unpack[BackboneOptions],
    ) -> None:
        super().__init__(input_shape, num_classes, seed=seed, **options)
        self._build(expansion, hash_size, hash_penalty)
        self.register_buffer("readout", self._draw_readout())

    def make_task(self, generator: torch.Generator) -> nn.Module:
        return TaskState(hash=self._draw_hash(generator))

    def _hash_of(self, task: TaskState) -> Tensor:
        return task.hash

    def vector_of(self, task: TaskState) -> Tensor:
        return task.hash.flatten()

    def penalty(self, labels: Sequence[int]) -> Tensor:
        return (
            self.hash_penalty * torch.stack([self.task(label).hash.square().sum() for label in labels]).sum()
        )
