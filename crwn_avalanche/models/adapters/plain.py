"""A network with one task built in."""

import dataclasses

import torch
from torch import Tensor, nn

from crwn_avalanche.data.preprocessing import Preprocessing
from crwn_avalanche.features.backbones.base import Network
from crwn_avalanche.features.encoders.base import exporting


def shown(source: Network, x: Tensor, preprocessing: Preprocessing | None) -> Tensor:
    """A model's inputs as the network takes them. ``preprocessing`` is what they went through."""
    if source.view is None:
        return x
    if preprocessing is not None and preprocessing.pixels:
        x = source.view(preprocessing.restore(x))
    else:
        x = source.view(x, pixels=False)
    return x if exporting() else x.contiguous(memory_format=torch.channels_last)


class PlainNetwork(nn.Module):
    """What ``merge`` returns: from the model's inputs ``(batch, *input_shape)`` to logits ``(batch, classes)``.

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
        return self.head(source.read(shown(source, x, self._preprocessing))[0])
