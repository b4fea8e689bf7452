"""The names that a config may use. Each is entered where it is defined, so a new one is one file."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping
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
_FORMERLY: dict[Callable, Mapping[str, Any]] = {}


def register(kind: str, name: str | None = None, *, formerly: Mapping[str, Any] = {}) -> Callable[[T], T]:
    """Enter a class or a function under its own name, or under ``name``.

    Args:
        formerly: For each argument whose default changes what earlier releases did, the value that does not.
    """

    def enter(target: T) -> T:
        _ENTRIES[kind][name or target.__name__] = target
        _FORMERLY[target] = formerly
        return target

    return enter


def registered(kind: str) -> dict[str, Any]:
    _import_all(f"crwn_avalanche.{_HOMES[kind]}")
    return dict(sorted(_ENTRIES[kind].items()))


def with_former_values(target: Callable, stored: Mapping[str, Any], now: Iterable[str]) -> dict[str, Any]:
    """``stored`` arguments of ``target``, and for each of ``now`` that they lack, what gives the old behaviour."""
    former: dict[str, Any] = {}
    for owner in reversed(target.__mro__) if inspect.isclass(target) else [target]:
        parameters = inspect.signature(owner.__init__ if inspect.isclass(owner) else owner).parameters
        former |= {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        former |= _FORMERLY.get(owner, {})
    return {**{name: former[name] for name in now if name in former}, **stored}


@functools.cache
def _import_all(package: str) -> None:
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)
