"""Users' transforms of one image: as a config spells them, applied with checks, and as augmentation."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError, check_choice
from crwn_avalanche.data.images import pixels_of
from crwn_avalanche.data.preprocessing import Preprocessing, as_floats, conform

Steps = list[Callable[[Any], Any]]


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """A function from a model's input to a random variant of it, drawn from the global generators."""

    steps: Steps
    preprocessing: Preprocessing

    def __call__(self, example: Tensor) -> Tensor:
        values = self.preprocessing.restore(example[None])[0]
        values = applied(self.steps, values, "the augmentation", "an example after the augmentation")
        return self.preprocessing.normalise(values[None])[0]


def applied(steps: Steps, example: Tensor, name: str, result: str) -> Tensor:
    """Apply steps to an example and restore its shape. An error calls them ``name``, and it ``result``."""
    shape = tuple(example.shape)
    outcome: Any = example
    try:
        for step in steps:
            outcome = step(outcome)
    except Exception as error:
        raise CRWNError(
            f"{name} failed: {error}. It gets one example, a float tensor of shape {shape}."
        ) from error
    if isinstance(outcome, Image.Image):
        outcome = pixels_of(outcome, result)
    if not isinstance(outcome, Tensor | np.ndarray):
        raise CRWNError(f"{name} must return a tensor, not a {type(outcome).__name__}")
    values = torch.as_tensor(outcome.copy() if isinstance(outcome, np.ndarray) else outcome).detach()
    if not values.isfinite().all():
        raise CRWNError(f"{result} holds NaN or infinity")
    return conform(as_floats(values).float()[None], shape, result)[0]


def steps_of(transform: Any) -> Steps:
    """Make a list of callables from None, a callable, a config's torchvision transform, or a list of these."""
    if transform is None:
        return []
    if isinstance(transform, list | tuple):
        return [step for part in transform for step in steps_of(part)]
    if callable(transform):
        return [transform]
    arguments = dict(transform) if isinstance(transform, Mapping) else {"name": transform}
    name = arguments.pop("name", None)
    from torchvision.transforms import v2  # seconds to import, and only configs need it

    known = {
        key: kind
        for key, kind in vars(v2).items()
        if isinstance(kind, type) and issubclass(kind, v2.Transform)
    }
    check_choice("the name of a transform", name, known)
    try:
        return [known[name](**arguments)]
    except (TypeError, ValueError) as error:
        raise CRWNError(f"cannot make the transform {name} from {arguments}: {error}") from None
