"""How a pretrained network wants to see an image."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError, check_int, check_memory
from crwn_avalanche.data.preprocessing import Preprocessing


@dataclasses.dataclass(frozen=True)
class View:
    """Resize, crop the centre, and normalise.

    Attributes:
        shape: The channels, height and width that the network gets.
        interpolation: ``bilinear`` or ``bicubic``.
        crop: The share of each side that is kept. Without one, the whole image is stretched to ``shape``.
        squash: Stretch before cropping, where otherwise the image keeps its proportions.
        antialias: Filter as Pillow does, which is what the networks were trained with.
    """

    shape: tuple[int, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str = "bilinear"
    crop: float | None = None
    squash: bool = False
    antialias: bool = True

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "View":
        return cls(**{**stored, **{key: tuple(stored[key]) for key in ("shape", "mean", "std")}})

    def overridden(self, size: int | None, crop: bool | float | None) -> "View":
        view = self
        if size is not None:
            check_int("backbone_size", size)
            check_memory(f"a backbone_size of {size:,}", 2**13 * size**2)
            view = dataclasses.replace(view, shape=(self.shape[0], size, size))
        if crop is None or crop is True:
            return view
        if crop is not False and not (isinstance(crop, int | float) and 0.1 <= crop <= 1):
            raise CRWNError(f"backbone_crop must be true, false or a share from 0.1 to 1, not {crop!r}")
        return dataclasses.replace(view, crop=crop or None)

    def plain(self) -> "View":
        """What models of format 1 were trained with: a bilinear stretch, whatever the network's config says."""
        return View(self.shape, self.mean, self.std, antialias=False)

    def __call__(self, images: Tensor, pixels: bool = True) -> Tensor:
        """Unless the values are ``pixels`` from 0 to 1, they count as normalised already."""
        channels, height, width = self.shape
        size = [height, width]
        if self.crop is not None:
            size = [int(side / self.crop) for side in size]
            if not self.squash:
                scale = max(size[0] / images.shape[2], size[1] / images.shape[3])
                size = [int(side * scale + 1e-6) for side in images.shape[2:]]
        images = F.interpolate(images, size=size, mode=self.interpolation, antialias=self.antialias)
        top, left = (size[0] - height) // 2, (size[1] - width) // 2
        images = images[:, :, top : top + height, left : left + width].expand(-1, channels, -1, -1)
        if not pixels:
            return images
        # A bicubic filter overshoots, which the 8 bits of the network's training images cut off.
        return Preprocessing(self.shape, self.mean, self.std).normalise(images.clamp(0, 1))
