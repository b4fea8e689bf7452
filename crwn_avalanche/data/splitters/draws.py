"""Which of a class's examples a stream keeps, and where they go: few-shot, long-tailed and blurry streams."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from crwn_avalanche._utils.errors import CRWNError, check_int, check_number
from crwn_avalanche._utils.seeding import derive_seed
from crwn_avalanche.data.sources import Subset
from crwn_avalanche.data.splitters import Base


@dataclasses.dataclass(frozen=True, kw_only=True)
class Draws:
    """The keys of ``SplitClasses`` that choose examples, which describes them. The defaults keep all."""

    train_per_class: int | None = None
    test_per_class: int | None = None
    shots: int | None = None
    imbalance: float | None = None
    shuffle_ranks: bool = False
    blurry: float | None = None
    disjoint: float = 0.5
    draw_seed: int | str = "seed"

    def __post_init__(self) -> None:
        for name in ("train_per_class", "test_per_class", "shots"):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name))
        if self.imbalance is not None:
            check_number(
                "imbalance, the size of the rarest class over that of the largest,", self.imbalance, below=1
            )
        elif self.shuffle_ranks:
            raise CRWNError("shuffle_ranks is for a long tail: give imbalance too")
        if self.blurry is not None:
            check_number("blurry, the share of the examples that move,", self.blurry, zero=True, below=1)
            check_number("disjoint, a share of the classes,", self.disjoint, zero=True, below=1)
            if self.shots is not None:
                raise CRWNError("shots and blurry cannot be combined: a blurry stream has no base task")
        elif self.disjoint != Draws.disjoint:
            raise CRWNError("disjoint is for a blurry stream: give blurry too")
        if self.draw_seed != "seed":
            check_int("draw_seed, unless it is the word seed,", self.draw_seed, 0)

    def random(self, base: Base, *purpose: Any) -> np.random.RandomState:
        """Return a generator whose numbers NumPy keeps the same from release to release."""
        seed = base.seed if isinstance(self.draw_seed, str) else self.draw_seed
        return np.random.RandomState(derive_seed(seed, *purpose) % 2**32)

    def thinned(self, base: Base, groups: Sequence[np.ndarray]) -> dict[str, Subset]:
        """Return the splits without the examples that are not drawn. ``groups`` are the classes of each task."""
        train, classes = base.splits["train"], len(base.class_names)
        counts = np.bincount(train.labels, minlength=classes).clip(
            0, self.train_per_class or len(train.labels)
        )
        if self.imbalance is not None:
            counts = np.minimum(counts, self._long_tail(base, int(counts.max()), self.imbalance))
        if self.shots is not None:
            if len(groups) < 2:
                raise CRWNError("shots is for the tasks after the first, but there is only one task")
            novel = np.concatenate(groups[1:])
            if len(short := novel[counts[novel] < self.shots]):
                raise CRWNError(
                    f"shots is {self.shots}, but the class {base.class_names[short[0]]!r} has only {counts[short[0]]} "
                    f"training examples (classes with too few: {len(short)} of {len(novel)})"
                )
            counts[novel] = self.shots
        splits = dict(base.splits)
        if counts.sum() < len(train.labels):
            splits["train"] = _drawn(train, dict(enumerate(counts)), self.random(base, "train"))
        if self.test_per_class is not None:  # the same for every seed, as a held-out test set is
            most = dict.fromkeys(range(classes), self.test_per_class)
            splits["test"] = _drawn(splits["test"], most, np.random.RandomState(0))
        return splits

    def _long_tail(self, base: Base, largest: int, imbalance: float) -> np.ndarray:
        """Return ``int(largest * imbalance ** (rank / (classes - 1)))`` for each class (Liu et al., 2022)."""
        order = np.array(base.class_order)
        sizes = np.array(
            [int(largest * imbalance ** (rank / (len(order) - 1))) for rank in range(len(order))]
        )
        if not sizes[-1]:
            raise CRWNError(
                f"imbalance is {imbalance}, but the largest class has {largest} training examples, so "
                f"{int((sizes == 0).sum())} of the {len(order)} classes would have none. It must be above 1/{largest}."
            )
        return sizes[
            np.argsort(self.random(base, "ranks").permutation(order) if self.shuffle_ranks else order)
        ]

    def blurry_groups(self, base: Base, tasks: int) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the classes that are at home in each task, in random numbers, and those whose examples may move."""
        order, random = np.array(base.class_order), self.random(base, "sizes")
        kinds = np.split(order, [int(len(order) * self.disjoint + 1e-9)])
        if tasks < 2 or max(map(len, kinds)) < tasks:
            raise CRWNError(
                f"a blurry stream needs two tasks or more, and as many classes of one kind. There are {tasks} tasks, "
                f"{len(kinds[0])} disjoint classes and {len(kinds[1])} blurry ones."
            )
        parts = []
        for classes in kinds:
            # Cuts that differ leave no task without a class.
            enough = len(classes) >= tasks
            cuts = random.choice(
                np.arange(1, len(classes)) if enough else len(classes) + 1, tasks - 1, not enough
            )
            parts.append(np.split(classes, np.sort(cuts)))
        return [np.concatenate(own) for own in zip(*parts, strict=True)], kinds[1]

    def moved(self, base: Base, homes: np.ndarray, may_move: np.ndarray, tasks: int) -> np.ndarray:
        """Return the task of each training example, once ``blurry`` of those that may have gone to another."""
        random, rows, places = self.random(base, "moves"), np.flatnonzero(may_move), homes.copy()
        movers = random.permutation(rows)[: int(len(rows) * (self.blurry or 0) + 1e-9)]
        places[movers] = (homes[movers] + random.randint(1, tasks, len(movers))) % tasks
        return places


def _drawn(subset: Subset, counts: Mapping[int, int], random: np.random.RandomState) -> Subset:
    """Keep up to so many random examples of each class. A smaller count keeps some of the same ones."""
    order = random.permutation(len(subset.labels))
    kept = [order[subset.labels[order] == label][:count] for label, count in counts.items()]
    return subset.only(np.sort(np.concatenate(kept)))
