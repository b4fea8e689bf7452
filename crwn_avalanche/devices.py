"""What devices differ in."""

import torch


def wide_device(device: torch.device | str) -> torch.device:
    """Where sums in float64 are kept: on ``device`` if it has that type, which Apple's lacks, else on the CPU."""
    device = torch.device(device)
    return device if device.type in ("cpu", "cuda") else torch.device("cpu")
