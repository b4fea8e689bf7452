"""Users' examples, whatever holds them, and the task that serves them from memory or from where they are."""

import dataclasses
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from crwn_avalanche.data.preprocessing import Preprocessing, conform
from crwn_avalanche.data.tasks import OnDevices, TaskData
from crwn_avalanche.errors import CRWNError, check_choice

_CHUNK_VALUES = 2**20


class Source:
    """Labelled examples as the user has them. A subclass implements ``read`` and sets the attributes.

    Attributes:
        where: What to call them in a message.
        labels: The class of each example, as integers or as text.
        shape: The shape of a typical example, channels first.
        pixels: Whether ``read`` gives images whose values run from 0 (black) to 1 (white).
        digest: Changes whenever an example does.
    """

    where: str
    labels: np.ndarray
    shape: tuple[int, ...]
    pixels: bool
    digest: str

    def read(self, rows: np.ndarray, shape: tuple[int, ...]) -> Tensor:
        """These examples as ``(len(rows), *shape)`` float32, not yet normalised."""
        raise NotImplementedError


class OneByOne(Source):
    """A source whose examples may differ in size."""

    def example(self, row: int) -> Tensor:
        raise NotImplementedError

    def read(self, rows: np.ndarray, shape: tuple[int, ...]) -> Tensor:
        batch = torch.empty(len(rows), *shape)
        for position, row in enumerate(rows.tolist()):
            batch[position] = conform(self.example(row)[None], shape, f"example {row} of {self.where}")[0]
        return batch


@dataclasses.dataclass(frozen=True)
class Part:
    """The rows of a source that are one task's training, test or validation examples."""

    source: Source
    rows: np.ndarray

    @classmethod
    def whole(cls, source: Source) -> "Part":
        return cls(source, np.arange(len(source.labels)))

    @property
    def labels(self) -> np.ndarray:
        return self.source.labels[self.rows]


# Task name, then "train", "test" or "valid".
Tasks = dict[str, dict[str, Part]]

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation"), "valid"),
}


def select_tasks(found: Sequence[str], names: Sequence[str | int] | None) -> list[str]:
    """The tasks that the user asked for, in the user's order; by default all."""
    if names is None:
        return list(found)
    chosen = [unicodedata.normalize("NFC", str(name)) for name in names]
    if isinstance(names, str) or not chosen or len(set(chosen)) < len(chosen):
        raise CRWNError(f"task_order must be a list of different task names, not {names!r}")
    for name in chosen:
        check_choice("a task in task_order", name, found)
    return chosen


def chunks(count: int, shape: Sequence[int]) -> Iterator[slice]:
    """Cut ``count`` examples of this shape into runs of a few megabytes."""
    step = max(1, _CHUNK_VALUES // int(np.prod(shape)))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def spread(count: int, at_most: int) -> np.ndarray:
    """Rows at even distances."""
    return np.linspace(0, count - 1, min(count, at_most)).round().astype(np.int64)


def typical_shape(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """The most channels, and the median height and width."""
    table = np.sort(np.array(shapes), axis=0)
    return (int(table[-1, 0]), *table[len(table) // 2, 1:].tolist())


class StreamedTask(TaskData):
    """Reads every batch from its source."""

    def __init__(self, part: Part, targets: Tensor, preprocessing: Preprocessing) -> None:
        super().__init__(targets)
        self.part = part
        self.preprocessing = preprocessing

    def inputs(self, indices: Tensor) -> Tensor:
        rows = self.part.rows[indices.cpu().numpy()]
        return self.preprocessing.normalise(self.part.source.read(rows, self.preprocessing.shape))


class KeptTask(TaskData):
    """Reads its source once, and keeps the values: as bytes where that loses nothing."""

    def __init__(self, part: Part, targets: Tensor, preprocessing: Preprocessing) -> None:
        super().__init__(targets)
        self.preprocessing = preprocessing
        values = torch.empty(len(targets), *preprocessing.shape, dtype=torch.uint8)
        for run in chunks(len(targets), preprocessing.shape):
            batch = part.source.read(part.rows[run], preprocessing.shape)
            if values.dtype == torch.uint8:
                packed = (batch * 255).round_().clamp_(0, 255).byte()
                if torch.equal(_floats(packed), batch):
                    batch = packed
                else:
                    values = _floats(values)
            values[run] = batch
        self.values = OnDevices(values)

    def inputs(self, indices: Tensor) -> Tensor:
        return self.preprocessing.normalise(_floats(self.values.on(indices.device)[indices]))


def _floats(values: Tensor) -> Tensor:
    return values.float().div_(255) if values.dtype == torch.uint8 else values
