"""Load batches from any Avalanche dataset: by slicing where that gives the same examples, else one by one.

Avalanche fetches an example at a time through several wrappers, which would take most of a run's time.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from avalanche.benchmarks.utils.classification_dataset import TaskAwareSupervisedClassificationDataset
from avalanche.benchmarks.utils.data_attribute import DataAttribute, TaskLabels, TensorDataAttribute
from avalanche.benchmarks.utils.data_loader import ReplayDataLoader
from avalanche.benchmarks.utils.flat_data import ConstantSequence
from avalanche.benchmarks.utils.transform_groups import TransformGroups
from avalanche.benchmarks.utils.utils import concat_datasets
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset, default_collate

from crwn_avalanche.avalanche.internals import batch_rows, extra_columns, node_of, root_of
from crwn_avalanche.data.batches import AugmentedBatches, Batches, ChainedTasks, Order
from crwn_avalanche.data.tasks import TaskData, TensorTask
from crwn_avalanche.data.transforms import Augmentation


def batches_of(
    dataset: Any,
    batch_size: int,
    *,
    seed: int | None = None,
    drop_last: bool = False,
    device: torch.device | str = "cpu",
    lazy: bool = False,
    order: Order | None = None,
    **loader_arguments: Any,
) -> Any:
    """Return a loader of ``[x, y, task_labels]``, shuffled if there is a ``seed``, or else in an ``order`` of its own.

    ``loader_arguments``, such as ``num_workers``, serve datasets that must be read example by example.
    """
    order = order or Order(len(dataset), batch_size, seed, drop_last)
    if chained := _sliceable(dataset):
        return Batches(chained, _task_labels([dataset]), order, device, lazy)
    if (augmentation := _augmentation(dataset)) and (chained := _sliceable(dataset.eval())):
        return AugmentedBatches(Batches(chained, _task_labels([dataset]), order), augmentation, device)
    return _OneByOne(dataset, order, loader_arguments)


def sped_up(loader: Any, device: torch.device) -> Any:
    """Return a replay loader that slices whole batches, if it can, and keeps Avalanche's choice of examples."""
    if type(loader) is not ReplayDataLoader or loader.loader_kwargs["collate_fn"] is not default_collate:
        return loader
    parts = [part for dataset in loader.datasets if (part := _sliceable(dataset))]
    if len(parts) < len(loader.datasets):
        return loader
    return Batches(_joined(parts), _task_labels(loader.datasets), _OrderOf(loader), device)


class SizedBatches:
    """An iterator of batches with a length, which progress bars ask for."""

    def __init__(self, batches: Iterator[Any], length: int) -> None:
        self.batches, self.length = batches, length

    def __iter__(self) -> Iterator[Any]:
        return self.batches

    def __len__(self) -> int:
        return self.length


class GroupSampler:
    """Draws the same number of random examples from each of several small datasets."""

    def __init__(self, datasets: Sequence[Any]) -> None:
        self.sizes, self.whole = [len(dataset) for dataset in datasets], concat_datasets(datasets).train()
        self.kept = next(iter(batches_of(self.whole, len(self.whole)))) if _sliceable(self.whole) else None

    def draw(self, count: int) -> list[Tensor]:
        starts = itertools.accumulate([0, *self.sizes])
        rows = torch.cat([next(starts) + torch.randperm(size)[:count] for size in self.sizes])
        if self.kept is None:  # then it has transforms, which draw anew each time
            return with_task_labels(self.whole.collate_fn([self.whole[row] for row in rows.tolist()]))
        return [column[rows] for column in self.kept]


class _OrderOf(Order):
    predictable = False

    def __init__(self, loader: Any) -> None:
        super().__init__(len(loader), 1)
        self.loader = loader

    def rows(self, device: torch.device) -> Iterable[Tensor]:
        torch.empty((), dtype=torch.int64).random_()  # a DataLoader draws this before its sampler does
        return (torch.tensor(rows, device=device) for rows in batch_rows(self.loader))


def is_fixed(dataset: Any) -> bool:
    """Return whether the examples are known, without reading any, to be the same each time."""
    return _sliceable(dataset) is not None


def rows_in_source(dataset: Any) -> Tensor | None:
    """Return the examples' rows in the one ``TaskData`` that they are a plain subset of, if they are."""
    chained = _sliceable(dataset)
    return chained.rows if chained and len(chained.sources) == 1 else None


def _sliceable(dataset: Any) -> ChainedTasks | None:
    if set(extra_columns(dataset)) - {"targets_task_labels"} or dataset.collate_fn is not default_collate:
        return None
    return _chained(*root_of(dataset))


