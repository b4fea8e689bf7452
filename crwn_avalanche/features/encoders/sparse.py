"""Sparse encoders, whose units each sum a few inputs: by gathering rows on a CPU, by a dense product elsewhere."""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.memory import check_memory
from crwn_avalanche._utils.registry import register
from crwn_avalanche.features.encoders.base import Encoder, exporting
from crwn_avalanche.features.encoders.compiled.fused import FusedLayer, Taps, fusable

# A tile of this many inputs by this many units is read out while it is still in the CPU's last cache.
# Smaller tiles lose more to the extra calls than they gain.
_TILE_BATCH = 128
_TILE_UNITS = 8192
_LARGEST_DENSE = 2**26


class SparseEncoder(Encoder):
    """Computes ``relu(Cx)``, where row ``i`` of ``C`` is zero except for ``signs[i]`` at the columns ``index[i]``.

    Attributes:
        signs: None if all are +1.
        offset: If not None, ``offset · x`` is subtracted from every input first.
    """

    index: Tensor
    signs: Tensor | None
    offset: Tensor | None

    def __init__(
        self, inputs: int, index: Tensor, signs: Tensor | None = None, offset: Tensor | None = None
    ) -> None:
        super().__init__(len(index))
        self.inputs = inputs
        self.register_buffer("index", index.int())  # 32-bit indices take a third off the gathering
        self.register_buffer("signs", signs)
        self.register_buffer("offset", offset)
        # glibc hands freed memory back to the system, and faults it in again on the next step, unless it
        # has once seen a block this large freed. That costs a wide model a third of its time.
        torch.empty(30 * 2**20, dtype=torch.uint8)

    def forward(self, features: Tensor) -> Tensor:
        if not self.takes_sparse_path(features):
            return self._dense(features)
        return torch.cat([torch.cat(list(self._tiles(part))) for part in features.split(_TILE_BATCH)], 1).T

    def read(self, features: Tensor, weights: Tensor) -> Tensor:
        if not self.takes_sparse_path(features):
            return F.linear(self._dense(features), weights)
        if len(features) > _TILE_BATCH:
            return torch.cat([self.read(part, weights) for part in features.split(_TILE_BATCH)])
        blocks = weights.split(_TILE_UNITS, 1) if self.units > _TILE_UNITS else [weights]
        products = [block @ tile for block, tile in zip(blocks, self._tiles(features), strict=True)]
        return sum(products[1:], products[0]).T.contiguous()

    def read_with_context(self, features: Tensor, readout: Tensor, context: Tensor) -> Tensor:
        if fused := self.fused(features, readout, context):
            return fused(features, context)
        return super().read_with_context(features, readout, context)

    def fused(self, features: Tensor, readout: Tensor, context: Tensor) -> FusedLayer | None:
        """Return a compiled version of ``read_with_context``, or None if it does not support these tensors."""
        taps = Taps(self.index, self.signs)
        if self.takes_sparse_path(features) and fusable(
            features, self.inputs, taps, self.offset, readout, context
        ):
            return FusedLayer(self.inputs, self.offset, self._mixing_taps(), taps, readout)
        return None

    def projection(self) -> Tensor:
        check_memory(f"a dense matrix of {self.units:,} × {self.inputs:,}", 4 * self.units * self.inputs)
        matrix = self._matrix()
        return matrix if self.offset is None else matrix.addr_(matrix.sum(1), self.offset, alpha=-1)

    @property
    def _dtype(self) -> torch.dtype:
        return next(buffer.dtype for buffer in self.buffers() if buffer.is_floating_point())

    def _matrix(self) -> Tensor:
        signs = torch.ones_like(self.index, dtype=self._dtype) if self.signs is None else self.signs
        return signs.new_zeros(self.units, self.inputs).scatter_(1, self.index.long(), signs)

    def takes_sparse_path(self, x: Tensor) -> bool:
        too_large = self.kernel == "auto" and self.units * self.inputs > _LARGEST_DENSE
        return super().takes_sparse_path(x) or (too_large and not exporting() and len(x) > 0)

    def _mixed(self, x: Tensor) -> Tensor:
        """Apply the linear step that comes before the sums."""
        return x if self.offset is None else x - torch.mv(x, self.offset)[:, None]

    def _mixing_taps(self) -> Taps | None:
        """Return the sparse matrix that ``_mixed`` applies besides the ``offset``, for the compiled loops."""
        return None

    def _tiles(self, features: Tensor) -> Iterator[Tensor]:
        """Yield the activations in tiles ``(some units, batch)``. In this layout a unit is a sum of whole rows."""
        table = self._mixed(features.to(self._dtype)).T.contiguous()
        taps = self.index.shape[1]
        starts = torch.arange(0, _TILE_UNITS * taps, taps, dtype=torch.int32, device=table.device)
        for first in range(0, self.units, _TILE_UNITS):
            rows = slice(first, first + _TILE_UNITS)
            index = self.index[rows]
            signs = None if self.signs is None else self.signs[rows].flatten()
            yield F.embedding_bag(
                index.flatten(), table, starts[: len(index)], mode="sum", per_sample_weights=signs
            ).relu_()

    def _dense(self, features: Tensor) -> Tensor:
        x = self._mixed(features.to(self._dtype))
        if not exporting():
            return F.linear(x, self._matrix()).relu()
        # A gather for each tap keeps the dense matrix out of the exported file.
        taps = [x.index_select(1, column) for column in self.index.long().unbind(1)]
        if self.signs is not None:
            taps = [tap * sign for tap, sign in zip(taps, self.signs.unbind(1), strict=True)]
        return sum(taps[1:], taps[0]).relu()


def distinct(rows: int, count: int, choices: int, generator: torch.Generator) -> Tensor:
    """Draw ``count`` of ``range(choices)`` without replacement for each of ``rows``, by Floyd's algorithm."""
    drawn = torch.empty(rows, count, dtype=torch.int64)
    for column, top in enumerate(range(choices - count, choices)):
        draw = torch.randint(top + 1, (rows,), generator=generator)
        drawn[:, column] = draw.masked_fill((drawn[:, :column] == draw[:, None]).any(1), top)
    return drawn


@register("encoder", "paper")
def paper_encoder(shape: Sequence[int], units: int, generator: torch.Generator) -> SparseEncoder:
    """Build the paper's encoder: each unit sums 7 distinct inputs, less the mean of that sum over all units."""
    inputs = math.prod(shape)
    if inputs < 2:
        raise CRWNError("the paper's encoder needs at least 2 inputs. Use encoder='gaussian'.")
    # Units that took all of a few inputs would be alike, and zero once their mean is subtracted.
    index = distinct(units, min(7, inputs // 2), inputs, generator).sort().values
    # The mean over the units is linear in x, so each input can give up its share before the sums.
    return SparseEncoder(inputs, index, offset=index.flatten().bincount(minlength=inputs) / index.numel())
