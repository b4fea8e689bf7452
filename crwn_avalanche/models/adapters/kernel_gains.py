"""Gains on the positions of a convolution's kernel: the formula, and a cheaper way to train them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def reweighted(weight: Tensor, v: Tensor) -> Tensor:
    """Multiply a convolution's ``weight (outputs, inputs, *kernel)`` by ``1 + v (inputs, *kernel)``.

    Each kernel is then shifted back to the sum that it had. The response to a constant patch so stays as it was,
    and the frozen statistics of a norm behind it still fit.
    """
    change = weight * v
    return weight + change - change.mean(tuple(range(2, weight.ndim)), keepdim=True)


def is_standard_convolution(module: nn.Module) -> bool:
    """Return whether ``convolve`` can replace the module's ``forward``."""
    return (
        type(module) is nn.Conv2d
        and "forward" not in vars(module)
        and (module.groups, module.dilation, module.padding_mode) == (1, (1, 1), "zeros")
        and not isinstance(module.padding, str)
    )


def convolve(conv: Any, v: Tensor, x: Tensor) -> Tensor:
    """Compute ``conv(x)`` with ``reweighted`` kernels.

    The same gains can scale how far each patch of ``x`` lies from its mean, and the weights then need no gradient.
    That is cheaper late in a network, where a batch has fewer patches than the layer has kernels.
    """
    (high, wide), (down, across), (top, left) = conv.kernel_size, conv.stride, conv.padding
    height, width = x.shape[-2] + 2 * top, x.shape[-1] + 2 * left
    places = torch.arange(height * width).view(height, width).unfold(0, high, down).unfold(1, wide, across)
    if x.ndim != 4 or len(x) * places.shape[:2].numel() > conv.out_channels:
        return F.conv2d(x, reweighted(conv.weight, v), conv.bias, conv.stride, conv.padding)
    pixels = F.pad(x.permute(0, 2, 3, 1), (0, 0, left, left, top, top)).flatten(1, 2)
    patches = pixels.index_select(1, places.flatten()).unflatten(1, (*places.shape[:2], high * wide))
    patches = patches.addcmul(patches - patches.mean(3, keepdim=True), v.flatten(1).T.contiguous())
    y = F.linear(patches.flatten(3), conv.weight.permute(0, 2, 3, 1).flatten(1), conv.bias).permute(
        0, 3, 1, 2
    )
    # The next layer may take a view that only the usual layout allows.
    return y.contiguous() if x.is_contiguous() else y
