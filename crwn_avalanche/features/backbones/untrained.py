"""Build a network with random weights: one of torchvision's or Avalanche's by name, or one of the user's."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torchvision import models

from crwn_avalanche._utils.errors import CRWNError, check_choice
from crwn_avalanche.features.backbones.base import library

# What constructors call the number of classes and the shape or size of an input.
FROM_DATA = ("num_classes", "nclasses", "n_classes", "input_shape", "input_size")
_AVALANCHES = ("SlimResNet18", "SimpleMLP", "SimpleCNN")


def is_untrained(name: object) -> bool:
    """Return whether this is a name such as ``torchvision/resnet18`` or ``avalanche/SlimResNet18``."""
    return isinstance(name, str) and name.startswith(("torchvision/", "avalanche/"))


def untrained_network(name: str, input_shape: Sequence[int], num_classes: int) -> nn.Module:
    owner, _, network = name.partition("/")
    check_choice(
        f"a network of {owner}", network, _AVALANCHES if owner == "avalanche" else models.list_models(models)
    )
    if owner == "avalanche":
        return module_for(getattr(library("avalanche.models"), network), input_shape, num_classes)
    return models.get_model(network, num_classes=num_classes)


def module_for(
    build: Callable, input_shape: Sequence[int], num_classes: int, /, **arguments: Any
) -> nn.Module:
    """Call a module's class or function, with those of the data's sizes that it has a parameter for."""
    sizes = (num_classes, num_classes, num_classes, tuple(input_shape), math.prod(input_shape))
    wanted = inspect.signature(build).parameters
    module = build(
        **{key: size for key, size in zip(FROM_DATA, sizes, strict=True) if key in wanted}, **arguments
    )
    if not isinstance(module, nn.Module):
        raise CRWNError(f"{build.__name__} must give a torch module, but gave a {type(module).__name__}")
    return module
