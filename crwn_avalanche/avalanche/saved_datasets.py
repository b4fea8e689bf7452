"""Avalanche's datasets in a checkpoint: the examples themselves, as a replay buffer needs them."""

from typing import Any

import torch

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
    """Whether an example is another one each time that it is read for training."""
    if is_fixed(dataset.train()):
        return False
    readings = []
    for seed in (0, 1):
        with seeded(seed):
            readings.append(next(iter(batches_of(dataset.train(), 16)))[0])
    return not torch.equal(*readings)


def dataset_to_tensors(dataset: Any) -> list[Any]:
    """Inputs, labels, task labels and, if there are any, the other columns by name."""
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
    return as_avalanche(TensorTask(x, y), task_labels.tolist(), **dict(*columns))


def dataset_bytes(dataset: Any, preprocessing: Preprocessing | None) -> int:
    """What keeping the examples takes. Pixels count as one byte each, as in the field's papers."""
    if not len(dataset):
        return 0
    with seeded(0):
        x, *columns = (column[0] for column in next(iter(batches_of(dataset.eval(), 1))))
    pixels = x.ndim == 3 and (preprocessing is None or preprocessing.pixels)
    return len(dataset) * ((x.numel() if pixels else x.nbytes) + sum(column.nbytes for column in columns))
