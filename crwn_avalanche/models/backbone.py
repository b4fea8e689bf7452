"""A frozen network in front of a model."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Backbone(nn.Module):
    """Turns ``(batch, *input_shape)`` into flat features and never trains, batch statistics included."""

    def __init__(self, network: nn.Module | str, input_shape: Sequence[int]) -> None:
        super().__init__()
        assert isinstance(network, nn.Module)
        self.network = network.requires_grad_(False).eval()
        self.output_shape = tuple(self(torch.zeros(1, *input_shape)).shape[1:])

    def train(self, mode: bool = True) -> "Backbone":
        return super().train(False)

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        return self.network(x).flatten(1)
