"""Helpers for the differences between the CPU, CUDA and Apple's MPS."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError


def device_of(accelerator: str) -> torch.device:
    """Return the device that ``cpu``, ``gpu``, ``auto`` or one of torch's names stands for, if it works."""
    if accelerator in ("gpu", "auto"):
        found = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None
        if found is None and accelerator == "gpu":
            raise CRWNError("cannot use the accelerator 'gpu': torch finds none on this machine")
        accelerator = found or "cpu"
    try:
        probe = torch.zeros(1, device=accelerator)
        probe.cpu()
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise CRWNError(f"cannot use the accelerator {accelerator!r}: {str(error).splitlines()[0]}") from None


def wide_device(device: torch.device | str) -> torch.device:
    """Return the device for float64 sums: ``device`` if it supports float64, which MPS does not, else the CPU."""
    device = torch.device(device)
    return device if device.type in ("cpu", "cuda") else torch.device("cpu")


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Move ``tensor`` to ``device``, without blocking where that is safe.

    CUDA has taken its copy of pageable memory when the call returns. Apple's device reads it later, when it
    may have been freed, and a copy to the CPU may be read before it has arrived.
    """
    return tensor.to(device, non_blocking=device.type == "cuda")


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Make float32 mean float32. By default torch lets a GPU's convolutions round their inputs to ten bits."""
    try:
        before = torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()
    except (
        RuntimeError
    ):  # the user has chosen with `fp32_precision`, beside which torch refuses these settings
        yield
        return
    torch.backends.cudnn.allow_tf32 = False
    if before[1] != "highest":
        torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before[0]
        if before[1] != "highest":
            torch.set_float32_matmul_precision(before[1])


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager:
    """Return a context manager that disables autocast on ``device``."""
    # torch refuses even to disable autocast on a device for which that version has none. Before 2.4 it cannot be asked.
    if hasattr(torch.amp, "is_autocast_available"):
        available = torch.amp.is_autocast_available(device.type)
    else:
        available = device.type in ("cpu", "cuda")
    return torch.autocast(device.type, enabled=False) if available else contextlib.nullcontext()
