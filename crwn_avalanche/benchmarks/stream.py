"""A stream of tasks as an Avalanche benchmark."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

from avalanche.benchmarks.scenarios.dataset_scenario import DatasetExperience
from avalanche.benchmarks.scenarios.generic_scenario import CLScenario, SequenceCLStream
from avalanche.benchmarks.utils.flat_data import ConstantSequence

from crwn_avalanche.data.preprocessing import Preprocessing
from crwn_avalanche.data.tasks import TaskData, TaskStream
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.catalog import Task
from crwn_avalanche.seam.datasets import as_avalanche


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
    catalog, data = model.catalog, experience.benchmark.data
    preprocessing = Preprocessing.from_json(data.preprocessing)
    catalog.preprocessing = catalog.preprocessing or preprocessing
    if not learning:
        return
    label = experience.task_label if label is None else label
    name, classes = experience.task_name, experience.classes_in_this_experience
    if label == experience.task_label and label in data.labels[: experience.current_experience]:
        name = data.task_names[data.labels.index(label)]  # it goes on with an earlier experience's task
        classes = sorted({*classes, *(catalog[label].classes or [])})
    if model.needs_task_labels and model.tasks:
        _spare_old_tasks(model, Task(label, name, classes, list(data.class_names)), preprocessing)
    catalog.enter(Task(label, name, classes))
    catalog.common_names, catalog.preprocessing = list(data.class_names), preprocessing


def _spare_old_tasks(model: ContinualModel, new: Task, preprocessing: Preprocessing) -> None:
    """Data other than the model has learned from must not change its tasks unnoticed."""
    catalog = model.catalog
    if catalog.common_names not in ([], new.class_names):
        for old in map(catalog.__getitem__, model.task_labels):
            catalog.enter(dataclasses.replace(old, class_names=old.class_names or catalog.common_names))
    if model.has_task(new.label) and (was := catalog[new.label].name) not in (None, new.name):
        warnings.warn(
            f"the task {new.name!r} has the label {new.label}, under which the model has learned {was!r}, and "
            "trains over it. To add a task, put it after the old ones in one benchmark, and train on it alone.",
            stacklevel=2,
        )
    if catalog.preprocessing != preprocessing and preprocessing.pixels:
        warnings.warn(
            f"this data has the preprocessing {preprocessing}, but the model's earlier tasks had "
            f"{catalog.preprocessing}. Give the benchmark that size, mean and std.",
            stacklevel=2,
        )
