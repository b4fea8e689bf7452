"""The registry of the names that a config may use. Each is entered where it is defined."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T", bound=Callable)

# Every module of these packages is imported when its kind is first asked for.
_HOMES = {
    "strategy": "avalanche.strategies",
    "model": "models",
    "encoder": "features.encoders",
    "benchmark": "avalanche.benchmarks",
    "source": "data.sources",
}
_ENTRIES: dict[str, dict[str, Any]] = {kind: {} for kind in _HOMES}


def register(kind: str, name: str | None = None) -> Callable[[T], T]:
    """Enter a class or a function under its own name, or under ``name``."""

    def enter(target: T) -> T:
        _ENTRIES[kind][name or target.__name__] = target
        return target

    return enter


def registered(kind: str) -> dict[str, Any]:
    _import_all(f"crwn_avalanche.{_HOMES[kind]}")
    return dict(sorted(_ENTRIES[kind].items()))


def defaults_of(target: Callable) -> dict[str, Any]:
    """Return the default arguments of a function, or of a class and the bases to which it may pass them on."""
    defaults: dict[str, Any] = {}
    for owner in reversed(target.__mro__) if inspect.isclass(target) else [target]:
        parameters = inspect.signature(owner.__init__ if inspect.isclass(owner) else owner).parameters
        defaults |= {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    return defaults


@functools.cache
def _import_all(package: str) -> None:
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)
