"""Running a network with other weights, or with gains on its layers' outputs, and leaving it as it was."""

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
    """Within this, the network is one thread's alone. What is entered on the result ends with it.

    Args:
        weights: By dotted name, tensors that stand in for the network's own, or a function for a layer's ``forward``.
        gains: Layers whose outputs are multiplied, each by its ``(width,)``.
    """
    with _LOCKS.setdefault(network, threading.RLock()), ExitStack() as undo:
        for key, tensor in weights.items():
            owner, _, name = key.rpartition(".")
            # `functional_call` reaches `forward` alone, and timm's networks are read through other methods.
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
    """The module's weight and bias with each output channel times its gain, under ``prefix`` and their names.

    What ``weights`` has under such a name stands in for the module's own.
    """
    own = {f"{prefix}.{name}".lstrip("."): tensor for name, tensor in own_tensors(module).items()}
    return {key: weights.get(key, tensor) * _along(gain, 0, tensor.ndim) for key, tensor in own.items()}


@torch.no_grad()
def can_fold(module: nn.Module, layer: Layer) -> bool:
    """Whether ``folded`` weights give what a gain on the output gives, on the layer's ``example``.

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
