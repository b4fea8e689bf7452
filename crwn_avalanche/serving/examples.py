"""Labelled examples for a model that exists: read, matched to its classes, and compared with what it has learned."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.data.digests import UNLABELLED, image_digests
from crwn_avalanche.data.labelled import read_labelled
from crwn_avalanche.data.sources import chunks
from crwn_avalanche.data.tasks import TaskData, TensorTask
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.serving.class_names import ClassMatcher

# Data that is larger than this is decoded again when it is used.
_KEPT_BYTES = 2**30


@dataclasses.dataclass(frozen=True)
class Example:
    """One labelled input.

    Attributes:
        data: What serves it, as its example number ``row``.
        name: Its class, as the model calls it or will.
        task: The name of its task.
        place: Its file or row, for messages.
        known_as: The outputs that the model has learned it under.
    """

    data: TaskData
    row: int
    digest: int
    name: str
    task: str
    place: str
    known_as: set[int]


class Examples(TaskData):
    """Serves these examples in batches. Their ``targets`` are the positions of their classes among ``names``."""

    def __init__(self, examples: Sequence[Example], names: Sequence[str]) -> None:
        outputs = {name: output for output, name in enumerate(names)}
        super().__init__(torch.tensor([outputs[each.name] for each in examples]))
        self._examples = examples

    def inputs(self, indices: Tensor) -> Tensor:
        return inputs_of([self._examples[index] for index in indices.tolist()])


def inputs_of(examples: Sequence[Example]) -> Tensor:
    """Return the examples' inputs, normalised for the model, on the CPU."""
    runs = itertools.groupby(examples, lambda each: each.data)
    return torch.cat([data.inputs(torch.tensor([each.row for each in run])) for data, run in runs])


def read_examples(
    model: ContinualModel, source: Any, matcher: ClassMatcher, task: str | None, options: Mapping[str, Any]
) -> tuple[list[Example], list[Example]]:
    """Return the training examples, and those that the data sets aside for testing or validation."""
    preprocessing = model.catalog.inputs
    tasks = read_labelled(source, preprocessing, **options)
    if task is not None and len(tasks) > 1:
        raise CRWNError(f"--task names one task, but the data has the tasks {list(tasks)}")
    count = sum(len(data) for splits in tasks.values() for data in splits.values())
    fits = 4 * count * math.prod(preprocessing.shape) <= _KEPT_BYTES
    train: list[Example] = []
    test: list[Example] = []
    for own, splits in tasks.items():
        for split, data in splits.items():
            given = task is not None or len(tasks) > 1
            names = {label: matcher.name_of(label, task or own, given) for label in data.class_names}
            values = torch.empty(len(data) if fits else 0, *preprocessing.shape)
            served = TensorTask(values, data.targets) if fits else data
            for run in chunks(len(data), preprocessing.shape):
                x = data.inputs(torch.arange(run.start, run.stop))
                if fits:
                    values[run] = x
                digests = image_digests(x, preprocessing).tolist()
                known = model.image_digests.labels_of(x, preprocessing)
                for row, digest, labels in zip(range(run.start, run.stop), digests, known, strict=True):
                    place = str(data.files[row]) if data.files else f"example {row} of {own} ({split})"
                    example = Example(
                        served, row, digest, names[data.labels[row]], task or own, place, labels
                    )
                    (train if split == "train" else test).append(example)
    return train, test


def distinct(examples: Sequence[Example]) -> list[Example]:
    """Return one copy of each example. An image with two labels is refused."""
    first: dict[int, Example] = {}
    for example in examples:
        if (copy := first.setdefault(example.digest, example)).name != example.name:
            raise CRWNError(
                f"one image is in the classes {copy.name!r} ({copy.place}) and {example.name!r} "
                f"({example.place}): keep one"
            )
    return list(first.values())


def unlearned(examples: Sequence[Example], matcher: ClassMatcher, relabel: bool) -> list[Example]:
    """Return one copy of each example that the model has not learned, or with ``relabel`` not under this label."""
    examples = distinct(examples)
    if relabel:
        return [each for each in examples if {matcher.names[label] for label in each.known_as} != {each.name}]
    if wrong := [example for example in examples if _has_another_label(example, matcher)]:
        example = wrong[0]
        names = [repr(matcher.names[label]) for label in sorted(example.known_as - {UNLABELLED})]
        raise CRWNError(
            f"{example.place} is labelled {example.name!r}, but the model has learned it as "
            f"{' and '.join(names) or 'another class'} (images like this: {len(wrong):,}). Nothing was learned. "
            "Take them out, or if the old labels were wrong, pass --relabel."
        )
    return [example for example in examples if not example.known_as]


def _has_another_label(example: Example, matcher: ClassMatcher) -> bool:
    if UNLABELLED in example.known_as:  # then all that is certain is that its class has had examples
        return example.name not in matcher.learned
    return bool(example.known_as) and example.name not in (matcher.names[label] for label in example.known_as)
