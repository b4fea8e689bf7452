"""The ``pooled`` encoder for images: two layers of sparse random convolutions, each with average pooling."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.memory import check_memory
from crwn_avalanche._utils.registry import register
from crwn_avalanche.features.encoders.base import Encoder, blur, image_shape
from crwn_avalanche.features.encoders.sparse import distinct

_TILE_BATCH = 64
_TILE_UNITS = 8192
_LARGEST_SIDE = 40
_FILTER_SIDE = 5
_FIRST_FILTERS = 32
_GRID = 3
_NOISE_FLOOR = 0.01
# Added under the root, whose slope at zero would blow rounding errors up.
_ROOT_FLOOR = 0.001


@register("encoder", "pooled")
class PooledEncoder(Encoder):
    """Blurs the image, then applies 32 filters pooled 2 × 2 and many more pooled onto a 3 × 3 grid.

    Features are centred over the filters at each position, not over the data, so no task affects another.
    They pass no gradient back to the input.
    """

    costly = True

    def __init__(self, shape: Sequence[int], units: int, generator: torch.Generator) -> None:
        super().__init__(units)
        self.shape = channels, *sides = image_shape(shape)
        if min(sides) < 4:
            raise CRWNError(
                f"the pooled encoder needs images of at least 4 × 4. Use 'local' for {tuple(shape)}."
            )
        # Filters of a fixed size would see ever less of a larger image, at an ever higher cost.
        self.shrink = [math.ceil(side / _LARGEST_SIDE) for side in sides]
        small = (channels, *(side // factor for side, factor in zip(sides, self.shrink, strict=True)))
        self.first = _Layer(small, _FIRST_FILTERS, generator, taps=4, threshold=0.0)
        grid = [min(_GRID, count) for count in _positions(self.first.output_shape)]
        filters = max(math.ceil(units / math.prod(grid)), 2)
        self.second = _Layer(self.first.output_shape, filters, generator, taps=8, threshold=1.0, grid=grid)

    @torch.no_grad()
    def prepare(self, x: Tensor) -> Tensor:
        images = x.reshape(-1, *self.shape)
        if self.shrink != [1, 1]:
            images = F.avg_pool2d(images, self.shrink)
        images = blur(images)
        if not self.takes_sparse_path(x):
            return self.second(self.first(images)).flatten(1)[:, : self.units]
        features = x.new_empty(len(x), self.units)
        for start in range(0, len(x), _TILE_BATCH):
            part = images[start : start + _TILE_BATCH]
            # Tiles of one width round alike, so an image's features do not depend on the rest of its batch.
            tile = F.pad(part.permute(1, 2, 3, 0), (0, _TILE_BATCH - len(part))).contiguous()
            tile = self.second.batch_last(self.first.batch_last(tile)).flatten(0, 2)
            features[start : start + len(part)] = tile[: self.units, : len(part)].T
        return features

    def forward(self, features: Tensor) -> Tensor:
        return features.to(self.first.signs.dtype)


class _Layer(nn.Module):
    """One layer: convolution, ReLU, average pooling, square root, and standardisation over the filters.

    A filter has a few taps, half of them positive. Pooling is onto ``grid``, with windows that overlap, or
    else 2 × 2. Each position is standardised by itself.
    """

    taps: Tensor
    signs: Tensor
    index: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        filters: int,
        generator: torch.Generator,
        *,
        taps: int,
        threshold: float,
        grid: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.shape, self.threshold = tuple(shape), threshold
        self.positions = _positions(shape)
        self.window = (shape[0], *(side - n + 1 for side, n in zip(shape[1:], self.positions, strict=True)))
        if grid is None:
            grid, self.stride = [max(n // 2, 1) for n in self.positions], [2, 2]
        else:
            self.stride = [max(n // (cells + 1), 1) for n, cells in zip(self.positions, grid, strict=True)]
        self.pool = [
            n - s * (cells - 1) for n, s, cells in zip(self.positions, self.stride, grid, strict=True)
        ]
        self.output_shape = (filters, *grid)
        check_memory(f"{filters:,} filters", 12 * taps * filters * math.prod(self.positions))
        drawn = distinct(filters, taps, math.prod(self.window), generator)
        self.register_buffer("taps", drawn.gather(1, torch.rand(drawn.shape, generator=generator).argsort()))
        self.register_buffer("signs", torch.tensor([1.0, -1.0] * (taps // 2)) / taps**0.5)
        self._build_index()

    def _build_index(self) -> None:
        """Compute ``index``: for each filter at each position, the cells of the input that its taps read."""
        cells = _windows(self.shape, self.window[1:], (1, 1), self.taps.device)
        self.register_buffer("index", cells.flatten(0, 1)[self.taps].mT.contiguous(), persistent=False)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._build_index()

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer to ``(batch, channels, height, width)``, as a dense convolution."""
        weight = self.signs.new_zeros(len(self.taps), math.prod(self.window))
        weight = weight.scatter(1, self.taps, self.signs.expand_as(self.taps)).view(-1, *self.window)
        responses = (F.conv2d(x, weight) - self.threshold).relu()
        roots = (F.avg_pool2d(responses, self.pool, self.stride) + _ROOT_FLOOR).sqrt()
        centred = roots - roots.mean(1, keepdim=True)
        return centred * (centred.square().mean(1, keepdim=True) + _NOISE_FLOOR).rsqrt()

    def batch_last(self, x: Tensor) -> Tensor:
        """Apply the layer to ``(channels, height, width, batch)``, where filtering and pooling sum whole rows."""
        table = x.flatten(0, 2)
        positions = math.prod(self.positions)
        step = max(_TILE_UNITS // positions, 1)
        pools = _windows((step, *self.positions), self.pool, self.stride, x.device).mT.contiguous()
        signs = self.signs.repeat(step * positions, 1)
        sums = x.new_empty(len(self.index), pools.shape[1], x.shape[-1])
        for index, out in zip(self.index.split(step), sums.split(step), strict=True):
            tile = _sum_rows(table, index.flatten(0, 1), signs[: len(index) * positions])
            means = _sum_rows(tile.clamp_min_(self.threshold), pools[: len(index)].flatten(0, 1))
            means.div_(math.prod(self.pool)).add_(_ROOT_FLOOR - self.threshold)
            # This is the square root: MKL's own takes several times as long.
            torch.mul(means, means.rsqrt(), out=out.flatten(0, 1))
        centred = sums.sub_(sums.mean(0))
        scale = ((centred * centred).mean(0) + _NOISE_FLOOR).rsqrt()
        return centred.mul_(scale).view(*self.output_shape, -1)


def _sum_rows(table: Tensor, index: Tensor, weights: Tensor | None = None) -> Tensor:
    return F.embedding_bag(index, table, mode="sum", per_sample_weights=weights)


def _positions(shape: Sequence[int]) -> list[int]:
    """Return the number of a filter's positions along each side. A filter spans at most half of a small side."""
    return [side - min(_FILTER_SIDE, math.ceil(side / 2)) + 1 for side in shape[1:]]


def _windows(
    shape: Sequence[int], size: Sequence[int], stride: Sequence[int], device: torch.device
) -> Tensor:
    """Return the flat indices in each sliding window of an array, as ``(channels, cells of a window, windows)``."""
    cells = torch.arange(math.prod(shape), dtype=torch.int32, device=device).view(*shape)
    windows = cells.unfold(1, size[0], stride[0]).unfold(2, size[1], stride[1])
    return windows.flatten(3).flatten(1, 2).mT
