"""Tasks that each rotate the images by an angle of their own."""

import functools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError, check_int, check_number
from crwn_avalanche._utils.memory import check_memory
from crwn_avalanche.data.splitters import Base, NamedTask


def rotated(base: Base, angles: Sequence[float]) -> Iterable[NamedTask]:
    if len(base.shape) != 3:
        raise CRWNError(f"only images can be rotated, and these examples have the shape {base.shape}")
    return ((f"{angle:g}°", base.with_transform(functools.partial(rotate, angle=angle))) for angle in angles)


def angles_of(n_experiences: int | None, step: float, angles: Sequence[float] | None) -> list[float]:
    """Return the first of ``angles``, or of the multiples of ``step``; by default all, or one full turn."""
    if n_experiences is not None:
        check_int("n_experiences", n_experiences)
    if angles is None:
        check_number("step", step)
        count = n_experiences or max(360 / step, 1)
        check_memory(f"the accuracy matrix of {count:,.0f} tasks", 8.0 * count * count)
        angles = [step * t for t in range(round(count))]
    elif n_experiences is not None and n_experiences > len(angles):
        raise CRWNError(f"n_experiences is {n_experiences}, but only {len(angles)} angles were given")
    degrees = [float(angle) for angle in angles[:n_experiences]]
    if not degrees or not all(map(math.isfinite, degrees)):
        raise CRWNError(f"angles must be one or more finite numbers, not {degrees}")
    return degrees


def rotate(images: Tensor, indices: Tensor, *, angle: float) -> Tensor:
    """Turn ``images (..., height, width)`` counter-clockwise, exactly as torchvision's ``rotate`` does."""
    source, inside = _pixel_map(angle, *images.shape[-2:], images.device)
    planes = images.reshape(-1, len(source))
    return planes.index_select(1, source).mul_(inside).view_as(images)


@functools.lru_cache(maxsize=512)
def _pixel_map(angle: float, height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Turn an image of pixel numbers once: where each pixel comes from, and whether that is inside."""
    from torchvision.transforms.functional import rotate  # slow to import, and `load` never needs it

    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        numbers = torch.arange(1, height * width + 1, dtype=torch.float32).view(1, height, width)
        turned = rotate(numbers, angle).flatten().int().to(device)
        return (turned - 1).clamp_min(0), (turned > 0).float()
