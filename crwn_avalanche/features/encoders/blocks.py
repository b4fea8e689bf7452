"""Encoders for a pretrained network's features."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche._utils.memory import check_memory
from crwn_avalanche._utils.registry import register
from crwn_avalanche.features.encoders.base import Encoder

# Chosen on validation data. Random units gain nothing from the earlier blocks, but a linear read-out of them does.
_MIXED_PARTS = 2
_LINEAR_WEIGHT = 1.5
_SECOND_WEIGHT = 0.5


@register("encoder", "blocks")
class BlocksEncoder(Encoder):
    """Concatenates ``units`` random ReLU features of a backbone's first two outputs with all of its outputs.

    Each output is brought to unit length first, so the scale of a network's features does not matter.
    """

    weight: Tensor

    def __init__(self, shape: Sequence[int], units: int, generator: torch.Generator) -> None:
        inputs = math.prod(shape)
        super().__init__(units + inputs)
        check_memory(f"an encoder of {units:,} × {inputs:,}", 4 * units * inputs)
        self.register_buffer("weight", torch.randn(inputs, units, generator=generator))
        self.widths = [inputs]

    def take_parts(self, widths: Sequence[int]) -> None:
        self.widths = list(widths)
        self.weight = self.weight[: sum(widths[:_MIXED_PARTS])].clone()

    def forward(self, features: Tensor) -> Tensor:
        parts = [F.normalize(part) for part in features.to(self.weight.dtype).split(self.widths, 1)]
        random = self._random(parts[:_MIXED_PARTS])
        return torch.cat([random, *(_LINEAR_WEIGHT * part for part in parts)], 1)

    def _random(self, parts: list[Tensor]) -> Tensor:
        # The factor gives the random features about unit length too.
        mixed = F.normalize(torch.cat(parts, 1)) * (2 / self.weight.shape[1]) ** 0.5
        return (mixed @ self.weight).relu_()


@register("encoder", "squares")
class SquaresEncoder(BlocksEncoder):
    """A ``blocks`` encoder whose random units are squared projections, with the second output at half weight.

    A rectifier spreads a unit over all even powers of the features. A few thousand units cannot even span the second
    powers, so it pays to spend them on those alone.
    """

    def _random(self, parts: list[Tensor]) -> Tensor:
        mixed = F.normalize(torch.cat([parts[0], *(_SECOND_WEIGHT * part for part in parts[1:])], 1))
        # A standard normal's fourth moment is 3, so these features have about unit length too.
        return (mixed * (3 * self.weight.shape[1]) ** -0.25 @ self.weight).square()
