"""A pretrained network's preprocessing as tensor operations, which run in batches, on any device and in ONNX."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche.data.preprocessing import Preprocessing


@dataclasses.dataclass(frozen=True)
class ImageTransform:
    """Resizes images, crops their centre, and normalises them, as a named network expects.

    Attributes:
        shape: The channels, height and width that the network gets.
        interpolation: ``bilinear``, ``bicubic`` or ``nearest-exact``.
        crop: The share of each side that is kept. Without one, the whole image is stretched to ``shape``.
        squash: Stretch before cropping, where otherwise the image keeps its proportions.
        antialias: Filter as Pillow does, which is what the networks were trained with.
        round_margin: Halve an odd margin by ``round``, as torchvision does, instead of rounding down.
        bgr: Reverse the channels before normalising.
    """

    shape: tuple[int, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str = "bilinear"
    crop: float | None = None
    squash: bool = False
    antialias: bool = True
    round_margin: bool = False
    bgr: bool = False

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "ImageTransform":
        return cls(**{**stored, **{key: tuple(stored[key]) for key in ("shape", "mean", "std")}})

    def overridden(self, size: int | None, crop: bool | float | None) -> "ImageTransform":
        """Return a copy with the user's ``backbone_size`` and ``backbone_crop``."""
        transform = self if size is None else dataclasses.replace(self, shape=(self.shape[0], size, size))
        return (
            transform if crop is None or crop is True else dataclasses.replace(transform, crop=crop or None)
        )

    @property
    def resized(self) -> list[int]:
        """The smallest height and width that an image is resized to before it is cropped."""
        return [int(side / (self.crop or 1)) for side in self.shape[1:]]

    def __call__(self, images: Tensor, pixels: bool = True) -> Tensor:
        """Transform a batch of images. Unless their values are ``pixels`` from 0 to 1, they count as normalised."""
        (channels, height, width), size = self.shape, self.resized
        if self.crop is not None and not self.squash:
            scale = max(size[0] / images.shape[2], size[1] / images.shape[3])
            size = [int(side * scale + 1e-6) for side in images.shape[2:]]
        images = F.interpolate(images, size=size, mode=self.interpolation, antialias=self.antialias)
        margins = size[0] - height, size[1] - width
        top, left = (round(margin / 2) if self.round_margin else margin // 2 for margin in margins)
        images = images[:, :, top : top + height, left : left + width].expand(-1, channels, -1, -1)
        if not pixels:
            return images
        # A bicubic filter overshoots, which the 8 bits of the network's training images cut off.
        images = (images.flip(1) if self.bgr else images).clamp(0, 1)
        return Preprocessing(self.shape, self.mean, self.std).normalise(images)
