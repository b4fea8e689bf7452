"""Measure a library's own preprocessing on probe images, so that no family of networks needs a rule of its own."""

import dataclasses
import itertools
import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from crwn_avalanche.features.backbones.transform import ImageTransform

# The root mean square, in pixel values from 0 to 1. A library rounds to 8 bits after each step, and we do not.
_TOLERANCE = 2 / 255


def probe_images(count: int, channels: int, height: int, width: int) -> Tensor:
    """Return smooth random images in 8 bits, with enough detail to show a shift by one pixel."""
    coarse = torch.rand(
        count, channels, 2 + height // 8, 2 + width // 8, generator=torch.Generator().manual_seed(0)
    )
    return (F.interpolate(coarse, (height, width), mode="bilinear") * 255).round() / 255


def measure_transform(
    process: Callable[[Image.Image], Tensor],
    channels: int = 3,
    stated_crop: float | None = None,
    own_crop: bool = True,
) -> ImageTransform:
    """Return the ``ImageTransform`` that does what a library's ``process`` does to an image, or raise a ``ValueError``.

    Args:
        stated_crop: The share that the network's config names. It carries over to other sizes more exactly
            than a measured one.
        own_crop: Whether the library's cropping will be used. If not, only a square image has to agree.
    """

    def theirs(pixels: Tensor) -> Tensor:
        values = (pixels * 255).round().byte().permute(1, 2, 0).squeeze(2).numpy()
        return process(Image.fromarray(values)).double()

    transform = _colours(theirs, channels)
    mean, std = (torch.tensor(values)[:, None, None] for values in (transform.mean, transform.std))
    ramp = theirs(torch.linspace(0, 1, 256).expand(channels, 256, 256)) * std + mean
    crops = [*([stated_crop] if stated_crop and stated_crop <= 1 else []), _share_kept(ramp)]
    candidates = [
        dataclasses.replace(
            transform, crop=crop, squash=squash, round_margin=rounds, interpolation=mode, antialias=antialias
        )
        for crop, squash, rounds, (mode, antialias) in itertools.product(
            dict.fromkeys(crops),
            (False, True),
            (False, True),
            (("bilinear", True), ("bicubic", True), ("nearest-exact", False)),
        )
    ]
    side = max(transform.shape[1:])
    # Several widths, since the two ways to halve a margin agree on most.
    widths = [int(side * factor) for factor in (1.5, 1.57, 1.66, 1.73, 1.81)]
    sizes = [(side + 9, side + 9), *((side + 9, width + 9) for width in widths)]
    probes = [probe_images(1, channels, *size) for size in sizes]
    wanted = [theirs(probe[0]) for probe in probes]

    def error(candidate: ImageTransform, count: int) -> float:
        errors = [
            float(((candidate(probe)[0] - target) * std).square().mean().sqrt())
            for probe, target in zip(probes[:count], wanted, strict=False)
            if target.shape == transform.shape
        ]
        return max(errors) if len(errors) == count else math.inf

    on_square = [error(candidate, 1) for candidate in candidates]
    if min(on_square) > _TOLERANCE:
        raise ValueError(
            "its preprocessing does more than resize, crop and normalise. Pass it as an nn.Module that "
            "preprocesses its inputs itself."
        )
    closest = [each for each, off in zip(candidates, on_square, strict=True) if off == min(on_square)]
    errors = [error(candidate, len(probes)) for candidate in closest]
    if min(errors) > _TOLERANCE and own_crop:
        raise ValueError(
            "its preprocessing pads an oblong image, or gives it another size than a square one. Set "
            "backbone_crop to false, which stretches every image."
        )
    return closest[errors.index(min(errors))]


def _colours(theirs: Callable[[Tensor], Tensor], channels: int) -> ImageTransform:
    """Read the shape, the normalisation and the order of channels off plain black, white and red images."""
    colours = torch.stack([torch.zeros(channels), torch.ones(channels), torch.eye(channels)[0]])
    outputs = [theirs(colour[:, None, None].expand(-1, 64, 64)) for colour in colours]
    shape = tuple(outputs[0].shape)
    black, white, red = (output[:, shape[1] // 2, shape[2] // 2] for output in outputs)
    # Six digits drop float32's noise, which would give the same network another key in the feature store.
    mean, std = (tuple(float(f"{x:.6g}") for x in part / (white - black)) for part in (0 - black, 1))
    return ImageTransform(shape, mean, std, bgr=bool((red - black).abs().argmax() != 0))


def _share_kept(ramp: Tensor) -> float:
    """Return the share of its width that is left of an image that ran evenly from black to white."""
    row, width = ramp[0, ramp.shape[1] // 2].numpy(), ramp.shape[2]
    inner = np.arange(width // 8, width - width // 8)  # filters bend the ramp at its ends
    slope = np.polyfit(inner, row[inner], 1)[0] * 255 / 256
    resized = max(round(1 / slope), width) if slope > 1e-6 else width
    # Rounded down, so that dividing by it gives `resized` again.
    return math.floor(1e6 * width / resized) / 1e6
