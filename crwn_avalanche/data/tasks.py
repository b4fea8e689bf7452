"""A task's examples, fetched a batch at a time, and a stream of such tasks."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset


class TaskData(Dataset):
    """Labelled examples that can be fetched in bulk. Example ``i`` is the same whenever it is fetched.

    A subclass implements ``inputs``.

    Attributes:
        targets: The class of each example, ``(n,)`` int64 on the CPU.
    """

    def __init__(self, targets: Tensor) -> None:
        self.targets = targets

    def inputs(self, indices: Tensor) -> Tensor:
        """Return the examples at ``indices``, ready for the model: ``(len(indices), *shape)`` float32.

        ``indices`` lie on the device that trains. Data that can be kept there returns its batch there;
        other data returns it on the CPU.
        """
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        label = int(self.targets[index])
        return self.inputs(torch.tensor([index % len(self)]))[0], label


class OnDevices:
    """A tensor that is copied to each device at most once."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._copies = {tensor.device: tensor}

    def on(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            self._copies[device] = self.tensor.to(device)
        return self._copies[device]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskStream:
    """The tasks of a benchmark, in order, with what a run has to record about them.

    Attributes:
        name: What the data is called in results.
        task_names: A name for each experience.
        class_names: A name for each class, over all tasks.
        fingerprints: For each experience, a digest that, with the task names, tells whether two streams hold
            the same examples up to there.
        preprocessing: How a file becomes a model's input, as JSON values.
        task_labels: The label of each experience; by default its position.
        scenario: ``task``, ``domain`` or ``class``, if the user chose one.
        class_order: For a split by class: the source's class numbers, in the order in which they arrive.
        augmentation: What turns a training example into a random variant of it, each time that it is read.
        shrunk_from: The images' typical height and width, if the default size is smaller than that. None if
            they keep their size, or if the user chose one.
        duplicates: How many ``test`` and ``valid`` examples of the source have a copy among those that are
            trained or validated on, and how many more were ``dropped`` for that reason.
    """

    name: str
    train: Sequence[TaskData]
    test: Sequence[TaskData]
    valid: Sequence[TaskData] | None = None
    input_shape: tuple[int, ...]
    task_names: Sequence[str]
    class_names: Sequence[str]
    fingerprints: Sequence[str]
    preprocessing: dict[str, Any]
    task_labels: Sequence[int] | None = None
    scenario: str | None = None
    class_order: list[int] | None = None
    augmentation: Callable[[Tensor], Tensor] | None = None
    shrunk_from: tuple[int, ...] | None = None
    duplicates: dict[str, int] | None = None

    @property
    def labels(self) -> list[int]:
        return list(range(len(self.train)) if self.task_labels is None else self.task_labels)

    @property
    def fingerprint(self) -> str:
        return self.fingerprints[-1]

    def begins_with(self, task_names: Sequence[str], fingerprint: str) -> bool:
        """Return whether a run that stored these task names and this fingerprint learned from this data."""
        count = len(task_names)
        return (
            list(self.task_names[:count]) == list(task_names) and self.fingerprints[count - 1] == fingerprint
        )

    def first(self, count: int) -> "TaskStream":
        per_task = ("train", "test", "valid", "task_names", "task_labels", "fingerprints")
        kept = {name: value[:count] for name in per_task if (value := getattr(self, name)) is not None}
        return dataclasses.replace(self, **kept)


def classes_of(tasks: Sequence[TaskData]) -> list[frozenset[int]]:
    """Return the classes of each task. Rotations and their like share their targets among thousands."""
    distinct = {id(task.targets): task.targets for task in tasks}
    classes = {key: frozenset(targets.unique().tolist()) for key, targets in distinct.items()}
    return [classes[id(task.targets)] for task in tasks]


class TensorTask(TaskData):
    def __init__(self, x: Tensor, y: Tensor) -> None:
        super().__init__(y)
        self.x = x

    def inputs(self, indices: Tensor) -> Tensor:
        return self.x[indices.to(self.x.device)]
