"""Bring a strategy's checkpoint of an earlier release up to today's format."""

import re
from typing import Any

_MOVED = {
    r"seam\.mended_plugins": "avalanche.plugin_fixes",
    r"seam\.mended_strategies": "avalanche.strategy_fixes",
    r"seam\b": "avalanche",
    r"strategies\b": "avalanche.strategies",
    r"benchmarks\b": "avalanche.benchmarks",
}


def upgraded(document: dict[str, Any]) -> dict[str, Any]:
    """Return the document of ``strategy.save`` as today's release writes it."""
    if "extend_tasks" in document:
        return document
    state = {"unfinished": {"$": "dict", "value": {}}, **_with_new_modules(document["state"])}
    # Earlier releases let other data go on with a task, and a stream that began so must end so.
    return {**document, "state": state, "extend_tasks": True}


def _with_new_modules(stored: Any) -> Any:
    """Return stored objects with the modules of their classes under today's names."""
    if isinstance(stored, list):
        return [*map(_with_new_modules, stored)]
    if not isinstance(stored, dict):
        return stored
    stored = {key: _with_new_modules(value) for key, value in stored.items()}
    if stored.get("$") == "object":
        for old, new in _MOVED.items():
            module = stored["value"]["module"]
            stored["value"]["module"] = re.sub(rf"^crwn_avalanche\.{old}", f"crwn_avalanche.{new}", module)
    return stored
