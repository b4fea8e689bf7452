"""Keeping copies of a training example out of the test and validation data."""

from collections import Counter

import numpy as np
import torch

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.data.options import Options
from crwn_avalanche.data.sources import SplitsByTask, Subset

# Published data sets have a few duplicates. More than this share of a split, or of one task's, is a mistake.
_LIMIT, _LIMIT_IN_A_TASK = 0.01, 0.1
# What a split must have nothing in common with. Validation data chooses settings, so it is not unseen.
SEEN_BEFORE = {"valid": ("train",), "test": ("train", "valid")}


class GroupedHoldout:
    """A stratified split that keeps the copies of an example on one side, within a task and across tasks.

    Tasks are given in order, so that a later task does not change the split of an earlier one.
    """

    def __init__(self, options: Options) -> None:
        self.grouped = options.duplicates != "keep"
        self.is_held: dict[int, bool] = {}  # by an example's key

    def note(self, kept: Subset, held: Subset) -> None:
        """Record a split that the user gave, so that later tasks follow it."""
        for subset, side in ((kept, False), (held, True)):
            self.is_held = dict.fromkeys(subset.keys.tolist(), side) | self.is_held

    def split(
        self, subset: Subset, classes: np.ndarray, share: float, generator: torch.Generator
    ) -> tuple[Subset, Subset]:
        """Return the examples to keep and those to hold out, in their old order. Each class keeps one."""
        keys, is_held = (subset.keys, self.is_held) if self.grouped else (np.arange(len(classes)), {})
        for label in np.unique(classes):
            own = keys[classes == label]
            # By key, in a random order: how many copies.
            groups = Counter(own[torch.randperm(len(own), generator=generator).numpy()].tolist())
            wanted = max(round(share * len(own)), 1) - sum(n for key, n in groups.items() if is_held.get(key))
            free = [key for key in groups if key not in is_held]
            if free and all(is_held.get(key, True) for key in groups):
                is_held[free.pop()] = False
            for key in free:
                is_held[key] = wanted > 0
                wanted -= groups[key]
        held = np.array([is_held[key] for key in keys.tolist()])
        return subset.only(~held), subset.only(held)


def check_duplicates(tasks: SplitsByTask, options: Options) -> tuple[SplitsByTask, dict[str, int]]:
    """Count the held-out examples that any task has seen, and refuse or drop them as ``options`` says.

    Returns:
        The tasks, and how many such examples are in ``test``, are in ``valid``, and were ``dropped``.
    """
    tasks, counts = (
        {task: dict(splits) for task, splits in tasks.items()},
        {"test": 0, "valid": 0, "dropped": 0},
    )
    for split, earlier in SEEN_BEFORE.items():
        seen = [splits[name] for splits in tasks.values() for name in earlier if name in splits]
        held = {task: splits[split] for task, splits in tasks.items() if split in splits}
        if not held:
            continue
        sizes = np.array([len(subset.rows) for subset in held.values()])
        found = np.isin(_keys_of(list(held.values())), _keys_of(seen))
        copies = dict(zip(held, np.split(found, sizes.cumsum()[:-1]), strict=True))
        counts["dropped" if options.duplicates == "drop" else split] += int(found.sum())
        worst = max(copies, key=lambda task: copies[task].mean())
        if options.duplicates == "drop":
            if copies[worst].all():
                raise CRWNError(
                    f"every example of {held[worst].source.where} is a duplicate, so none is left"
                )
            for task, subset in held.items():
                tasks[task][split] = subset.only(~copies[task])
        elif options.duplicates == "refuse" and (
            found.mean() > _LIMIT or copies[worst].mean() > _LIMIT_IN_A_TASK
        ):
            raise CRWNError(
                f"{found.sum():,} of the {len(found):,} {split} examples are also {' or '.join(earlier)} "
                f"examples, which would inflate the score: {_first_pair(held[worst].only(copies[worst]), seen)}. "
                f"Remove them, or set duplicates to drop to leave them out of the {split} data."
            )
    return tasks, counts


def _keys_of(subsets: list[Subset]) -> np.ndarray:
    return np.concatenate([subset.keys for subset in subsets])


def _first_pair(copies: Subset, seen: list[Subset]) -> str:
    key = copies.keys[0]
    originals = next(subset.only(subset.keys == key) for subset in seen if key in subset.keys)
    return f"{copies.source.name_of(copies.rows[0])} equals {originals.source.name_of(originals.rows[0])}"
