"""Image files as a source, wherever their labels come from."""

import contextlib
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from crwn_avalanche.data.images import is_grey, natural_key, open_image, read_image
from crwn_avalanche.data.options import Options
from crwn_avalanche.data.png import plain_pixels, plain_shape
from crwn_avalanche.data.sources import Part, Source, Tasks, select_tasks, spread, typical_shape

# By task and split: the path and the label of each example.
Listing = Mapping[str, Mapping[str, Sequence[tuple[str, Any]]]]


class ImageFiles(Source):
    """Checks every file's header at once, so that most faults show before training starts."""

    pixels = True
    paths: Sequence[str]

    def __init__(self, examples: Sequence[tuple[str, Any]], where: str) -> None:
        self.paths, labels = zip(*examples, strict=True)  # as text: a fraction of the cost of Path objects
        self.labels, self.where = np.array(labels), where
        digest, grey, shapes = hashlib.sha256(), True, set()
        for path in self.paths:
            digest.update(content := _content(path))
            shapes.add(shape := plain_shape(content))
            if shape:
                grey = grey and shape[0] == 1
            else:
                with open_image(Path(path)) as image:
                    grey = grey and is_grey(image)
        self.digest = digest.hexdigest()
        self.byte_shape = shapes.pop() if len(shapes) == 1 else None
        size = typical_shape([self.example(row).shape for row in spread(len(self.paths), 15)])[1:]
        self.shape = (1 if grey else 3, *size)

    def example(self, row: int) -> Tensor:
        return read_image(Path(self.paths[row]))

    def read(self, rows: np.ndarray, shape: tuple[int, ...]) -> Tensor:
        if shape == self.byte_shape:
            with contextlib.suppress(ValueError):  # the long way names the damaged file
                pixels = [plain_pixels(_content(self.paths[row]), shape) for row in rows.tolist()]
                return torch.from_numpy(np.ascontiguousarray(pixels))
        return super().read(rows, shape)


def _content(path: str) -> bytes:
    """Empty for what cannot be read, which ``open_image`` then reports with the cause."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.read()
    except OSError:
        return b""


def tasks_of(listing: Listing, origin: Path, options: Options) -> Tasks:
    return {
        task: {
            split: Part.whole(ImageFiles(examples, f"{origin} (task {task!r}, {split})"))
            for split, examples in listing[task].items()
        }
        for task in select_tasks(sorted(listing, key=natural_key), options.task_order)
    }
