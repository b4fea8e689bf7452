"""Learned binary masks: trained through scores, and stored as one bit a weight."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from crwn_avalanche._utils.devices import moved

# Row b holds the eight bits of byte b, lowest first.
_BITS = (torch.arange(256)[:, None] >> torch.arange(8)) % 2


def pack(mask: Tensor) -> Tensor:
    """Pack zeros and ones of any shape into flat bytes."""
    padded = F.pad(mask.flatten(), (0, -mask.numel() % 8)).view(-1, 8).long()
    return (padded << torch.arange(8, device=mask.device)).sum(1).to(torch.uint8)


def unpack(bits: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    rows = moved(_BITS.to(dtype), bits.device).index_select(0, bits.long())
    return rows.flatten()[: math.prod(shape)].view(*shape)


class StraightThrough(torch.autograd.Function):
    """Computes ``weight ⊙ [scores ≥ 0]``, with a straight-through gradient for the scores."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return torch.ge(scores, 0, out=torch.empty_like(weight)).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.saved_tensors[0], None
