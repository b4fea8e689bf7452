"""The machine's memory, and a check that an allocation fits it."""

from pathlib import Path

import psutil

from crwn_avalanche._utils.errors import CRWNError


def machine_memory() -> float:
    """Return the machine's memory in bytes, or its container's limit if that is lower."""
    total = psutil.virtual_memory().total
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    return min(total, int(text)) if text.isdigit() else total


def check_memory(what: str, size: float) -> None:
    """Raise before an allocation of ``size`` bytes that would take more than half of the machine's memory."""
    limit = machine_memory() / 2
    if size > limit:
        raise CRWNError(
            f"{what} would need {size / 2**30:,.1f} GiB, and the limit is half of this machine's memory "
            f"({limit / 2**30:,.1f} GiB). Choose a smaller size."
        )
