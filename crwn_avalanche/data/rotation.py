"""Rotation as a gather."""

import functools

import torch
from torch import Tensor


def rotate(images: Tensor, indices: Tensor, *, angle: float) -> Tensor:
    """``images (n, height, width)`` turned counter-clockwise, exactly as torchvision's ``rotate`` does."""
    source, inside = _pixel_map(angle, *images.shape[1:], images.device)
    return images.flatten(1).gather(1, source.expand(len(images), -1)).mul_(inside).view_as(images)


@functools.lru_cache(maxsize=512)
def _pixel_map(angle: float, height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Turn an image of pixel numbers once: where each pixel comes from, and whether that is inside."""
    from torchvision.transforms.functional import rotate  # slow to import, and `load` never needs it

    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        numbers = torch.arange(1, height * width + 1, dtype=torch.float32).view(1, height, width)
        turned = rotate(numbers, angle).flatten().long().to(device)
        return (turned - 1).clamp_min(0), (turned > 0).float()
