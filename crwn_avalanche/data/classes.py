"""From labels to a model's outputs: which labels are one class, and which classes a scenario lets share one."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from crwn_avalanche._utils.errors import CRWNError, warn
from crwn_avalanche.data.images import natural_key, plain_name
from crwn_avalanche.data.options import Options
from crwn_avalanche.data.sources import Part, Parts, Tasks

Named = list[tuple[str, Parts]]


def match_by_name(tasks: Tasks, options: Options) -> tuple[Tasks, dict[str, str]]:
    """Where datasets number their classes differently, turn the numbers into names.

    Where they agree, the numbers stay, and the second result says what to call each.
    """
    every = [part for parts in tasks.values() for part in parts.values()]
    first, *others = [part.source.names for part in every if part.source.names] or [{}]
    asked = set(map(plain_name, options.class_names if options.class_names is not None else ()))
    agree = all(names == first for names in others) and all(part.labels.dtype.kind == "i" for part in every)
    if not first or (agree and not set(first.values()) <= asked):
        return tasks, {} if asked else {str(number): name for number, name in first.items()}

    def spelled(part: Part) -> Part:
        names = part.source.names
        return part._replace(labels=np.array([names[n] for n in part.labels.tolist()])) if names else part

    return {
        task: {split: spelled(part) for split, part in parts.items()} for task, parts in tasks.items()
    }, {}


def class_names_of(tasks: Tasks, options: Options) -> list[str]:
    if options.class_names is None:
        found = [{str(label) for label in np.unique(parts["train"].labels)} for parts in tasks.values()]
        names = sorted(set().union(*found), key=natural_key)
        _warn_of_near_twins(names)
        if not options.own_classes:
            _warn_of_counted_classes(found, names)
    else:
        names = [plain_name(name) for name in options.class_names]
        if isinstance(options.class_names, str) or len(set(names)) < len(names):
            raise CRWNError(f"class_names must be a list of different names, not {options.class_names!r}")
    if len(names) < 2:
        raise CRWNError(
            f"the data needs at least two classes, but has only {names}. "
            "Give each class a folder, or the images a table of labels."
        )
    return names


def _warn_of_near_twins(names: Sequence[str]) -> None:
    """No error, since ``A`` and ``a`` are two classes among letters."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(" ".join(name.casefold().split()), []).append(name)
    if twins := [group for group in alike.values() if len(group) > 1]:
        warn(
            f"the classes {', '.join(map(str, twins[:5]))} differ only in case or spaces, and count as different "
            "classes. Spell them alike if they are one; list them in class_names if they are not."
        )


def _warn_of_counted_classes(found: Sequence[set[str]], names: Sequence[str]) -> None:
    """Tasks that each count their classes from the start, to different ends, seldom mean the same by them."""
    stems = {re.sub(r"[0-9]+$", "#", name) for name in names}
    counted = len(stems) == 1 and all(own == set(names[: len(own)]) for own in found)
    if counted and len({len(own) for own in found}) > 1:
        warn(
            f"every task counts its classes from {names[0]!r}, and equal names are taken as one class, which "
            f"gives {len(names)} in all. If they mean different things, set own_classes to get "
            f"{sum(map(len, found))}; if not, list them in class_names."
        )


def numbered(part: Part, class_names: Sequence[str], options: Options) -> Part:
    present, inverse = np.unique(part.labels, return_inverse=True)
    counted = options.class_names is not None and present.dtype.kind == "i"
    positions = {str(position) if counted else name: position for position, name in enumerate(class_names)}
    for label in present.tolist():
        if str(label) not in positions:
            raise CRWNError(
                f"{part.source.where} has the label {label!r}, for which class_names has no class"
            )
    numbers = np.array([positions[str(label)] for label in present.tolist()], np.int64)
    return part._replace(labels=numbers[inverse])


def apply_scenario(
    named: Named, class_names: list[str], order: Sequence[int] | None, options: Options
) -> tuple[Named, list[str], bool]:
    """The tasks with their final classes, the outputs' names, and whether each task has a label of its own."""
    if options.own_classes:
        groups = _classes_of(named, order)
        class_names = [
            f"{task}/{class_names[n]}" for (task, _), own in zip(named, groups, strict=True) for n in own
        ]
        named, order = _renumbered(named, groups, [0, *itertools.accumulate(map(len, groups))]), None
    if options.scenario in ("class", "domain") and len(named) > 1:
        groups = _classes_of(named, order)
        if options.scenario == "class" and all(own == groups[0] for own in groups):
            raise CRWNError(
                "the scenario class needs tasks that bring new classes, but all of these have the same. Use domain."
            )
        if options.scenario == "domain" and sum(map(len, groups)) == len(set().union(*groups)):
            if len(sizes := {len(own) for own in groups}) > 1 or sizes == {1}:
                raise CRWNError(
                    "in the scenario domain all tasks share their outputs, so they need equal numbers of classes, "
                    f"two or more. These have {[len(own) for own in groups]}."
                )
            shared = [" / ".join(class_names[n] for n in column) for column in zip(*groups, strict=True)]
            return _renumbered(named, groups, [0] * len(named)), shared, False
    return named, class_names, options.scenario != "class" and options.return_task_id


def _classes_of(named: Named, order: Sequence[int] | None) -> list[list[int]]:
    # Rotations and their like share one array of labels among thousands of tasks.
    arrays = {id(parts["train"].labels): parts["train"].labels for _, parts in named}
    present = {
        key: sorted(np.unique(labels).tolist(), key=order.index if order else None)
        for key, labels in arrays.items()
    }
    return [present[id(parts["train"].labels)] for _, parts in named]


def _renumbered(named: Named, groups: Sequence[list[int]], starts: Sequence[int]) -> Named:
    """Each task's classes, counted from its start."""
    result = []
    for (task, parts), own, start in zip(named, groups, starts, strict=False):
        table = np.zeros(max(int(part.labels.max(initial=0)) for part in parts.values()) + 1, np.int64)
        table[own] = start + np.arange(len(own))
        result.append(
            (task, {split: part._replace(labels=table[part.labels]) for split, part in parts.items()})
        )
    return result
