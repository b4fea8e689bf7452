"""Tasks that each bring some of the classes."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from crwn_avalanche._utils.errors import CRWNError, check_choice, check_int
from crwn_avalanche.data.images import plain_name
from crwn_avalanche.data.splitters import Base, NamedTask


def by_class(
    base: Base,
    n_experiences: int,
    class_order: Sequence[int | str] | None = None,
    order_seed: int | str | None = None,
    first_task: int | None = None,
    named: int | None = None,
) -> Iterable[NamedTask]:
    """Split by class. A task is called after its classes, or after the first ``named`` of them."""
    check_int("n_experiences", n_experiences)
    base.class_order = _order(base, class_order, order_seed)
    for group in _groups(np.array(base.class_order), n_experiences, first_task):
        names = [base.class_names[number] for number in group[:named]]
        more = f" and {len(group) - len(names)} more" if len(group) > len(names) else ""
        splits = {split: subset.only(np.isin(subset.labels, group)) for split, subset in base.splits.items()}
        yield ", ".join(names) + more, splits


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
    check_int("first_task", first_task)
    left, later = len(order) - first_task, n_experiences - 1
    if left < later or (left and not later):
        raise CRWNError(
            f"first_task is {first_task} of {len(order)} classes, which does not fit with the {later} later tasks. "
            "n_experiences counts the first task too."
        )
    return [order[:first_task], *(np.array_split(order[first_task:], later) if later else ())]
