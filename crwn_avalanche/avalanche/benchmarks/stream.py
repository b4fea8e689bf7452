"""A stream of tasks as an Avalanche benchmark."""

import unicodedata
from collections.abc import Sequence

import torch
from avalanche.benchmarks.scenarios.dataset_scenario import DatasetExperience
from avalanche.benchmarks.scenarios.generic_scenario import CLScenario, SequenceCLStream
from avalanche.benchmarks.utils.flat_data import ConstantSequence

from crwn_avalanche.avalanche.datasets import as_avalanche
from crwn_avalanche.data.tasks import TaskData, TaskStream, classes_of


class Benchmark(CLScenario):
    """An Avalanche benchmark with ``train_stream``, ``test_stream`` and perhaps ``valid_stream``.

    Experiences are made when they are asked for, so a long stream costs no more than a short one.

    Args:
        data: The tasks. Functions such as ``FolderTasks`` make these, and the benchmark around them.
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


class Experience(DatasetExperience):
    def __init__(self, benchmark: Benchmark, task: TaskData, position: int, training: bool) -> None:
        self.task_label = benchmark.task_labels[position]
        self.task_labels = [self.task_label]
        self.task_name = benchmark.task_names[position]
        self.benchmark = benchmark
        self.class_names = benchmark.class_names
        self._task, self._training = task, training
        labels = ConstantSequence(self.task_label, len(task))
        dataset = as_avalanche(task, labels, benchmark.data.augmentation if training else None)
        super().__init__(dataset=dataset, current_experience=position)

    def renumbered(self, names: list[str]) -> "Experience":
        """Return the same examples, with each class numbered by its place in ``names``."""
        places = {name: place for place, name in enumerate(names)}
        numbers = torch.tensor([places[unicodedata.normalize("NFC", name)] for name in self.class_names])
        other = Experience(
            self.benchmark, _Renumbered(self._task, numbers), self.current_experience, self._training
        )
        other.origin_stream, other.class_names = self.origin_stream, names
        return other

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


class _Renumbered(TaskData):
    def __init__(self, task: TaskData, numbers: torch.Tensor) -> None:
        super().__init__(numbers[task.targets])
        self.task = task

    def inputs(self, indices: torch.Tensor) -> torch.Tensor:
        return self.task.inputs(indices)


def _classes(tasks: Sequence[TaskData]) -> list[int]:
    return sorted(set().union(*classes_of(tasks)))


class _Stream(SequenceCLStream):
    def __init__(self, name: str, benchmark: Benchmark, tasks: Sequence[TaskData]) -> None:
        self.tasks = tasks
        super().__init__(name, benchmark, set_stream_info=False)  # it would number stream[-1] as -1

    def _full_length(self) -> int:
        return len(self.tasks)

    def _make_experience(self, experience_idx: int) -> Experience:
        position = range(len(self.tasks))[experience_idx]
        experience = Experience(self.benchmark, self.tasks[position], position, self.name == "train")
        experience.origin_stream = self
        return experience
