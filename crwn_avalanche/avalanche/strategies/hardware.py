"""Devices and processes, through Lightning Fabric."""

import contextlib
import datetime
import logging
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from lightning.fabric import Fabric
from lightning.fabric.utilities.exceptions import MisconfigurationException
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError, check_int, without_logs

T = TypeVar("T")

_PRECISIONS = {"32": "32-true", "32-true": "32-true", "bf16": "bf16-mixed", "bf16-mixed": "bf16-mixed"}
# gloo and NCCL raise a plain RuntimeError for everything, so only the words tell a lost peer from other faults.
_PEER_GONE = re.compile(
    r"(closed|reset) by (peer|(the )?remote host)|broken pipe|socket (unexpectedly )?closed|remote process exited",
    re.IGNORECASE,
)
_GROUPS: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()  # torch owns them


class RankLost(CRWNError):
    """Another process of the run is gone."""


def start_fabric(
    accelerator: str, devices: int | list[int] | str, num_nodes: int, precision: str | int
) -> Fabric:
    """Launch Fabric. It starts this program again for each further device, unless a launcher already has."""
    check_int("num_nodes", num_nodes)
    if str(precision) not in _PRECISIONS:
        raise CRWNError(
            f"precision cannot be {precision!r}: choose 32-true or bf16-mixed. Weights stay in 32 bits, and "
            "16-mixed would show plugins scaled gradients."
        )
    arguments: dict[str, Any] = {"accelerator": accelerator, "devices": devices, "num_nodes": num_nodes}
    try:
        with without_logs(logging.INFO):
            fabric = Fabric(**arguments, precision=_PRECISIONS[str(precision)])  # type: ignore[arg-type]
    except (ValueError, RuntimeError, TypeError, MisconfigurationException) as error:
        raise CRWNError(f"cannot use accelerator={accelerator!r} with devices={devices!r}: {error}") from None
    if fabric.strategy.launcher is not None:
        if hasattr(sys, "ps1") or "ipykernel" in sys.modules:
            raise CRWNError(
                "in a notebook, put the run in a function `main(fabric)` that passes fabric=fabric to the "
                "strategy, and call Fabric(devices=2, strategy='ddp_notebook').launch(main)"
            )
        with without_logs(logging.INFO):
            fabric.launch()
    return fabric


def stop_other_ranks(fabric: Fabric) -> None:
    """Kill the processes that Fabric started. They write nothing, and in a collective heed no gentler signal."""
    watched = getattr(fabric.strategy.launcher, "procs", [])
    # Lightning kills this process when one in that list dies, and would cut off its last message.
    processes, watched[:] = list(watched), []
    for process in processes:
        process.kill()
        process.wait()


@contextlib.contextmanager
def _collective() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (cause := _PEER_GONE.search(str(error))):
            raise
        raise RankLost(f"another process of this run has stopped ({cause[0].lower()})") from None


def patient_group(fabric: Fabric) -> Any:
    """Return the group in which ranks wait for one that has a longer task, or is saving or drawing.

    Fabric's would give up after 30 minutes. A process that dies closes its connections, which ends the wait
    all the same. All ranks must make their first call together.
    """
    if fabric.world_size == 1:
        return None
    if (group := _GROUPS.get("patient")) is None:
        with _collective():
            group = torch.distributed.new_group(backend="gloo", timeout=datetime.timedelta(days=21))
        _GROUPS["patient"] = group
    return group


def gather(fabric: Fabric, value: T) -> list[T]:
    """Return every rank's value, on every rank."""
    values: list[Any] = [value] * fabric.world_size
    if fabric.world_size > 1:
        with _collective():
            torch.distributed.all_gather_object(values, value, group=patient_group(fabric))
    return values


def total(fabric: Fabric, tensor: Tensor) -> Tensor:
    """Sum over all ranks, in place. Fabric's ``all_reduce`` would put a barrier before every call."""
    if fabric.world_size > 1:
        with _collective():
            torch.distributed.all_reduce(tensor)
    return tensor


def on_rank_zero(fabric: Fabric, action: Callable[[], T]) -> T:
    """Run ``action`` on rank 0. Every rank waits for it, and gets its result or its error."""
    outcome: Any = None
    if fabric.is_global_zero:
        try:
            outcome = action()
        except CRWNError as error:
            outcome = error
    outcome = gather(fabric, outcome)[0]
    if isinstance(outcome, CRWNError):
        raise outcome
    return outcome
