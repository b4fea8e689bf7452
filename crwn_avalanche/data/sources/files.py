"""Image files as a source, wherever their labels come from."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from crwn_avalanche.data.images import (
    decode,
    in_threads,
    is_grey,
    natural_key,
    open_image,
    read_image,
    read_images,
)
from crwn_avalanche.data.options import Options
from crwn_avalanche.data.preprocessing import as_floats, conform
from crwn_avalanche.data.sources import (
    Source,
    SplitsByTask,
    Subset,
    keys_of,
    select_tasks,
    spaced_rows,
    typical_shape,
)

_SMALL = 96 * 96  # pixels. Decoding less than this is mostly Python, which threads do not speed up.
_LARGE = 256 * 256


class Entry(NamedTuple):
    """An image file, and what a table or its folders say about it."""

    file: str  # as text: a fraction of the cost of a Path
    label: str | int | None = None
    task: str | None = None
    split: str | None = None


class _Inspection(NamedTuple):
    content: bytes
    key: int
    grey: bool
    area: int
    pixels: np.ndarray | None


class ImageFiles(Source):
    """Reads every file once when it is made, so that most faults show before training starts.

    Args:
        budget: How many bytes of small images to keep from that reading, which spares decoding them again.
    """

    pixels = True

    def __init__(self, entries: list[Entry], where: str, budget: float = 0) -> None:
        self.paths: list[str] = [entry.file for entry in entries]
        self.labels, self.where = np.array([entry.label for entry in entries]), where
        first = _inspect(self.paths[0])
        self.threaded = first.area > _SMALL
        self.decoded = None
        if first.pixels is not None and not self.threaded and len(entries) * first.pixels.nbytes <= budget:
            self.decoded = np.empty((len(entries), *first.pixels.shape), np.uint8)
        digest, grey, shapes, self.keys = hashlib.sha256(), True, set(), np.empty(len(entries), np.int64)
        for row, file in enumerate((in_threads if self.threaded else map)(_inspect, self.paths)):
            digest.update(file.content)
            self.keys[row], grey = file.key, grey and file.grey
            shapes.add(None if file.pixels is None else file.pixels.shape)
            if self.decoded is not None and file.pixels is not None and len(shapes) == 1:
                self.decoded[row] = file.pixels
        self.digest = digest.hexdigest()
        self.byte_shape = shapes.pop() if len(shapes) == 1 else None
        if self.byte_shape is None:
            self.decoded = None
        sample = spaced_rows(len(self.paths), 15)
        shape = self.byte_shape or typical_shape([self.example(row).shape for row in sample])
        self.shape = (1 if grey else 3, *shape[1:])

    def example(self, row: int) -> Tensor:
        return read_image(Path(self.paths[row]))

    def read(self, rows: np.ndarray, shape: tuple[int, ...]) -> Tensor:
        if self.decoded is not None:
            batch = torch.from_numpy(self.decoded[rows])
            return batch if shape == self.byte_shape else conform(as_floats(batch), shape, self.where)
        batch = read_images([Path(self.paths[row]) for row in rows.tolist()], shape, threaded=self.threaded)
        return batch.mul_(255).round_().byte() if shape == self.byte_shape else batch


def _inspect(path: str) -> _Inspection:
    with open_image(Path(path)) as (image, file):
        area, content = image.width * image.height, file.getvalue()
        if image.format in ("JPEG", "MPO") and area > _LARGE:
            # A photograph is expensive to decode. Its copies share the compressed data after the metadata.
            return _Inspection(content, hash(content[file.tell() :]), is_grey(image), area, None)
        values = decode(image, path)
    pixels = values if values.dtype == np.uint8 else None
    return _Inspection(content, keys_of(values[None])[0], len(values) == 1, area, pixels)


def tasks_of(entries: Iterable[Entry], origin: Path, name: str, options: Options) -> SplitsByTask:
    """Group image files by task and split. Without them, a file is training data of the task ``name``."""
    grouped: dict[str, dict[str, list[Entry]]] = {}
    for entry in entries:
        grouped.setdefault(entry.task or name, {}).setdefault(entry.split or "train", []).append(entry)
    tasks: SplitsByTask = {}
    budget = options.memory_mb * 2**20 / 4  # the tasks make copies of their own, within the whole budget
    for task in select_tasks(sorted(grouped, key=natural_key), options.task_order):
        for split, own in grouped[task].items():
            files = ImageFiles(own, f"{origin} (task {task!r}, {split})", budget)
            budget -= 0 if files.decoded is None else files.decoded.nbytes
            tasks.setdefault(task, {})[split] = Subset.whole(files)
    return tasks
