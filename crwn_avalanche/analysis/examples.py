"""Draw random examples of each task from a stream, a benchmark or a dict of datasets."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.seeding import derive_seed, generator, seeded
from crwn_avalanche.data.tasks import TaskData, TaskStream
from crwn_avalanche.models.base import ContinualModel

_BATCH = 64
_FORMS = (
    "give a stream such as benchmark.test_stream, or a dict from task labels to datasets of (input, class)"
)


class _TaskDataset(NamedTuple):
    """The examples of one task in one dataset (all, or some ``rows``), and the position of their experience."""

    label: int
    position: int
    dataset: Any
    rows: Tensor | None = None


class Examples(NamedTuple):
    """The examples of one task, which may be spread over several datasets."""

    label: int
    sources: list[_TaskDataset]

    def draw(self, count: int, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield batches of inputs and classes: ``count`` distinct random examples, or all if there are fewer.

        Each task draws rows of its own. Tasks often transform the same images, and an image paired with
        its own transform would pass for two examples of a class.
        """
        sizes = [len(dataset if rows is None else rows) for *_, dataset, rows in self.sources]
        if not sum(sizes):
            raise CRWNError(f"the data of task {self.label} has no examples")
        chosen = torch.randperm(sum(sizes), generator=generator(seed, "examples", self.label))[:count]
        start = 0
        for (*_, dataset, rows), size in zip(self.sources, sizes, strict=True):
            inside = chosen[(chosen >= start) & (chosen < start + size)] - start
            for first in range(0, len(inside), _BATCH):
                batch = inside[first : first + _BATCH]
                own_seed = derive_seed(seed, "transforms", self.label, start, first)
                yield _fetch(dataset, batch if rows is None else rows[batch], own_seed)
            start += size


def _fetch(dataset: Any, rows: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    if isinstance(dataset, TaskData):
        return dataset.inputs(rows), dataset.targets[rows]
    with seeded(seed):  # random transforms must not use up the numbers that training is about to draw
        items = [dataset[row] for row in rows.tolist()]
    try:
        inputs = torch.stack([torch.as_tensor(item[0]) for item in items])
        return inputs, torch.tensor([int(item[1]) for item in items])
    except (TypeError, ValueError, RuntimeError, IndexError, KeyError) as error:
        raise CRWNError(f"a dataset must give pairs of a tensor and a class number: {error}") from error


def by_task(data: Any, model: ContinualModel) -> dict[int, Examples]:
    """Group ``data`` by task label. It may be experiences, a benchmark (its test data), or a dict of datasets."""
    sources = list(_task_datasets(data))
    # With a router, the strategy makes a task of each experience of a stream that has no task labels.
    numbered = (
        model.router is not None and len(model.tasks) > 1 and not any(source.label for source in sources)
    )
    tasks: dict[int, Examples] = {}
    for source in sources:
        label = source.position if numbered else source.label
        tasks.setdefault(label, Examples(label, [])).sources.append(source)
    return tasks


def training_data(stream: TaskStream) -> TaskStream:
    """Return the stream with its training data as the test data, which is what the analyses read."""
    return dataclasses.replace(stream, test=stream.train)


def _task_datasets(data: Any) -> Iterator[_TaskDataset]:
    if isinstance(getattr(data, "data", None), TaskStream):
        data = data.data
    if isinstance(data, TaskStream):
        yield from map(_TaskDataset, data.labels, itertools.count(), data.test)
    elif isinstance(data, Mapping):
        yield from (_TaskDataset(label, label, dataset) for label, dataset in data.items())
    elif isinstance(stream := getattr(data, "test_stream", data), Iterable):
        for position, experience in enumerate(stream):
            yield from _experience_datasets(experience, getattr(experience, "current_experience", position))
    else:
        raise CRWNError(f"cannot read tasks from a {type(data).__name__}: {_FORMS}")


def _experience_datasets(experience: Any, position: int) -> Iterator[_TaskDataset]:
    if not hasattr(experience, "dataset"):
        raise CRWNError(f"a {type(experience).__name__} is not an experience: {_FORMS}")
    dataset = experience.dataset.eval() if hasattr(experience.dataset, "eval") else experience.dataset
    each = getattr(dataset, "targets_task_labels", [0])
    labels = sorted({int(label) for label in getattr(experience, "task_labels", each)})
    if len(labels) == 1:
        yield _TaskDataset(labels[0], position, dataset)
    else:
        each = torch.tensor(list(each))
        yield from (
            _TaskDataset(label, position, dataset, (each == label).nonzero()[:, 0]) for label in labels
        )
