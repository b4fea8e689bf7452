"""Numbering the classes: which labels are one class, and which classes share an output in a scenario."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.data.images import natural_key, plain_name
from crwn_avalanche.data.options import Options
from crwn_avalanche.data.sources import Splits, SplitsByTask, Subset

Named = list[tuple[str, Splits]]


def match_by_name(tasks: SplitsByTask, options: Options) -> tuple[SplitsByTask, dict[str, str]]:
    """Turn class numbers into names if the datasets number their classes differently.

    Where they agree, the numbers stay, and the second result says what to call each.
    """
    every = [subset for splits in tasks.values() for subset in splits.values()]
    first, *others = [subset.source.names for subset in every if subset.source.names] or [{}]
    asked = set(map(plain_name, options.class_names if options.class_names is not None else ()))
    agree = all(names == first for names in others) and all(
        subset.labels.dtype.kind == "i" for subset in every
    )
    if not first or (agree and not set(first.values()) <= asked):
        return tasks, {} if asked else {str(number): name for number, name in first.items()}

    def spelled(subset: Subset) -> Subset:
        names = subset.source.names
        return (
            subset._replace(labels=np.array([names[n] for n in subset.labels.tolist()])) if names else subset
        )

    return {
        task: {split: spelled(subset) for split, subset in splits.items()} for task, splits in tasks.items()
    }, {}


def class_names_of(tasks: SplitsByTask, options: Options) -> list[str]:
    if options.class_names is None:
        found = [{str(label) for label in np.unique(splits["train"].labels)} for splits in tasks.values()]
        names = sorted(set().union(*found), key=natural_key)
        if options.check_names:
            for together in found if options.own_classes else [set(names)]:
                _check_near_twins(sorted(together))
            if not options.own_classes and options.scenario != "task":
                _check_counted_classes(found, names)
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


def _check_near_twins(names: Sequence[str]) -> None:
    """Refuse names that differ only in case or spaces, unless they are letters such as ``A`` and ``a``."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(" ".join(name.casefold().split()), []).append(name)
    if twins := [group for group in alike.values() if len(group) > 1 and len(group[-1]) > 1]:
        raise CRWNError(
            f"the classes {', '.join(map(str, twins[:5]))} differ only in case or spaces. "
            "Spell them alike if they are one class, or set check_names to false if they are not."
        )


def _check_counted_classes(found: Sequence[set[str]], names: Sequence[str]) -> None:
    """Refuse tasks that each count their classes from the start to different ends: they seldom mean the same."""
    stems = {re.sub(r"[0-9]+$", "#", name) for name in names}
    counted = len(stems) == 1 and all(own == set(names[: len(own)]) for own in found)
    if counted and len({len(own) for own in found}) > 1:
        raise CRWNError(
            f"every task counts its classes from {names[0]!r}, so equal names may mean different things. If they "
            f"do, set own_classes to get {sum(map(len, found))} classes. If they are the same {len(names)}, list "
            "them in class_names, or set check_names to false."
        )


def numbered(subset: Subset, class_names: Sequence[str], options: Options) -> Subset:
    present, inverse = np.unique(subset.labels, return_inverse=True)
    counted = options.class_names is not None and present.dtype.kind == "i"
    positions = {str(position) if counted else name: position for position, name in enumerate(class_names)}
    for label in present.tolist():
        if str(label) not in positions:
            raise CRWNError(
                f"{subset.source.where} has the label {label!r}, for which class_names has no class"
            )
    numbers = np.array([positions[str(label)] for label in present.tolist()], np.int64)
    return subset._replace(labels=numbers[inverse])


def apply_scenario(
    named: Named, class_names: list[str], order: Sequence[int] | None, options: Options
) -> tuple[Named, list[str], bool]:
    """Return the tasks with their final classes, the outputs' names, and whether tasks have labels."""
    if options.own_classes:
        groups = _classes_of(named, order)
        class_names = [
            f"{task}/{class_names[n]}" for (task, _), own in zip(named, groups, strict=True) for n in own
        ]
        named, order = _renumbered(named, groups, [0, *itertools.accumulate(map(len, groups))]), None
    if options.scenario in ("class", "domain") and len(named) > 1:
        groups = _classes_of(named, order)
        # The tasks of a split by class are tested on classes of their own, however blurry their training data is.
        if options.scenario == "class" and order is None and all(own == groups[0] for own in groups):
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
    arrays = {id(splits["train"].labels): splits["train"].labels for _, splits in named}
    present = {
        key: sorted(np.unique(labels).tolist(), key=order.index if order else None)
        for key, labels in arrays.items()
    }
    return [present[id(splits["train"].labels)] for _, splits in named]


def _renumbered(named: Named, groups: Sequence[list[int]], starts: Sequence[int]) -> Named:
    """Number each task's classes from its start."""
    result = []
    for (task, splits), own, start in zip(named, groups, starts, strict=False):
        table = np.zeros(max(int(subset.labels.max(initial=0)) for subset in splits.values()) + 1, np.int64)
        table[own] = start + np.arange(len(own))
        result.append(
            (task, {split: subset._replace(labels=table[subset.labels]) for split, subset in splits.items()})
        )
    return result
