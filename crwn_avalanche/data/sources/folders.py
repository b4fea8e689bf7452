"""Tasks from folders of images."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from crwn_avalanche.data.images import find_files, is_grey, natural_key, open_image, plain_name, read_image
from crwn_avalanche.data.options import Options
from crwn_avalanche.data.sources import (
    SPLIT_NAMES,
    Part,
    Source,
    Tasks,
    reads,
    select_tasks,
    spread,
    typical_shape,
)
from crwn_avalanche.errors import CRWNError

_LAYOUTS = "Use task/class/image, task/train/class/image or train/task/class/image."


class ImageFiles(Source):
    """Checks every file's header at once, so that most faults show before training starts."""

    pixels = True

    def __init__(self, paths: Sequence[Path], labels: Sequence[str], where: str) -> None:
        self.paths = [str(path) for path in paths]  # a fraction of the memory of Path objects
        self.labels = np.array(labels)
        self.where = where
        digest, grey = hashlib.sha256(), True
        for path in paths:
            with open_image(path) as image:
                grey = grey and is_grey(image)
                digest.update(path.read_bytes())
        self.digest = digest.hexdigest()
        size = typical_shape([self.example(row).shape for row in spread(len(paths), 15)])[1:]
        self.shape = (1 if grey else 3, *size)

    def example(self, row: int) -> Tensor:
        return read_image(Path(self.paths[row]))


@reads("folder", lambda given: isinstance(given, Path) and given.is_dir(), last=True)
def read_folder(root: Path, options: Options) -> Tasks:
    """The tasks under ``root``. Without a level for tasks there is one."""
    by_folder: dict[Path, list[Path]] = {}
    for path in find_files(root):
        by_folder.setdefault(path.parent, []).append(path)
    if not by_folder:
        raise CRWNError(f"there are no images in {root}. {_LAYOUTS}")
    places = {folder: _place(root, files[0]) for folder, files in by_folder.items()}
    _check_layout(root, places, by_folder)

    found: dict[str, dict[str, list[tuple[Path, str]]]] = {}
    for folder, (task, split, label) in places.items():
        splits = found.setdefault(task or plain_name(root.resolve().name), {})
        splits.setdefault(split or "train", []).extend((path, label) for path in by_folder[folder])
    tasks: Tasks = {}
    for task in select_tasks(sorted(found, key=natural_key), options.task_order):
        for split, examples in found[task].items():
            # By file name before class: numbered files keep the order of the data set that they came from.
            examples.sort(key=lambda example: natural_key(example[0].name))
            paths, labels = zip(*examples, strict=True)
            source = ImageFiles(paths, labels, f"{root} (task {task!r}, {split})")
            tasks.setdefault(task, {})[split] = Part.whole(source)
    return tasks


def _place(root: Path, image: Path) -> tuple[str | None, str | None, str]:
    """An image's task, split and class. The last folder is always the class: ``train`` may be a vehicle."""
    folders = [plain_name(name) for name in image.relative_to(root).parts[:-1]]
    if not folders:
        raise CRWNError(f"{image} is in no class's folder. {_LAYOUTS}")
    *above, label = folders
    splits = [SPLIT_NAMES[name.lower()] for name in above if name.lower() in SPLIT_NAMES]
    tasks = [name for name in above if name.lower() not in SPLIT_NAMES]
    if len(splits) > 1 or len(tasks) > 1:
        raise CRWNError(f"cannot tell the task and the class of {image}: it lies too deep. {_LAYOUTS}")
    return next(iter(tasks), None), next(iter(splits), None), label


def _check_layout(
    root: Path, places: dict[Path, tuple[str | None, str | None, str]], files: dict[Path, list[Path]]
) -> None:
    if all(label.lower() in SPLIT_NAMES for _, _, label in places.values()):
        raise CRWNError(f"{root} has train and test folders where the classes should be. {_LAYOUTS}")
    first = next(iter(places))
    first_of_task: dict[str | None, Path] = {}
    for folder, (task, split, _) in places.items():
        other = first_of_task.setdefault(task, folder)
        if (task is None) != (places[first][0] is None):
            other = first
        elif (split is None) == (places[other][1] is None):
            continue
        raise CRWNError(f"{files[folder][0]} and {files[other][0]} follow different layouts. {_LAYOUTS}")
