"""The standalone network that ``merge`` returns, with one task folded in."""

import dataclasses

import torch
from torch import Tensor, nn

from crwn_avalanche.data.preprocessing import Preprocessing
from crwn_avalanche.features.backbones.base import Network
from crwn_avalanche.features.encoders.base import exporting


def network_inputs(source: Network, x: Tensor, preprocessing: Preprocessing | None) -> Tensor:
    """Convert a model's inputs, which went through ``preprocessing``, to what the network takes."""
    if source.transform is None:
        return x
    if preprocessing is not None and preprocessing.pixels:
        x = source.transform(preprocessing.restore(x))
    else:
        x = source.transform(x, pixels=False)
    return x if exporting() else x.contiguous(memory_format=torch.channels_last)


class PlainNetwork(nn.Module):
    """A network with one task merged in, from inputs ``(batch, *input_shape)`` to logits ``(batch, classes)``.

    Attributes:
        network: A module of the original's class, with the same layers and the same keys in its ``state_dict``.
        head: An ``nn.Linear`` on its features.
    """

    def __init__(self, source: Network, head: nn.Linear, preprocessing: Preprocessing | None) -> None:
        super().__init__()
        self.network, self.head = source.module, head
        self._source, self._preprocessing = source, preprocessing

    def forward(self, x: Tensor) -> Tensor:
        source = dataclasses.replace(self._source, module=self.network)  # a user may have wrapped it
        return self.head(source.read(network_inputs(source, x, self._preprocessing))[0])
