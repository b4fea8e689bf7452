"""The means and deviations of a network's early channels, which tell an image's style more than its class."""

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from crwn_avalanche.features.encoders.base import exporting
from crwn_avalanche.models.adapters.changes import changed
from crwn_avalanche.models.adapters.tracing import Layer

# A router's fit grows with the square of the count, and a transformer's layers have thousands.
_CHANNELS = 128


class _StopForward(Exception):
    """Ends a forward pass once it has reached the last layer of interest."""


def early_layers(layers: Sequence[Layer], batch: int) -> list[Layer]:
    """Pick the convolutions or linear layers a quarter and half of the way through the network.

    In a ResNet-18, they take the first two stages' outputs.

    Args:
        batch: How many inputs were traced. Attention within windows has more rows than that.
    """
    products = [each for each in layers if each.kind == "product" and each.input_shape[:1] == (batch,)]
    if not products:
        return []
    return [products[place] for place in sorted({len(products) // 4, len(products) // 2})]


def early_statistics(network: nn.Module, layers: Sequence[Layer], run: Callable[[], Any]) -> Tensor:
    """Return the channel means and deviations ``(batch, n)`` of these layers' inputs during ``run``.

    The network's later layers do not run.
    """
    found: dict[str, Tensor] = {}

    def note(layer: Layer, module: nn.Module, arguments: tuple) -> None:
        found.setdefault(layer.name, _moments(arguments[0].movedim(layer.axis, 1)))
        if len(found) == len(layers) and not exporting():  # the exporter drops what nothing uses
            raise _StopForward

    with changed(network) as hooks, contextlib.suppress(_StopForward):
        for layer in layers:
            module = network.get_submodule(layer.name)
            hooks.enter_context(module.register_forward_pre_hook(partial(note, layer)))
        run()
    return torch.cat(list(found.values()), 1)


def _moments(x: Tensor) -> Tensor:
    """Return the mean and deviation over positions of ``(batch, channels, ...)``. A flat input is kept as it is."""
    x = x[:, :: math.ceil(x.shape[1] / _CHANNELS)].float()
    if x.ndim == 2:
        return x.clone()
    positions = list(range(2, x.ndim))
    mean = x.mean(positions, keepdim=True)
    return torch.cat([mean.flatten(1), (x - mean).square().mean(positions).sqrt()], 1)
