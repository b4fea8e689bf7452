"""Sources of examples. Each kind is a file here, whose reader is marked with ``reads``."""

import functools
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError, check_choice
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche._utils.registry import register, registered
from crwn_avalanche.data.images import existing, plain_name
from crwn_avalanche.data.options import Options
from crwn_avalanche.data.preprocessing import as_floats, conform

_CHUNK_VALUES = 2**20


class Source:
    """Labelled examples as users have them. A subclass sets the attributes, and has ``example`` or ``read``.

    Attributes:
        where: What to call them in a message.
        labels: The class of each example, as integers or as text.
        shape: The shape of a typical example, channels first.
        pixels: Whether ``read`` gives images whose values run from 0 (black) to 1 (white).
        digest: Changes whenever an example does.
        names: The name of each class number, if the source knows them.
        byte_shape: A shape in which ``read`` is sure to give bytes, if there is one.
        paths: The file of each example, if each has one.
    """

    where: str
    labels: np.ndarray
    shape: tuple[int, ...]
    pixels: bool
    digest: str
    names: dict[int, str] | None = None
    byte_shape: tuple[int, ...] | None = None
    paths: Sequence[str] | None = None

    @functools.cached_property
    def keys(self) -> np.ndarray:
        """A number for each example, which its copies share. It differs from one process to the next."""
        rows = np.arange(len(self.labels))
        batches = (self.read(rows[run], self.shape).numpy() for run in chunks(len(rows), self.shape))
        return np.array([key for batch in batches for key in keys_of(batch)])

    def name_of(self, row: int) -> str:
        """Return what to call an example in a message."""
        return self.paths[row] if self.paths else f"example {row} of {self.where}"

    def example(self, row: int) -> Tensor:
        """Read one example as float32, not yet normalised. Examples may differ in size."""
        raise NotImplementedError

    def read(self, rows: np.ndarray, shape: tuple[int, ...]) -> Tensor:
        """Read examples as ``(len(rows), *shape)``: float32, or bytes that stand for 0 to 1."""
        batch = torch.empty(len(rows), *shape)
        for position, row in enumerate(rows.tolist()):
            batch[position] = conform(self.example(row)[None], shape, self.name_of(row))[0]
        return batch


# Changes a batch of values from 0 to 1, given also their positions in the task.
BatchTransform = Callable[[Tensor, Tensor], Tensor]


class Subset(NamedTuple):
    """The rows of a source that are one task's training, test or validation examples, with their labels."""

    source: Source
    rows: np.ndarray
    labels: np.ndarray
    transform: BatchTransform | None = None

    @classmethod
    def whole(cls, source: Source) -> "Subset":
        return cls(source, np.arange(len(source.labels)), source.labels)

    @property
    def keys(self) -> np.ndarray:
        return self.source.keys[self.rows]

    def only(self, chosen: np.ndarray) -> "Subset":
        return self._replace(rows=self.rows[chosen], labels=self.labels[chosen])

    def probe(self, shape: tuple[int, ...]) -> str:
        """Return a digest of a few transformed examples, since a function itself has no stable one."""
        chosen = spaced_rows(len(self.rows), 32)
        values = as_floats(self.source.read(self.rows[chosen], shape))
        values = self.transform(values, torch.from_numpy(chosen)) if self.transform else values
        return hashlib.sha256((values * 255).round().long().numpy().tobytes()).hexdigest()


Splits = dict[str, Subset]  # by split: "train", "test" or "valid"
SplitsByTask = dict[str, Splits]  # by task name
Reader = TypeVar("Reader", bound=Callable[[Any, Options], SplitsByTask])

_RECOGNISERS: dict[str, tuple[bool, Callable[[Any], Any]]] = {}


def reads(name: str, recognises: Callable[[Any], Any], *, last: bool = False) -> Callable[[Reader], Reader]:
    """Register a reader for the paths or objects that it ``recognises``; ``last``, if it takes nearly any."""
    _RECOGNISERS[name] = last, recognises
    return register("source", name)


def read_source(given: Any, options: Options) -> SplitsByTask:
    """Read the tasks of a path, a name or an object with the first reader that recognises it."""
    if isinstance(given, str | os.PathLike):
        if options.test is not None:
            raise CRWNError(
                "test goes with a dataset or a tuple: a folder, a file or a named data set holds its own test data"
            )
        if not isinstance(given, str) or os.path.exists(user_path(given)):  # noqa: PTH110
            given = existing(given)
    readers = registered("source")
    for name in sorted(readers, key=lambda name: _RECOGNISERS[name][0]):
        if _RECOGNISERS[name][1](given):
            return readers[name](given, options)
    raise CRWNError(f"{given} is neither a folder nor a file")


def with_test_split(tasks: SplitsByTask, options: Options) -> SplitsByTask:
    """Make the validation data the test data if there is no other, as ImageNet and its relatives are published."""
    if not options.infer_splits or any("test" in splits for splits in tasks.values()):
        return tasks
    return {
        task: {"test" if split == "valid" else split: subset for split, subset in splits.items()}
        for task, splits in tasks.items()
    }


def keys_of(batch: np.ndarray) -> list[int]:
    """Hash the values of each example. An image has one key as bytes or as floats, and as grey or as RGB."""
    exact = np.zeros(len(batch), bool)
    if batch.dtype != np.uint8:
        batch = batch.astype(np.float32) + 0.0  # which turns -0.0 into 0.0
        if batch.ndim == 4:
            packed = (batch.clip(0, 1) * 255).round().astype(np.uint8)
            exact = (packed / np.float32(255) == batch).all((1, 2, 3))
    keys = []
    for row, example in enumerate(batch):
        values = packed[row] if exact[row] else example
        content = values.tobytes()
        if values.ndim == 3 and content == (plane := content[: len(content) // len(values)]) * len(values):
            content = plane
        keys.append(hash((values.shape[1:], content)))
    return keys


def select_tasks(found: Sequence[str], names: Sequence[str | int] | None) -> list[str]:
    """Return the tasks that the user asked for, in the user's order; by default all."""
    if names is None:
        return list(found)
    chosen = [plain_name(name) for name in names]
    if isinstance(names, str) or not chosen or len(set(chosen)) < len(chosen):
        raise CRWNError(f"task_order must be a list of different task names, not {names!r}")
    for name in chosen:
        check_choice("a task in task_order", name, found)
    return chosen


def chunks(count: int, shape: Sequence[int]) -> Iterator[slice]:
    """Cut ``count`` examples of this shape into runs of a few megabytes."""
    step = max(1, _CHUNK_VALUES // int(np.prod(shape)))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def spaced_rows(count: int, at_most: int) -> np.ndarray:
    """Return rows at even distances."""
    return np.linspace(0, count - 1, min(count, at_most)).round().astype(np.int64)


def typical_shape(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """Return the most channels, and the median height and width."""
    table = np.sort(np.array(shapes), axis=0)
    return (int(table[-1, 0]), *table[len(table) // 2, 1:].tolist())
