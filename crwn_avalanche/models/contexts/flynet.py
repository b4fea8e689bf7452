"""FlyNet: one wide, fixed, random layer whose units each task scales by its context."""

from collections.abc import Sequence
from typing import Unpack

import torch
from torch import Tensor, nn

from crwn_avalanche._utils.errors import check_choice
from crwn_avalanche._utils.memory import check_memory
from crwn_avalanche._utils.registry import register
from crwn_avalanche.features.backbones.backbone import BackboneOptions
from crwn_avalanche.features.encoders import count_units
from crwn_avalanche.features.encoders.base import Encoder
from crwn_avalanche.models.encoded import EncodedModel
from crwn_avalanche.models.recipe import Recipe
from crwn_avalanche.models.tasks import TaskState

# Chosen on validation data, for inputs of unit variance.
_RATES = {"local": 0.6, "pooled": 0.5, "gaussian": 1.0, "patches": 0.3}


@register("model")
class FlyNet(EncodedModel):
    """One wide, fixed, random layer and a fixed read-out, with a learned context of gains for each task.

    It computes ``y = α R (v ⊙ relu(Cx))``, with ``C`` and ``R`` fixed. Without arguments it is the paper's FlyNet
    10d.

    Args:
        expansion: Units for each input: 10 makes "10d".
        units: The number of units, in place of ``expansion``.
        encoder: ``paper`` (sums of 7 random inputs, less their mean over the units), ``local`` (differences
            of nearby pixels), ``pooled`` (two layers of pooled random filters), ``patches`` (the same with
            filters drawn from the first task's images, for photographs) or ``gaussian`` (dense).
            All but the paper's bring a recipe of their own: Adam with warm-up and decay, for 3 epochs.
        start: How a context begins: ``random``, or ``zero``, where ``α`` stays 1. By default it is random
            for the paper's encoder and zero for the others.
        **options: A frozen backbone and its settings, as for ``ContinualModel``.

    Examples:
        >>> model = crwn.FlyNet((1, 8, 8), num_classes=3, expansion=2)
        >>> model.add_task(0)
        >>> model(torch.zeros(5, 1, 8, 8), 0).shape, model.parameters_per_task(0)
        (torch.Size([5, 3]), 129)

    """

    encoder: Encoder
    readout: Tensor

    def __init__(
        self,
        input_shape: Sequence[int] | int = (1, 28, 28),
        num_classes: int = 10,
        *,
        expansion: int = 10,
        units: int | None = None,
        encoder: str = "paper",
        start: str | None = None,
        seed: int = 0,
        **options: Unpack[BackboneOptions],
    ) -> None:
        super().__init__(input_shape, num_classes, seed=seed, **options)
        if start is None:
            start = "random" if encoder == "paper" else "zero"
        self.start = start
        check_choice("start", self.start, ("random", "zero"))
        self.units = count_units(self.feature_shape, expansion, units)
        # The read-out, its scaled copy and that copy's gradient, and the activations of a batch.
        check_memory(f"a model of {self.units:,} units", 4 * self.units * (3 * num_classes + 160))
        self._add_encoder(encoder, self.units)
        self.units = self.size
        readout = torch.rand(num_classes, self.units, generator=self.generator("readout"))
        self.register_buffer("readout", (2 * readout - 1) * self.units**-0.5)
        if encoder in _RATES:
            self.default_recipe = Recipe(
                optimizer="adam", lr=_RATES[encoder], schedule="linear", warmup_steps=30, epochs=3
            )

    def make_task(self, generator: torch.Generator) -> nn.Module:
        if self.start == "zero":
            # At the rates that suit v, a trained α would swing the whole context about.
            return TaskState(alpha=torch.ones(()), v=nn.Parameter(torch.zeros(self.units)))
        v = torch.randn(self.units, generator=generator) * (2 / (self.units + 1)) ** 0.5
        return TaskState(alpha=nn.Parameter(torch.randn((), generator=generator)), v=nn.Parameter(v))

    def vector_of(self, task: TaskState) -> Tensor:
        return task.alpha * task.v

    def hidden(self, features: Tensor) -> Tensor:
        """Return the units' activations ``(batch, units)``, given the result of ``encode``."""
        return self.encoder(features)

    def projection(self) -> Tensor:
        """Return the dense ``C (units, inputs)``, with the paper's mean or the local encoder's blur folded in."""
        return self.encoder.projection()

    def forward_task(self, features: Tensor, task: TaskState) -> Tensor:
        return self.encoder.read_with_context(features, self.readout, self.vector_of(task))
