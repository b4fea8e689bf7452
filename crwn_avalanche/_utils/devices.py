"""What devices differ in."""

import contextlib

import torch
from torch import Tensor


def wide_device(device: torch.device | str) -> torch.device:
    """Where sums in float64 are kept: on ``device`` if it has that type, which Apple's lacks, else on the CPU."""
    device = torch.device(device)
    return device if device.type in ("cpu", "cuda") else torch.device("cpu")


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """``tensor`` on ``device``, without a wait where that is safe.

    CUDA has taken its copy of pageable memory when the call returns. Apple's device reads it later, when it
    may have been freed, and a copy to the CPU may be read before it has arrived.
    """
    return tensor.to(device, non_blocking=device.type == "cuda")


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager:
    """torch refuses even to switch autocast off on a device for which that version has none."""
    has_autocast = getattr(torch.amp, "is_autocast_available", ("cpu", "cuda").__contains__)
    return (
        torch.autocast(device.type, enabled=False) if has_autocast(device.type) else contextlib.nullcontext()
    )
