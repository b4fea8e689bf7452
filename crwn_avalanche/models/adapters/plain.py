"""The standalone network that ``merge`` returns, with one task folded in."""

import dataclasses

from torch import Tensor, nn

from crwn_avalanche.data.preprocessing import Preprocessing
from crwn_avalanche.features.backbones.base import Network, network_inputs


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
