"""Run a frozen encoder on chunks of a batch, in parallel on all cores."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from crwn_avalanche._utils.seeding import using_threads


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_chunks(function: Callable[[Tensor], Tensor], x: Tensor, size: int) -> Tensor:
    """Apply ``function`` to ``size`` rows of ``x`` at a time, and concatenate the results.

    On a CPU the chunks run in threads, so ``function`` must set gradient mode and autocast itself.
    """
    if not x.is_cpu:
        return torch.cat(list(map(function, x.split(size))))
    # A thread for each chunk beats all threads on one, and gives the same bits on any number of cores.
    with using_threads(1), ThreadPoolExecutor(cores()) as pool:
        return torch.cat(list(pool.map(function, x.split(size))))
