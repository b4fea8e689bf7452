"""Tasks that each bring some of the classes."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from crwn_avalanche._utils.errors import CRWNError, check_choice, check_int
from crwn_avalanche.data.images import plain_name
from crwn_avalanche.data.splitters import Base, NamedTask
from crwn_avalanche.data.splitters.draws import Draws


def by_class(
    base: Base,
    n_experiences: int | None,
    class_order: Sequence[int | str] | None = None,
    order_seed: int | str | None = None,
    first_task: int | None = None,
    named: int | None = None,
    increment: int | None = None,
    draws: Draws | None = None,
) -> Iterable[NamedTask]:
    """Split by class. A task is called after its classes, or after the first ``named`` of them."""
    draws, base.class_order = draws or Draws(), _order(base, class_order, order_seed)
    count = _count_tasks(len(base.class_order), n_experiences, first_task, increment)
    if draws.blurry is None:
        groups = _groups(np.array(base.class_order), count, first_task)
    elif first_task is None and increment is None:
        groups, blurry = draws.blurry_groups(base, count)
    else:
        raise CRWNError(
            "the tasks of a blurry stream have random sizes: give n_experiences, and no first_task or increment"
        )
    kept, homes = draws.thinned(base, groups), np.zeros(len(base.class_names), int)
    for task, group in enumerate(groups):
        homes[group] = task
    places = {split: homes[subset.labels] for split, subset in kept.items()}
    if draws.blurry is not None:  # a class is tested with the task where it is at home
        places["train"] = draws.moved(base, places["train"], np.isin(kept["train"].labels, blurry), count)
        base.class_order = np.concatenate(groups).tolist()
    for task, group in enumerate(groups):
        names = [base.class_names[number] for number in group[:named]]
        more = f" and {len(group) - len(names)} more" if len(group) > len(names) else ""
        yield (
            ", ".join(names) + more,
            {split: subset.only(places[split] == task) for split, subset in kept.items()},
        )


def _count_tasks(
    classes: int, n_experiences: int | None, first_task: int | None, increment: int | None
) -> int:
    if first_task is not None:
        check_int("first_task", first_task)
        if first_task > classes:
            raise CRWNError(f"first_task is {first_task} classes, but the data has only {classes}")
    if increment is None:
        if n_experiences is None:
            raise CRWNError("n_experiences is missing: say into how many tasks the classes are split")
        check_int("n_experiences", n_experiences)
        return n_experiences
    if n_experiences is not None:
        raise CRWNError("n_experiences and increment were both given: choose one of them")
    check_int("increment", increment)
    first = first_task or increment
    if classes <= first or (classes - first) % increment:
        raise CRWNError(
            f"the {classes} classes do not divide into a first task of {first} and later ones of {increment}. "
            "Choose other sizes, or give n_experiences for tasks that are nearly equal."
        )
    return 1 + (classes - first) // increment


def _order(base: Base, given: Any, seed: Any) -> list[int]:
    names = base.class_names
    classes = list(range(len(names)))
    if seed is not None:
        if given is not None:
            raise CRWNError("class_order and order_seed were both given: choose one of them")
        seed = base.seed % 2**32 if seed == "seed" else seed
        if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or not 0 <= int(seed) < 2**32:
            raise CRWNError(f"order_seed must be a whole number from 0 to 2**32 - 1, or 'seed', not {seed!r}")
        return np.random.RandomState(int(seed)).permutation(len(names)).tolist()
    listed = given.tolist() if hasattr(given, "tolist") else given
    order = classes if given is None else np.ravel(np.array(listed, object)).tolist()
    # Numbers are positions, unless they can only be names, such as the labels 1 to 10.
    if any(isinstance(each, str) for each in order) or (
        set(order) != set(classes) and sorted(map(str, order)) == sorted(names)
    ):
        for name in (order := [plain_name(each) for each in order]):
            check_choice("a class in class_order", name, names)
        order = [names.index(str(name)) for name in order]
    if len(order) != len(classes) or set(order) != set(classes):
        lacking = [names[number] for number in classes if number not in order]
        raise CRWNError(
            f"class_order must hold each of the classes 0 to {classes[-1]} once, not {given}"
            + f". It lacks {lacking}" * bool(lacking)
        )
    return [int(number) for number in order]


def _groups(order: np.ndarray, n_experiences: int, first_task: int | None) -> list[np.ndarray]:
    """Divide the classes among the tasks. If they do not divide evenly, the earlier tasks get one more."""
    if n_experiences > len(order):
        raise CRWNError(f"n_experiences is {n_experiences}, but there are only {len(order)} classes")
    if first_task is None:
        return np.array_split(order, n_experiences)
    left, later = len(order) - first_task, n_experiences - 1
    if left < later or (left and not later):
        raise CRWNError(
            f"first_task is {first_task} of {len(order)} classes, which does not fit with the {later} later tasks. "
            "n_experiences counts the first task too."
        )
    return [order[:first_task], *(np.array_split(order[first_task:], later) if later else ())]
