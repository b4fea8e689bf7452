"""Finding the class or function that a section of a config names."""

import importlib.machinery
import importlib.util
import inspect
import sys
from pathlib import Path
from typing import Any

from torch import nn

from crwn_avalanche._utils.errors import CRWNError, suggest
from crwn_avalanche._utils.registry import registered
from crwn_avalanche.experiments.config.own_code import code_digest
from crwn_avalanche.models.base import ContinualModel

# isort: split
import avalanche.training.plugins
import avalanche.training.supervised
from avalanche.core import BasePlugin
from avalanche.training.templates import SupervisedTemplate

_BASES = {"strategy": SupervisedTemplate, "model": ContinualModel, "plugin": BasePlugin}
_AVALANCHES = {"strategy": avalanche.training.supervised, "plugin": avalanche.training.plugins}


def choices(section: str) -> dict[str, Any]:
    """Return what a section may name without a module: the registry's names, and Avalanche's strategies or plugins."""
    theirs = vars(_AVALANCHES[section]) if section in _AVALANCHES else {}
    ours = {} if section == "plugin" else registered("benchmark" if section == "data" else section)
    return {name: value for name, value in theirs.items() if _fits(section, value)} | ours


def named(section: str, values: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the class or function of a complete section, and its arguments."""
    arguments = dict(values)
    return find(section, arguments.pop("name"), Path.cwd(), section), arguments


def is_plain_network(value: Any) -> bool:
    """Return whether a model's name stands for a plain module's class or function, which a ``SharedNet`` wraps."""
    if inspect.isclass(value):
        return issubclass(value, nn.Module) and not issubclass(value, ContinualModel)
    return inspect.isfunction(value)


def _fits(section: str, value: Any) -> bool:
    base = _BASES.get(section)
    if section == "model" and is_plain_network(value):
        return True
    return (
        inspect.isclass(value) and issubclass(value, base) and value is not base if base else callable(value)
    )


def find(section: str, name: str, folder: Path, where: str) -> Any:
    """Return one of the ``choices``, or import ``module.Name``, also from ``folder`` or the working folder."""
    module, _, attribute = name.rpartition(".")
    if not module:
        if name in choices(section):
            return choices(section)[name]
        advice = " A folder of images is given as data: {name: FolderTasks, path: ...}." * (section == "data")
        raise CRWNError(f"{where}.name cannot be {name!r}. {suggest(name, choices(section))}{advice}")
    try:
        top = module.split(".")[0]
        for place in (str(folder), str(Path.cwd())):
            is_known = top in sys.modules or importlib.util.find_spec(top)
            if not is_known and importlib.machinery.PathFinder.find_spec(top, [place]):
                sys.path.append(place)
        found = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, TypeError) as error:
        raise CRWNError(f"{where}.name is {name!r}, which cannot be imported: {error}") from None
    if not _fits(section, found):
        wanted = _BASES[section].__name__ if section in _BASES else "function"
        wanted += " or a torch module" if section == "model" else ""
        raise CRWNError(f"{where}.name is {name!r}, which is not a {wanted}")
    code_digest(module, found)  # which is cached, and must be of the code that was just imported
    return found
