"""Upgrading the entry ``crwn`` of an earlier release's Lightning checkpoint, as it is read."""

from typing import Any


def upgraded_entry(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the entry with all of today's keys.

    The first release stored only which tasks the model had, so the rest comes from Lightning's own counters. Both
    let other data train a learned task, and a stream that was begun so must be able to go on.
    """
    stored = checkpoint["crwn"]
    progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress")
    return {
        "training": stored["tasks"][-1:],
        "position": None,
        "batches": progress["total"]["processed"] if progress else 0,
        "stopped": False,
        "steps": checkpoint.get("global_step", 0),
        "accuracy": {},
        "extend_tasks": True,
        **stored,
    }
