"""The examples of an update: read, matched to a model's classes, and rid of those that it has learned."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.memory import check_memory
from crwn_avalanche.data.digests import UNLABELLED, image_digests
from crwn_avalanche.data.labelled import read_labelled
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.serving.class_names import ClassMatcher

_CHUNK = 64


@dataclasses.dataclass(frozen=True)
class Example:
    """One labelled input.

    Attributes:
        x: The input, normalised for the model.
        name: Its class, as the model calls it or will.
        task: The name of its task.
        place: Its file or row, for messages.
        known_as: The outputs that the model has learned it under.
    """

    x: Tensor
    digest: int
    name: str
    task: str
    place: str
    known_as: set[int]


def read_examples(
    model: ContinualModel, source: Any, matcher: ClassMatcher, task: str | None, options: Mapping[str, Any]
) -> tuple[list[Example], list[Example]]:
    """Return the training examples, and those that the data sets aside for testing or validation."""
    preprocessing = model.catalog.inputs
    tasks = read_labelled(source, preprocessing, **options)
    if task is not None and len(tasks) > 1:
        raise CRWNError(f"--task names one task, but the data has the tasks {list(tasks)}")
    if not any("train" in splits for splits in tasks.values()):
        raise CRWNError("the data has only test or validation examples, which are never learned")
    count = sum(len(data) for splits in tasks.values() for data in splits.values())
    check_memory(f"{count:,} images at once", 8 * count * math.prod(preprocessing.shape))
    train: list[Example] = []
    test: list[Example] = []
    for own, splits in tasks.items():
        for split, data in splits.items():
            given = task is not None or len(tasks) > 1
            names = {label: matcher.name_of(label, task or own, given) for label in data.class_names}
            for rows in torch.arange(len(data)).split(_CHUNK):
                x = data.inputs(rows)
                digests = image_digests(x, preprocessing).tolist()
                known = model.image_digests.labels_of(x, preprocessing)
                for row, each, digest, labels in zip(rows.tolist(), x, digests, known, strict=True):
                    place = str(data.files[row]) if data.files else f"example {row} of {own} ({split})"
                    example = Example(each, digest, names[data.labels[row]], task or own, place, labels)
                    (train if split == "train" else test).append(example)
    return train, test


def unlearned(examples: Sequence[Example], matcher: ClassMatcher) -> list[Example]:
    """Return one copy of each example that the model has not learned. An image with two labels is refused."""
    first: dict[int, Example] = {}
    for example in examples:
        if (copy := first.setdefault(example.digest, example)).name != example.name:
            raise CRWNError(
                f"one image is in the classes {copy.name!r} ({copy.place}) and {example.name!r} "
                f"({example.place}): keep one"
            )
    if wrong := [example for example in first.values() if _has_another_label(example, matcher)]:
        example = wrong[0]
        names = [repr(matcher.names[label]) for label in sorted(example.known_as - {UNLABELLED})]
        raise CRWNError(
            f"{example.place} is labelled {example.name!r}, but the model has learned it as "
            f"{' and '.join(names) or 'another class'} (images like this: {len(wrong):,}). Nothing was learned. "
            "Take them out, or if the old labels were wrong, build the model again from corrected data."
        )
    return [example for example in first.values() if not example.known_as]


def _has_another_label(example: Example, matcher: ClassMatcher) -> bool:
    if UNLABELLED in example.known_as:  # then all that is certain is that its class has had examples
        return example.name not in matcher.learned
    return bool(example.known_as) and example.name not in (matcher.names[label] for label in example.known_as)


def as_tensors(examples: Sequence[Example], names: Sequence[str]) -> tuple[Tensor, Tensor]:
    """Return the inputs, and the position of each one's class among ``names``."""
    outputs = {name: output for output, name in enumerate(names)}
    return torch.stack([each.x for each in examples]), torch.tensor([outputs[each.name] for each in examples])
