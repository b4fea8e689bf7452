"""Any Avalanche benchmark as the data of a run. It keeps its own experiences and transforms."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from avalanche.benchmarks.scenarios.dataset_scenario import DatasetExperience
from avalanche.benchmarks.scenarios.generic_scenario import EagerCLStream
from torch import Tensor

from crwn_avalanche._utils.digests import tensors_digest
from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.seeding import seeded
from crwn_avalanche.avalanche.benchmarks.loading import task_labels_in
from crwn_avalanche.avalanche.datasets import batches_of
from crwn_avalanche.data.duplicates import SEEN_BEFORE
from crwn_avalanche.data.sources import keys_of
from crwn_avalanche.data.sources.arrays import as_array
from crwn_avalanche.data.tasks import TaskData, TaskStream


class ForeignBenchmark:
    """An adapter that gives a run the first ``tasks`` experiences of one of Avalanche's benchmarks.

    Attributes:
        streams: The benchmark's own experiences, as many in each stream as in ``train``.
        data: Their examples without the transforms of training, for the fingerprint and the figures.
    """

    def __init__(self, benchmark: Any, name: str, tasks: int | None = None) -> None:
        found = {split: getattr(benchmark, f"{split}_stream", None) for split in ("train", "test", "valid")}
        if not (
            isinstance(found["train"], Sequence) and isinstance(found["test"], Sequence) and found["train"]
        ):
            raise CRWNError(
                f"{name} must give a benchmark whose train_stream and test_stream can be indexed, and this "
                f"{type(benchmark).__name__} is none"
            )
        train = list(found["train"])
        classes = [_targets(experience.dataset).unique() for experience in train]
        self.streams = {
            split: _for_each_task(stream, classes, f"{name}'s {split}_stream")[:tasks]
            for split, stream in found.items()
            if stream is not None
        }
        self.train_stream = self.streams["train"]
        self.n_experiences = len(self.train_stream)
        self.n_classes = 1 + int(torch.cat(classes).max())  # of all tasks, so that a run can be extended
        self.task_names = [f"experience {position}" for position in range(self.n_experiences)]
        with seeded(0):  # even the transforms of evaluation may draw
            examples = {split: [_Examples(part.dataset) for part in s] for split, s in self.streams.items()}
            self.input_shape = tuple(examples["train"][0].inputs(torch.tensor([0])).shape[1:])
            fingerprints = itertools.accumulate(zip(*examples.values(), strict=True), _extended, initial="")
            is_split = len(torch.cat(classes)) == self.n_classes and len(train) > 1
            order = getattr(benchmark, "classes_order_original_ids", None) if is_split else None
            self.data = TaskStream(
                name=name,
                train=examples["train"],
                test=examples["test"],
                valid=examples.get("valid"),
                input_shape=self.input_shape,
                task_names=self.task_names,
                class_names=[str(number) for number in range(self.n_classes)],
                fingerprints=list(fingerprints)[1:],
                preprocessing={},
                task_labels=[task_labels_in(experience)[0] for experience in self.train_stream],
                duplicates=_duplicates(examples),
                class_order=order and [int(number) for number in order],
            )


class _Examples(TaskData):
    def __init__(self, dataset: Any) -> None:
        super().__init__(_targets(dataset))
        self.dataset = dataset.eval()
        self.keys: list[int] = []  # filled when the fingerprint reads the examples

    def inputs(self, indices: Tensor) -> Tensor:
        inputs = [self.dataset[row][0] for row in indices.tolist()]
        if not isinstance(inputs[0], Tensor):
            raise CRWNError(f"the benchmark's transforms must give tensors, not a {type(inputs[0]).__name__}")
        return torch.stack(inputs)


def _targets(dataset: Any) -> Tensor:
    try:
        labels = dataset.targets if hasattr(dataset, "targets") else (example[1] for example in dataset)
        targets = torch.tensor([int(label) for label in labels])
    except (TypeError, ValueError, RuntimeError) as error:
        raise CRWNError(f"each example of the benchmark must have one class number: {error}") from None
    if not len(targets):
        raise CRWNError("an experience of the benchmark has no examples")
    return targets


def _for_each_task(stream: Any, classes: Sequence[Tensor], what: str) -> list[Any]:
    """Return an experience for each task. One that tests all, as in CORe50, is divided by class."""
    if len(stream) == len(classes):
        return list(stream)
    if len(stream) != 1:
        raise CRWNError(
            f"{what} has {len(stream)} experiences, for {len(classes)} tasks: it needs one each, or one"
        )
    whole, parts = stream[0].dataset, []
    targets = _targets(whole)
    for position, own in enumerate(classes):
        rows = torch.isin(targets, own).nonzero()[:, 0].tolist()
        parts.append(DatasetExperience(dataset=whole.subset(rows), current_experience=position))
    return list(EagerCLStream(stream.name, parts, stream.benchmark))


def _duplicates(examples: dict[str, list[_Examples]]) -> dict[str, int]:
    """Count the held-out examples that are also seen before. The splits are the benchmark's, so none is dropped."""
    keys = {split: [key for task in tasks for key in task.keys] for split, tasks in examples.items()}
    counts = {}
    for split, earlier in SEEN_BEFORE.items():
        seen = {key for name in earlier for key in keys.get(name, ())}
        counts[split] = sum(key in seen for key in keys.get(split, ()))
    return {**counts, "dropped": 0}


def _extended(fingerprint: str, splits: Sequence[_Examples]) -> str:
    """Extend a fingerprint by every example of one more task."""
    for number, examples in enumerate(splits):
        for x, y, *_, task_labels in batches_of(examples.dataset, 256):
            fingerprint = tensors_digest({"x": x, "y": y, "task": task_labels}, [fingerprint, number])
            examples.keys += keys_of(as_array(x))
    return fingerprint[:16]