def _augmentation(dataset: Any) -> Augmentation | None:
    """Return our augmentation, if it is the one transform that every example goes through."""

    def chains(data: Any, group: str) -> list[list[Any]]:
        if (node := node_of(data, group)) is None:
            return [[]]
        return [[*below, *node.transforms] for part in node.parts for below in chains(part, group)]

    first, *others = chains(*root_of(dataset)) or [[]]
    steps = getattr(first[0], "transforms", []) if len(first) == 1 else []
    ours = len(steps) == 1 and isinstance(steps[0], Augmentation)
    return steps[0] if ours and all(other == first for other in others) else None


class _OneByOne:
    """Reads a dataset example by example. It is no ``DataLoader``, or Lightning would replace its sampler."""

    def __init__(self, dataset: Any, order: Order, arguments: dict[str, Any]) -> None:
        self.batch_sampler = order
        self.loader = DataLoader(dataset, batch_sampler=order, collate_fn=dataset.collate_fn, **arguments)

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[list[Tensor]]:
        for batch in self.loader:
            yield with_task_labels(batch)


def with_task_labels(batch: Sequence[Tensor]) -> Any:
    return [*batch, torch.zeros(len(batch[0]), dtype=torch.long)] if len(batch) == 2 else batch


def as_avalanche(
    task: TaskData, task_labels: Sequence[int], augmentation: Callable | None = None, /, **columns: Tensor
) -> TaskAwareSupervisedClassificationDataset:
    attributes = [DataAttribute(_Integers(task.targets), "targets"), TaskLabels(task_labels)]
    attributes += [
        TensorDataAttribute(list(rows), name, use_in_getitem=True) for name, rows in columns.items()
    ]
    groups = augmentation and TransformGroups({"train": augmentation, "eval": None})
    return TaskAwareSupervisedClassificationDataset(
        [task], data_attributes=attributes, transform_groups=groups
    )


class _Integers(Sequence):
    """A tensor read as Python integers, without the list that Avalanche would copy it into."""

    def __init__(self, values: Tensor) -> None:
        self._values = values.numpy()

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: int | slice) -> int:  # type: ignore[override]
        return self._values[index].tolist()


def _chained(data: Any, group: str, rows: Tensor | None = None) -> ChainedTasks | None:
    """See through Avalanche's subsets and concatenations. None if a transform or foreign data is inside.

    Only the ``rows`` that are in use are followed down, since a small replay buffer lies on ever longer index lists.
    """
    if isinstance(data, TaskData):
        return ChainedTasks([data], rows)
    if type(data) is TensorDataset and len(data.tensors) == 2 and data.tensors[1].ndim == 1:
        return ChainedTasks([TensorTask(*data.tensors)], rows)
    if (node := node_of(data, group)) is None or node.transforms or not node.parts:
        return None
    if (own := node.rows) is not None:
        rows = _as_tensor(own if rows is None else [own[row] for row in rows.tolist()])
    if rows is None:
        parts = [part for child in node.parts if (part := _chained(child, group))]
        return _joined(parts) if len(parts) == len(node.parts) else None
    if ((rows < 0) | (rows >= sum(map(len, node.parts)))).any():  # Avalanche has its own way with these
        return None
    parts, places, start = [], [], 0
    for child in node.parts:
        places.append(((start <= rows) & (rows < start + len(child))).nonzero()[:, 0])
        if (part := _chained(child, group, rows[places[-1]] - start)) is None:
            return None
        parts.append(part)
        start += len(child)
    joined = _joined(parts)
    assert joined.rows is not None
    return ChainedTasks(joined.sources, joined.rows[torch.cat(places).argsort()])


def _joined(parts: list[ChainedTasks]) -> ChainedTasks:
    sources = [source for part in parts for source in part.sources]
    if all(part.rows is None for part in parts):
        return ChainedTasks(sources)
    rows, start = [], 0
    for part in parts:
        size = sum(map(len, part.sources))
        rows.append(start + (torch.arange(size) if part.rows is None else part.rows))
        start += size
    return ChainedTasks(sources, torch.cat(rows))


def _task_labels(datasets: Sequence[Any]) -> Tensor | int:
    given = (
        getattr(getattr(d, "targets_task_labels", None), "data", ConstantSequence(0, len(d)))
        for d in datasets
    )
    columns = list(given)
    if len(columns) == 1 and isinstance(columns[0], ConstantSequence):
        return int(columns[0][0])
    labels = torch.cat([_as_tensor(values) for values in columns])
    return int(labels[0]) if (labels == labels[0]).all() else labels


def _as_tensor(values: Any) -> Tensor:
    if isinstance(values, ConstantSequence):
        return torch.full([len(values)], int(values[0]))
    if (node := node_of(values)) is not None and node.rows is None:
        return torch.cat([_as_tensor(part) for part in node.parts])
    return torch.tensor([int(values[i]) for i in range(len(values))], dtype=torch.long)
