"""Save and restore Avalanche's datasets, such as replay buffers, as tensors of their examples."""

import itertools
from typing import Any

import torch
from avalanche.benchmarks.utils.flat_data import ConstantSequence, FlatData

from crwn_avalanche._utils.seeding import seeded
from crwn_avalanche.avalanche.datasets import (
    as_avalanche,
    batches_of,
    is_fixed,
)
from crwn_avalanche.avalanche.internals import extra_columns
from crwn_avalanche.data.preprocessing import Preprocessing
from crwn_avalanche.data.tasks import TensorTask
from crwn_avalanche.storage.objects import Unsaveable

_LARGEST = 2**30


def draws_at_random(dataset: Any) -> bool:
    """Return whether an example changes each time that it is read for training."""
    if is_fixed(dataset.train()):
        return False
    readings = []
    for seed in (0, 1):
        with seeded(seed):
            readings.append(next(iter(batches_of(dataset.train(), 16)))[0])
    return not torch.equal(*readings)


def dataset_to_tensors(dataset: Any) -> list[Any]:
    """Return the inputs, labels, task labels and, if there are any, the other columns by name."""
    if not len(dataset):
        return []
    if draws_at_random(dataset):
        raise Unsaveable("a dataset with random transforms")
    with seeded(0):
        if len(dataset) * torch.as_tensor(dataset[0][0]).nbytes > _LARGEST:
            raise Unsaveable("a dataset of more than 1 GiB")
        x, y, *rest = next(iter(batches_of(dataset.train(), len(dataset))))
    names = extra_columns(dataset) or ["targets_task_labels"]
    if len(names) != len(rest):
        raise Unsaveable("a dataset with more than inputs, labels and named attributes")
    columns = dict(zip(names, rest, strict=True))
    return [x, y, columns.pop("targets_task_labels", torch.zeros_like(y)), *[columns] * bool(columns)]


def tensors_to_dataset(tensors: list[Any]) -> Any:
    x, y, task_labels, *columns = tensors or [torch.empty(0, dtype=torch.long)] * 3
    # As in an unbroken run. Avalanche fails to concatenate a plain list of labels with a constant one.
    runs = [ConstantSequence(label, len([*run])) for label, run in itertools.groupby(task_labels.tolist())]
    return as_avalanche(TensorTask(x, y), runs[0] if len(runs) == 1 else FlatData(runs), **dict(*columns))


def dataset_bytes(dataset: Any, preprocessing: Preprocessing | None) -> int:
    """Return the bytes that the examples take. Pixels count as one byte each, as in the field's papers."""
    if not len(dataset):
        return 0
    with seeded(0):
        x, *columns = (column[0] for column in next(iter(batches_of(dataset.eval(), 1))))
    pixels = x.ndim == 3 and (preprocessing is None or preprocessing.pixels)
    return len(dataset) * ((x.numel() if pixels else x.nbytes) + sum(column.nbytes for column in columns))
