"""The dense encoder of the theory, for inputs of any kind."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche._utils.memory import check_memory
from crwn_avalanche._utils.registry import register
from crwn_avalanche.features.encoders.base import Encoder


@register("encoder", "gaussian")
class GaussianEncoder(Encoder):
    """Dense random ReLU features: ``relu(Cx)`` with ``C ~ N(0, 1 / inputs)``."""

    weight: Tensor

    def __init__(self, shape: Sequence[int], units: int, generator: torch.Generator) -> None:
        super().__init__(units)
        inputs = math.prod(shape)
        check_memory(f"a Gaussian encoder of {units:,} × {inputs:,}", 4 * units * inputs)
        self.register_buffer("weight", torch.randn(units, inputs, generator=generator).div_(inputs**0.5))

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features.to(self.weight.dtype), self.weight).relu_()

    def projection(self) -> Tensor:
        return self.weight.clone()
