"""Reproducible randomness. Each purpose derives its own seed, so no draw depends on an earlier one."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch


def derive_seed(seed: int, *purpose: object) -> int:
    text = "/".join(map(str, (seed, *purpose)))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")


def generator(seed: int, *purpose: object) -> torch.Generator:
    """Return a CPU generator seeded for this purpose. Drawing on the CPU gives every device the same numbers."""
    return torch.Generator().manual_seed(derive_seed(seed, *purpose))


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators, which plugins and transforms draw from, and restore their state on exit."""
    gpu = getattr(torch, device.type) if device is not None and device.type in ("cuda", "mps") else None
    python_state, numpy_state, cpu_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    # Apple has one device, and older torch takes no argument for it.
    which = [device] if gpu is torch.cuda else []
    gpu_state = gpu and gpu.get_rng_state(*which)
    try:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if gpu:
            with torch.cuda.device(device) if which else nullcontext():
                gpu.manual_seed(seed)
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(cpu_state)
        if gpu:
            gpu.set_rng_state(gpu_state, *which)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Set torch's thread count, and restore it on exit.

    The count decides the order of summation, and so the last bits of every result.
    """
    before = torch.get_num_threads()
    if before == count:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
