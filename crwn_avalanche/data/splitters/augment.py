"""AugmentMNIST's transforms, on whole batches, with a fixed draw for each image.

Each takes ``images (n, height, width)`` in [0, 1] and their ``indices`` in the data.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche._utils.seeding import derive_seed, generator
from crwn_avalanche.data.sources import BatchTransform
from crwn_avalanche.data.splitters import Base, NamedTask
from crwn_avalanche.data.tasks import OnDevices


def flip_horizontally(images: Tensor, indices: Tensor) -> Tensor:
    return images.flip(2)


def flip_vertically(images: Tensor, indices: Tensor) -> Tensor:
    return images.flip(1)


def invert(images: Tensor, indices: Tensor) -> Tensor:
    return 1 - images


class RandomTransform:
    """A transform that draws for all ``count`` images at first use, so each is the same in any batch."""

    def __init__(self, count: int, height: int, width: int, seed: int) -> None:
        self.count, self.height, self.width, self.seed = count, height, width, seed

    @functools.cached_property
    def settings(self) -> OnDevices:
        return OnDevices(self.draw(generator(self.seed)))

    def __call__(self, images: Tensor, indices: Tensor) -> Tensor:
        return self.apply(images, self.settings.on(images.device)[indices])

    def draw(self, draws: torch.Generator) -> Tensor:
        raise NotImplementedError

    def apply(self, images: Tensor, settings: Tensor) -> Tensor:
        raise NotImplementedError

    def _boxes(self, draws: torch.Generator, scale: tuple, ratio: tuple, margin: int) -> Tensor:
        """Draw top, left, height and width: the first of ten tries that fits with ``margin`` to spare."""
        tries = torch.empty(self.count, 10)
        area = tries.clone().uniform_(*scale, generator=draws) * self.height * self.width
        aspect = tries.uniform_(*map(math.log, ratio), generator=draws).exp()
        sizes = torch.stack([area * aspect, area / aspect], 2).sqrt().round()
        room = torch.tensor([self.height, self.width])
        first = (sizes <= room - margin).all(2).byte().argmax(1)
        size = sizes[torch.arange(self.count), first].clamp_min(1).minimum(room)
        corner = (torch.rand(self.count, 2, generator=draws) * (room - size + 1)).floor()
        return torch.cat([corner.minimum(room - size), size], 1)

    def _axes(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return row numbers ``(1, height, 1)`` and column numbers ``(1, 1, width)``."""
        rows, columns = torch.arange(self.height, device=device), torch.arange(self.width, device=device)
        return rows[None, :, None], columns[None, None, :]

    def _sample(self, images: Tensor, y: Tensor, x: Tensor) -> Tensor:
        """Sample bilinearly, at coordinates in which the first pixel spans 0 to 1."""
        grid = torch.stack(torch.broadcast_tensors(2 * x / self.width - 1, 2 * y / self.height - 1), 3)
        return F.grid_sample(images[:, None], grid, align_corners=False)[:, 0]


class Blur(RandomTransform):
    """A Gaussian kernel of 5 pixels with a deviation drawn from 0.1 to 2. Settings: the kernel."""

    def draw(self, draws: torch.Generator) -> Tensor:
        deviation = torch.empty(self.count, 1).uniform_(0.1, 2.0, generator=draws)
        return (-0.5 * (torch.arange(-2, 3) / deviation) ** 2).softmax(1)

    def apply(self, images: Tensor, settings: Tensor) -> Tensor:
        images = F.pad(images, (2, 2, 2, 2), mode="reflect")
        for axis, size in ((1, self.height), (2, self.width)):
            taps = [images.narrow(axis, tap, size) * settings[:, tap, None, None] for tap in range(5)]
            images = functools.reduce(torch.add, taps)
        return images


class Perspective(RandomTransform):
    """A distortion that moves each corner inwards by up to a quarter side. Settings: the homography."""

    def corners(self, draws: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return the image's corners as ``(x, y)``, and where they go: both ``(count, 4, 2)``."""
        side = torch.tensor([self.width, self.height])
        far = torch.tensor([[0, 0], [1, 0], [1, 1], [0, 1]])
        start = (far * (side - 1)).expand(self.count, 4, 2).double()
        shift = (torch.rand(self.count, 4, 2, generator=draws) * (side // 4 + 1)).floor()
        return start, start + shift * (1 - 2 * far)

    def draw(self, draws: torch.Generator) -> Tensor:
        start, end = self.corners(draws)
        points = F.pad(end, (0, 1), value=1.0)
        blank = torch.zeros_like(points)
        for_x = torch.cat([points, blank, -start[..., :1] * end], 2)
        for_y = torch.cat([blank, points, -start[..., 1:] * end], 2)
        return torch.linalg.solve(torch.cat([for_x, for_y], 1), start.mT.flatten(1)).float()

    def apply(self, images: Tensor, settings: Tensor) -> Tensor:
        a, b, c, d, e, f, g, h = settings.T[:, :, None, None]
        y, x = (axis + 0.5 for axis in self._axes(images.device))
        depth = g * x + h * y + 1
        return self._sample(images, (d * x + e * y + f) / depth, (a * x + b * y + c) / depth)


class Erase(RandomTransform):
    """A black box over 2% to 33% of the image, with sides in a ratio of 0.3 to 3.3. Settings: the box."""

    def draw(self, draws: torch.Generator) -> Tensor:
        return self._boxes(draws, scale=(0.02, 0.33), ratio=(0.3, 3.3), margin=1)

    def apply(self, images: Tensor, settings: Tensor) -> Tensor:
        top, left, height, width = settings.T[:, :, None, None]
        y, x = self._axes(images.device)
        return images.masked_fill(((y >= top) & (y < top + height)) & ((x >= left) & (x < left + width)), 0)


class ResizedCrop(RandomTransform):
    """A crop of 50% to 100%, with sides in a ratio of 3/4 to 4/3, enlarged again. Settings: the box."""

    def draw(self, draws: torch.Generator) -> Tensor:
        return self._boxes(draws, scale=(0.5, 1.0), ratio=(3 / 4, 4 / 3), margin=0)

    def apply(self, images: Tensor, settings: Tensor) -> Tensor:
        top, left, height, width = settings.T[:, :, None, None]
        y, x = self._axes(images.device)
        y = top + ((y + 0.5) * height / self.height).clamp_min(0.5).minimum(height - 0.5)
        x = left + ((x + 0.5) * width / self.width).clamp_min(0.5).minimum(width - 0.5)
        return self._sample(images, y, x)


AUGMENTATIONS: dict[str, Any] = {
    "original": None,
    "horizontal flip": flip_horizontally,
    "vertical flip": flip_vertically,
    "blur": Blur,
    "perspective": Perspective,
    "erasing": Erase,
    "invert": invert,
    "crop": ResizedCrop,
}


def augmented(base: Base) -> Iterable[NamedTask]:
    for name, kind in AUGMENTATIONS.items():
        splits = {}
        for split, subset in base.splits.items():
            seed = derive_seed(base.seed, split, name)
            transform = kind(len(subset.rows), *base.shape[1:], seed) if isinstance(kind, type) else kind
            splits[split] = subset._replace(
                transform=transform and functools.partial(_each_channel, transform)
            )
        yield name, splits


def _each_channel(transform: BatchTransform, images: Tensor, indices: Tensor) -> Tensor:
    return torch.stack([transform(plane, indices) for plane in images.unbind(1)], 1)
