"""An encoder for photographs that needs no pretraining: its filters are patches of the first task's images."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche._utils.devices import without_autocast
from crwn_avalanche._utils.digests import tensors_digest
from crwn_avalanche._utils.memory import check_memory
from crwn_avalanche._utils.registry import register
from crwn_avalanche.features.chunks import in_chunks
from crwn_avalanche.features.encoders.base import Encoder, exporting, image_shape
from crwn_avalanche.features.store import FeatureStore

# All of these were chosen by held-out accuracy on CIFAR-100's training images.
_SIDE = 32
_FIRST_FILTERS, _FIRST_SIDE, _FIRST_DAMPING, _THRESHOLD = 128, 4, 0.03, 0.25
_SECOND_SIDE, _SECOND_DAMPING = 2, 3.0
# Second-layer patches keep their accuracy in this many principal directions, at an eighth of the cost.
_DIRECTIONS = 128
# Each third of the second layer's filters is pooled onto one of these grids. What is anywhere in the image
# says more than where it is, so this beats giving every filter four cells.
_GRIDS = ((1, 1), (2, 1), (2, 2))
_CELLS = sum(map(math.prod, _GRIDS))
_POSITIONS, _WINDOW = 8, 5
# Added under the root, whose slope at zero would blow rounding errors up.
_ROOT_FLOOR = 1e-4
# A few directions hold most of the features' variance, and would set the rate for a method with gradients.
# They are shrunk, but a first task of few images needs its strongest directions to tell its classes apart.
_SHRUNK_DIRECTIONS, _FEW_IMAGES, _IMAGES_A_DIRECTION = 128, 100, 7
_PATCHES = 20_000
_CPU_CHUNK, _LARGE_CHUNK = 4, 256


@register("encoder", "patches")
class PatchesEncoder(Encoder):
    """Two convolutional layers whose filters are whitened image patches.

    Each layer rectifies the responses with both signs, pools them and takes the square root.

    Images are brought to 32 × 32. An image's features are the mean of its own and its mirror's, less the first
    task's mean, and with that task's strongest principal directions shrunk to the level of the next one.
    They are zero until ``draw`` has been called, and pass no gradient back to the input.
    """

    costly = True
    first: Tensor
    first_bias: Tensor
    directions: Tensor
    directions_bias: Tensor
    second: Tensor
    mean: Tensor
    scale: Tensor
    loud: Tensor
    to_height: Tensor
    to_width: Tensor
    pools: Tensor

    def __init__(self, shape: Sequence[int], units: int, generator: torch.Generator) -> None:
        super().__init__(units)
        self.shape = channels, height, width = image_shape(shape)
        filters = math.ceil(units / (2 * _CELLS))
        check_memory(f"an encoder of {units:,} units", 16_000 * units)  # to measure them on a thousand images
        shapes = {
            "first": (_FIRST_FILTERS, channels, _FIRST_SIDE, _FIRST_SIDE),
            "first_bias": (_FIRST_FILTERS,),
            "directions": (_DIRECTIONS, 2 * _FIRST_FILTERS, _SECOND_SIDE, _SECOND_SIDE),
            "directions_bias": (_DIRECTIONS,),
            "second": (len(_GRIDS), _DIRECTIONS, filters),
            "mean": (units,),
            "scale": (),
            "loud": (min(_SHRUNK_DIRECTIONS, units), units),
        }
        for name, size in shapes.items():
            self.register_buffer(name, torch.zeros(size))
        fixed = {"to_height": _resizing(height), "to_width": _resizing(width).T, "pools": _pools()}
        for name, tensor in fixed.items():
            self.register_buffer(name, tensor, persistent=False)
        self._identify()

    def draw(self, x: Tensor, generator: torch.Generator) -> None:
        with without_autocast(x.device):
            images = self._images(x)
            patches, whitening, bias = _whitened_patches(images, _FIRST_SIDE, _FIRST_DAMPING, None, generator)
            filters = _filters(patches, _FIRST_FILTERS, generator)
            self.first.copy_((whitening @ filters).T.reshape(self.first.shape))
            self.first_bias.copy_(bias @ filters)
            below = torch.cat([self._first_layer(part) for part in images.split(32)])
            patches, whitening, bias = _whitened_patches(
                below, _SECOND_SIDE, _SECOND_DAMPING, _DIRECTIONS, generator
            )
            self.directions.copy_(whitening.T.reshape(self.directions.shape))
            self.directions_bias.copy_(bias)
            filters = _filters(patches, len(_GRIDS) * self.second.shape[2], generator)
            self.second.copy_(torch.stack(filters.chunk(len(_GRIDS), 1)))
        features = _in_chunks(self._features, x, _CPU_CHUNK)
        self.mean.copy_(features.mean(0))
        self.scale.copy_((features.sub_(self.mean).square().mean() + _ROOT_FLOOR).rsqrt())
        count = min(len(self.loud), max(len(x) - _FEW_IMAGES, 0) // _IMAGES_A_DIRECTION)
        self.loud[:count] = _shrinking_axes(features.mul_(self.scale), count)
        self._identify()

    @torch.no_grad()
    def prepare(self, x: Tensor) -> Tensor:
        if not self.drawn or not x.shape[0]:
            return x.new_zeros(x.shape[0], self.units)
        if exporting() or torch.compiler.is_compiling():  # a graph can neither count chunks nor look them up
            return self._whiten(self._features(x))

        def compute(new: Tensor) -> Tensor:
            return _in_chunks(self._whiten, _in_chunks(self._features, new, _CPU_CHUNK), _LARGE_CHUNK)

        if self.mean.dtype != torch.float32:  # the store holds no other type
            return compute(x)
        about = {"network": f"patches, {self.units:,} units", "precision": "float32"}
        return FeatureStore.of(self._identity).through(x, compute, about if self.storing else None)

    def forward(self, features: Tensor) -> Tensor:
        return features.to(self.mean.dtype)

    def _whiten(self, features: Tensor) -> Tensor:
        features = (features - self.mean) * self.scale
        return features - features @ self.loud.T @ self.loud

    def _images(self, x: Tensor) -> Tensor:
        return self.to_height @ x.reshape(-1, *self.shape) @ self.to_width

    def _first_layer(self, images: Tensor) -> Tensor:
        images = images if exporting() else images.contiguous(memory_format=torch.channels_last)
        responses = F.conv2d(images, self.first, self.first_bias)
        above = F.avg_pool2d(responses.clamp_min(_THRESHOLD), 5, 3)
        below = F.avg_pool2d(responses.clamp_max_(-_THRESHOLD), 5, 3)
        return _root(torch.cat([above, -below], 1) - _THRESHOLD)

    def _features(self, x: Tensor) -> Tensor:
        images = self._images(x)
        below = self._first_layer(torch.cat([images, images.flip(3)]))
        patches = F.conv2d(below, self.directions, self.directions_bias).flatten(2).transpose(1, 2)
        parts = []
        for filters, pools in zip(self.second, self.pools.split([*map(math.prod, _GRIDS)]), strict=True):
            above = pools @ (patches @ filters).relu_()
            # relu(-r) is relu(r) - r, and r itself can be pooled before it is filtered.
            both = torch.stack([above, above - pools @ patches @ filters], 3)
            parts.append(_root(both).flatten(1) * len(pools) ** -0.5)
        features = torch.cat(parts, 1)[:, : self.units]
        return features.reshape(2, -1, self.units).mean(0)

    def _identify(self) -> None:
        self.drawn = bool(self.scale)
        self._identity = tensors_digest(self.state_dict(), ["patches", list(self.shape)])

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if f"{prefix}scale" in state_dict:  # a single task's state has nothing for the encoder
            self._identify()


def _in_chunks(function: Callable[[Tensor], Tensor], x: Tensor, on_cpu: int) -> Tensor:
    def at_full_precision(chunk: Tensor) -> Tensor:
        with without_autocast(x.device):
            return function(chunk)

    return in_chunks(at_full_precision, x, on_cpu if x.is_cpu else _LARGE_CHUNK)


def _shrinking_axes(centred: Tensor, count: int) -> Tensor:
    """Return the rows ``L`` of a partial PCA whitening, ``f - f LᵀL``.

    It shrinks the deviation along the first ``count`` principal axes to that along the next one.
    """
    centred = centred.cpu().double()
    variances, mixes = torch.linalg.eigh(centred @ centred.T / len(centred))  # images are fewer than units
    # No axis goes below a unit's own deviation, or a task of a few repeated images would be wiped out.
    deviations = variances.flip(0).clamp_min(1).sqrt()
    axes = F.normalize(mixes.flip(1)[:, :count].T @ centred)
    return axes * (1 - deviations[count] / deviations[:count, None]).sqrt()


def _whitened_patches(
    images: Tensor, side: int, damping: float, directions: int | None, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """Draw random patches ``p``, and return ``p @ whitening + bias``, ``whitening`` and ``bias``.

    All three are float64, on the CPU.
    """
    windows = images.cpu().unfold(2, side, 1).unfold(3, side, 1)
    image, row, column = (torch.randint(windows.shape[i], [_PATCHES], generator=generator) for i in (0, 2, 3))
    patches = windows[image, :, row, column].flatten(1).double()
    mean = patches.mean(0)
    values, axes = torch.linalg.eigh(patches.T.cov())
    whitening = (axes * (values + damping * values.mean() + 1e-9).rsqrt()).flip(1)[:, :directions]
    return (patches - mean) @ whitening, whitening, -mean @ whitening


def _filters(patches: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Draw ``count`` patches as filters: columns of equal length, to which the patches respond with unit variance."""
    rows = torch.randperm(max(count, len(patches)), generator=generator)[:count] % len(patches)
    filters = F.normalize(patches[rows]).T
    variance = (filters * (patches.T.cov() @ filters)).sum(0).mean()
    return filters * (variance + 1e-9).rsqrt()


def _root(pooled: Tensor) -> Tensor:
    lifted = pooled.clamp_min(0) + _ROOT_FLOOR
    return lifted * lifted.rsqrt()  # MKL's own square root takes several times as long


def _resizing(side: int) -> Tensor:
    """Return the matrix ``(32, side)`` that resizes a column of pixels.

    ONNX lacks antialiased resizing, but has matrix products.
    """
    return F.interpolate(torch.eye(side)[None, None], (_SIDE, side), mode="bilinear", antialias=True)[0, 0]


def _pools() -> Tensor:
    """Return each grid cell's pooling weights on the second layer's positions. Neighbouring cells overlap."""
    half = (torch.arange(_POSITIONS) < _WINDOW) / _WINDOW
    halves = torch.stack([half, half.flip(0)])
    sides = {1: halves.mean(0, keepdim=True), 2: halves}
    return torch.cat([torch.kron(sides[rows], sides[columns]) for rows, columns in _GRIDS])
