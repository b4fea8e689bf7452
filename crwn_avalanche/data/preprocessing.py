"""Turning pixels into a model's input, alike in training, in ``predict`` and in the ONNX graph."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche._utils.devices import moved
from crwn_avalanche._utils.errors import CRWNError

# MNIST's, and the default for all pixels. They are not measured on the user's data, because a context fits
# only a model whose inputs are normalised like its own.
MEAN, DEVIATION = 0.1307, 0.3081


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Bring examples to ``shape``, then subtract ``mean`` and divide by ``std``.

    Attributes:
        shape: ``(channels, height, width)``, or ``(features,)``.
        mean: One value, or one for each channel (or feature).
        std: The same.
        pixels: Whether the values before normalising run from 0 (black) to 1 (white). If they do not,
            nothing says how an image file would become an input.
    """

    shape: tuple[int, ...]
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    pixels: bool = True

    def __post_init__(self) -> None:
        for name, values in (("mean", self.mean), ("std", self.std)):
            if not all(isinstance(value, numbers.Real) and math.isfinite(value) for value in values):
                raise CRWNError(f"{name} must hold finite numbers, not {list(values)}")
            if len(values) not in (1, self.shape[0]):
                raise CRWNError(f"{name} has {len(values)} values, but the inputs have shape {self.shape}")
        if min(self.std) <= 0:
            raise CRWNError(f"std must be above 0, not {list(self.std)}")

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Preprocessing":
        shape, mean, std = (tuple(stored[key]) for key in ("shape", "mean", "std"))
        return cls(shape, mean, std, stored.get("pixels", True))

    def to_json(self) -> dict[str, Any]:
        stored = {"shape": list(self.shape), "mean": list(self.mean), "std": list(self.std)}
        return stored if self.pixels else {**stored, "pixels": False}

    @property
    def takes_images(self) -> bool:
        return self.pixels and len(self.shape) == 3 and self.shape[0] in (1, 3)

    def normalise(self, batch: Tensor) -> Tensor:
        return (batch - _per_channel(self.mean, batch)) / _per_channel(self.std, batch)

    def normalise_(self, batch: Tensor) -> Tensor:
        """Normalise in place."""
        return batch.sub_(_per_channel(self.mean, batch)).div_(_per_channel(self.std, batch))

    def restore(self, batch: Tensor) -> Tensor:
        """Undo ``normalise``."""
        return batch * _per_channel(self.std, batch) + _per_channel(self.mean, batch)


def _per_channel(values: Sequence[float], batch: Tensor) -> Tensor | float:
    if len(values) == 1:
        return values[0]
    column = torch.tensor(values, dtype=batch.dtype).reshape(-1, *[1] * (batch.ndim - 2))
    return moved(column, batch.device)


def conform(batch: Tensor, shape: Sequence[int], where: str) -> Tensor:
    """Give a batch of images these channels and this size. ``where`` names them in an error."""
    if batch.shape[1:] == tuple(shape):
        return batch
    if batch.ndim == 4 and len(shape) == 3:
        if batch.shape[1] == 4 and shape[0] in (1, 3):
            batch = on_white(batch[:, :3], batch[:, 3:])
        if batch.shape[1] == 3 and shape[0] == 1:
            red, green, blue = batch.split(1, dim=1)
            # Rec. 601 luma, arranged so that a grey pixel keeps its exact value.
            batch = green + 0.299 * (red - green) + 0.114 * (blue - green)
        if batch.shape[1] in (1, shape[0]):
            batch = batch if batch.shape[2:] == tuple(shape[1:]) else resize(batch, shape[1:])
            return batch.expand(-1, *shape)
    raise CRWNError(f"{where} has shape {tuple(batch.shape[1:])}, which cannot be made into {tuple(shape)}")


def resize(batch: Tensor, size: Sequence[int]) -> Tensor:
    """Stretch to ``size``, so that nothing is cut away."""
    return F.interpolate(batch, size=tuple(size), mode="bilinear", antialias=True)


def on_white(colour: Tensor, alpha: Tensor) -> Tensor:
    return colour * alpha + (1 - alpha)


def as_floats(values: Tensor) -> Tensor:
    return values.float().div_(255) if values.dtype == torch.uint8 else values
