"""Tasks that each bring some of the classes."""

from collections.abc import Sequence

import numpy as np

from crwn_avalanche.data.scenarios import Base, Cut
from crwn_avalanche.errors import CRWNError, check_int


def by_class(base: Base, n_experiences: int, class_order: Sequence[int] | None = None) -> Cut:
    check_int("n_experiences", n_experiences)
    classes = list(range(len(base.class_names)))
    order = classes if class_order is None else list(class_order)
    if sorted(order) != classes:
        raise CRWNError(f"class_order must hold each of the classes 0 to {classes[-1]} once, not {order}")
    if n_experiences > len(classes):
        raise CRWNError(f"n_experiences is {n_experiences}, but there are only {len(classes)} classes")
    for group in np.array_split(np.array(order, np.int64), n_experiences):
        parts = {split: part.only(np.isin(part.labels, group)) for split, part in base.parts.items()}
        yield ", ".join(base.class_names[number] for number in group), parts
