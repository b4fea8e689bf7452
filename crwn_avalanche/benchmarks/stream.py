"""A stream of tasks as an Avalanche benchmark."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

from avalanche.benchmarks.scenarios.dataset_scenario import DatasetExperience
from avalanche.benchmarks.scenarios.generic_scenario import CLScenario, SequenceCLStream
from avalanche.benchmarks.utils.classification_dataset import TaskAwareSupervisedClassificationDataset
from avalanche.benchmarks.utils.data_attribute import DataAttribute, TaskLabels
from avalanche.benchmarks.utils.flat_data import ConstantSequence
from torch import Tensor

from crwn_avalanche.data.tasks import TaskData, TaskStream
from crwn_avalanche.models.base import ContinualModel


class Benchmark(CLScenario):
    """Has ``train_stream``, ``test_stream`` and, if data was held out, ``valid_stream``.

    Experiences are made when they are asked for, so a long stream costs no more than a short one.
    """

    train_stream: "_Stream"
    test_stream: "_Stream"

    def __init__(self, data: TaskStream) -> None:
        self.data = data
        self.n_experiences = len(data.train)
        self.n_classes = len(data.class_names)
        self.input_shape = data.input_shape
        self.task_names = list(data.task_names)
        self.class_names = list(data.class_names)
        self.task_labels = data.labels
        splits = {"train": data.train, "test": data.test, "valid": data.valid}
        super().__init__([_Stream(name, self, tasks) for name, tasks in splits.items() if tasks is not None])


def as_avalanche(task: TaskData, task_labels: Sequence[int]) -> TaskAwareSupervisedClassificationDataset:
    attributes = [DataAttribute(_Integers(task.targets), "targets"), TaskLabels(task_labels)]
    return TaskAwareSupervisedClassificationDataset([task], data_attributes=attributes)


class _Integers(Sequence):
    """A tensor read as Python integers, without the list that Avalanche would copy it into."""

    def __init__(self, values: Tensor) -> None:
        self._values = values.numpy()

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: int | slice) -> int:  # type: ignore[override]
        return self._values[index].tolist()


class _Experience(DatasetExperience):
    def __init__(self, benchmark: Benchmark, task: TaskData, position: int) -> None:
        self.task_label = benchmark.task_labels[position]
        self.task_labels = [self.task_label]
        self.task_name = benchmark.task_names[position]
        self.benchmark = benchmark
        self._task = task
        dataset = as_avalanche(task, ConstantSequence(self.task_label, len(task)))
        super().__init__(dataset=dataset, current_experience=position)

    @property
    def classes_in_this_experience(self) -> list[int]:
        return self._task.targets.unique().tolist()

    @property
    def previous_classes(self) -> list[int]:
        return _classes(self.origin_stream.tasks[: self.current_experience])

    @property
    def classes_seen_so_far(self) -> list[int]:
        return _classes(self.origin_stream.tasks[: self.current_experience + 1])

    @property
    def future_classes(self) -> list[int]:
        return sorted(set(_classes(self.origin_stream.tasks)) - set(self.classes_seen_so_far))


def _classes(tasks: Sequence[TaskData]) -> list[int]:
    return sorted({label for task in tasks for label in task.targets.unique().tolist()})


class _Stream(SequenceCLStream):
    def __init__(self, name: str, benchmark: Benchmark, tasks: Sequence[TaskData]) -> None:
        self.tasks = tasks
        super().__init__(name, benchmark, set_stream_info=False)  # it would number stream[-1] as -1

    def _full_length(self) -> int:
        return len(self.tasks)

    def _make_experience(self, experience_idx: int) -> _Experience:
        position = range(len(self.tasks))[experience_idx]
        experience = _Experience(self.benchmark, self.tasks[position], position)
        experience.origin_stream = self
        return experience


def describe_data(
    model: ContinualModel, experience: Any, *, learning: bool = True, label: int | None = None
) -> None:
    """Give the model the preprocessing of an experience of ours and, if it is learning it, the names.

    ``label`` is the task that it learns it as, which a router may have chosen.
    """
    if not isinstance(experience, _Experience):
        return
    data = experience.benchmark.data
    model.metadata.setdefault("preprocessing", data.preprocessing)
    if not learning:
        return
    label = experience.task_label if label is None else label
    if model.router is not None and not any(data.labels):  # then each experience is a task
        data = dataclasses.replace(data, task_labels=None)
    new = data.metadata(label)
    _spare_old_tasks(model, new, label)
    for key, value in new.items():
        if key.startswith("task_"):
            model.metadata.setdefault(key, {}).update(value)
        else:
            model.metadata[key] = value
    # A task from another model had its own names for the classes.
    model.metadata.get("task_class_names", {}).pop(str(label), None)


def _spare_old_tasks(model: ContinualModel, new: dict[str, Any], label: int) -> None:
    """Data other than the model has learned from must not change its tasks unnoticed."""
    if not model.needs_task_labels or not model.tasks:
        return
    old = model.metadata
    if old.get("class_names", new["class_names"]) != new["class_names"]:
        for known in model.task_labels:
            old.setdefault("task_class_names", {}).setdefault(str(known), old["class_names"])
    was, now = (names.get("task_names", {}).get(str(label)) for names in (old, new))
    if model.has_task(label) and None not in (was, now) and was != now:
        warnings.warn(
            f"the task {now!r} has the label {label}, under which the model has learned {was!r}, and trains "
            "over it. To add a task, put it after the old ones in one benchmark, and train on it alone.",
            stacklevel=2,
        )
    if old["preprocessing"] != new["preprocessing"] and new["preprocessing"].get("pixels", True):
        warnings.warn(
            f"this data has the preprocessing {new['preprocessing']}, but predict and export will apply the "
            f"model's, {old['preprocessing']}. Give the benchmark that size, mean and std.",
            stacklevel=2,
        )
