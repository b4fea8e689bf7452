"""Temporary changes to a network: replaced weights, and gains on its layers' outputs."""

import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from crwn_avalanche.models.adapters.tracing import Layer, own_tensors

Gains = Sequence[tuple[Layer, Tensor]]

# A lock cannot be copied or pickled, so it is kept beside the network.
_LOCKS: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


@contextmanager
def changed(network: nn.Module, weights: Mapping[str, Any] = {}, gains: Gains = ()) -> Iterator[ExitStack]:
    """Lock the network for this thread, apply the changes, and undo them on exit.

    Yields an ``ExitStack``, on which the caller may enter hooks that are to be removed with the changes.

    Args:
        weights: By dotted name, tensors that stand in for the network's own, or a function for a layer's ``forward``.
        gains: Layers whose outputs are multiplied, each by its ``(width,)``.
    """
    with _LOCKS.setdefault(network, threading.RLock()), ExitStack() as undo:
        for key, tensor in weights.items():
            owner, _, name = key.rpartition(".")
            # This shadows the parameter and leaves it registered. `functional_call` would swap it out, under the
            # eyes of other threads that are computing their task's weights from it, and cannot replace a `forward`.
            attributes = vars(network.get_submodule(owner))
            attributes[name] = tensor
            undo.callback(attributes.pop, name)
        for layer, gain in gains:
            hook = partial(_multiply, gain, layer.axis)
            undo.enter_context(network.get_submodule(layer.name).register_forward_hook(hook))
        yield undo


def _multiply(gain: Tensor, axis: int, module: nn.Module, arguments: Any, output: Tensor) -> Tensor:
    return output * _along(gain.to(output.dtype), axis % output.ndim, output.ndim)


def _along(gain: Tensor, axis: int, ndim: int) -> Tensor:
    return gain.reshape(-1, *[1] * (ndim - 1 - axis))


def folded(
    module: nn.Module, gain: Tensor, prefix: str = "", weights: Mapping[str, Tensor] = {}
) -> dict[str, Tensor]:
    """Return the module's weight and bias with each output channel times its gain, keyed by ``prefix.name``.

    A tensor that ``weights`` has under such a key is used in place of the module's own.
    """
    own = {f"{prefix}.{name}".lstrip("."): tensor for name, tensor in own_tensors(module).items()}
    return {key: weights.get(key, tensor) * _along(gain, 0, tensor.ndim) for key, tensor in own.items()}


def replace_weights(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Give the network frozen copies of these tensors for good, by dotted name."""
    for key, tensor in weights.items():
        owner, _, name = key.rpartition(".")
        module, new = network.get_submodule(owner), tensor.detach().clone()
        # A new tensor, because two layers that share their weights are changed in different ways.
        setattr(
            module, name, nn.Parameter(new, False) if isinstance(getattr(module, name), nn.Parameter) else new
        )


@torch.no_grad()
def can_fold(module: nn.Module, layer: Layer) -> bool:
    """Return whether ``folded`` weights equal a gain on the output, by trying both on the layer's ``example``.

    Its type does not tell: a convolution that standardises its weights would undo the gain.
    """
    tensors = own_tensors(module)
    if "weight" not in tensors or any(tensor.shape[:1] != (layer.width,) for tensor in tensors.values()):
        return False
    arguments, named = layer.example
    gain = torch.linspace(0.5, 2, layer.width).to(tensors["weight"])
    wanted = _multiply(gain, layer.axis, module, arguments, module(*arguments, **named))
    with changed(module, folded(module, gain)):
        return bool((module(*arguments, **named) - wanted).norm() <= 0.02 * wanted.norm())
