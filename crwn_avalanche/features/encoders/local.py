"""An encoder for images whose units each compare a few nearby pixels."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.registry import register
from crwn_avalanche.features.encoders.base import blur, image_shape
from crwn_avalanche.features.encoders.compiled.fused import Taps
from crwn_avalanche.features.encoders.sparse import SparseEncoder

_TAPS = 4
_SPREAD = 2.0
_WINDOW = 13
_MARGIN = 5
_CHUNK = 8192
_BLURRED_AT_ONCE = 128


@register("encoder", "local")
class LocalEncoder(SparseEncoder):
    """Sparse random features of a blurred image: each unit adds two pixels near a random centre and subtracts two.

    The pixels are distinct, spread by a Gaussian of 2 pixels, and each of a random channel.
    """

    def __init__(self, shape: Sequence[int], units: int, generator: torch.Generator) -> None:
        channels, height, width = image_shape(shape)
        if height * width < 2:
            raise CRWNError(f"the local encoder needs at least 2 pixels. Use 'gaussian' for {tuple(shape)}.")
        taps = _TAPS if height * width >= _TAPS else 2
        counts = [min(_CHUNK, units - start) for start in range(0, units, _CHUNK)]
        pixels = torch.cat([_nearby_pixels(count, taps, height, width, generator) for count in counts])
        index = pixels + height * width * torch.randint(channels, pixels.shape, generator=generator)
        signs = 1.0 - 2 * (torch.rand(pixels.shape, generator=generator).argsort() % 2)
        super().__init__(channels * height * width, index, signs)
        self.shape = (channels, height, width)

    def _mixed(self, x: Tensor) -> Tensor:
        return blur(x.reshape(-1, *self.shape)).flatten(1)

    def _mixing_taps(self) -> Taps:
        return _blur_taps(*self.shape)

    def projection(self) -> Tensor:
        # The blur's matrix is symmetric, so blurring the rows of C is the same as blurring the input.
        # A few rows at a time, its intermediate images stay in the cache.
        matrix = super().projection()
        for rows in matrix.split(_BLURRED_AT_ONCE):
            rows.copy_(self._mixed(rows))
        return matrix


@functools.lru_cache(maxsize=8)
def _blur_taps(channels: int, height: int, width: int) -> Taps:
    """Return ``blur`` as a sparse matrix over each pixel's nine neighbours, with the edges replicated."""
    steps = torch.arange(-1, 2, device="cpu")
    planes, rows, columns = (torch.arange(size, device="cpu") for size in (channels, height, width))
    rows, columns = (
        (rows[:, None] + steps).clamp(0, height - 1),
        (columns[:, None] + steps).clamp(0, width - 1),
    )
    index = (planes.view(-1, 1, 1, 1, 1) * height + rows[:, None, :, None]) * width + columns[:, None]
    binomial = (2 - steps.abs()).float() / 4
    return Taps(index.view(-1, 9).int(), binomial.outer(binomial).flatten().repeat(index.numel() // 9, 1))


def _nearby_pixels(units: int, taps: int, height: int, width: int, generator: torch.Generator) -> Tensor:
    """Draw ``(units, taps)`` positions in a flattened ``height × width`` image."""
    rows, row_weights = _window(units, height, generator)
    columns, column_weights = _window(units, width, generator)
    weights = (row_weights[:, :, None] * column_weights[:, None]).flatten(1)
    cells = (rows[:, :, None] * width + columns[:, None]).flatten(1)
    return cells.gather(1, torch.multinomial(weights, taps, generator=generator))


def _window(units: int, side: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Draw each unit's centre along one side, and return the positions near it and their Gaussian weights."""
    margin = min(_MARGIN, side // 5)  # units at the edge see little but background
    centres = margin + (side - 1 - 2 * margin) * torch.rand(units, 1, generator=generator)
    span = min(_WINDOW, side)
    positions = (centres.round().long() - span // 2).clamp(0, side - span) + torch.arange(span)
    return positions, torch.exp(-((positions - centres) ** 2) / (2 * _SPREAD**2))
