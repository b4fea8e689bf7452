"""Tasks from folders of images."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.data.images import list_folders, natural_key, plain_name, warn_of_left_out
from crwn_avalanche.data.options import Options
from crwn_avalanche.data.sources import Tasks, manifest, reads
from crwn_avalanche.data.sources.files import tasks_of
from crwn_avalanche.data.sources.npz import read_npz
from crwn_avalanche.data.splits import splits_among

_LAYOUTS = (
    "Use task/class/image, task/train/class/image or train/task/class/image, "
    "or give the path of a CSV file with the columns path and label."
)
_Place = tuple[str | None, str | None, str]  # a task, a split and a class


@reads("folder", lambda given: isinstance(given, Path) and given.is_dir(), last=True)
def read_folder(root: Path, options: Options) -> Tasks:
    """The tasks under ``root``. Without a level for tasks there is one."""
    files, left_out = list_folders(root)
    if not files and any(path.suffix.lower() == ".npz" for path in left_out):
        return read_npz(root, options)
    if not files:
        raise CRWNError(f"there are no images in {root}. {_LAYOUTS}")
    if options.class_names is None or len(files) == 1:
        tables = [path for path in left_out if _gives_labels(path)]
        if tables and len(files) == 1 and len(tables) == 1:
            return manifest.read_manifest(tables[0], options)
        if tables:
            raise CRWNError(
                f"{tables[0]} gives different labels to the images of one folder, so the folders are not their "
                "classes. Give the path of one such file that lists all images, or move it away."
            )
    warn_of_left_out(root, left_out)
    examples = {folder: folder / min(names) for folder, names in files.items()}
    levels = {folder: [plain_name(name) for name in folder.relative_to(root).parts] for folder in files}
    if list(files) == [root]:  # the images of one class
        levels[root] = [plain_name(root.resolve().name)]
    splits = splits_among({name for names in levels.values() for name in names[:-1]})
    places = {folder: _place(levels[folder], splits, examples[folder]) for folder in files}
    _check_layout(root, places, examples)

    found: dict[str, dict[str, list]] = {}
    for folder, (task, split, label) in places.items():
        of_task, start = found.setdefault(task or plain_name(root.resolve().name), {}), f"{folder}{os.sep}"
        of_task.setdefault(split or "train", []).extend((start + name, label) for name in files[folder])
    for listed in (listed for of_task in found.values() for listed in of_task.values()):
        # By file name before class: numbered files keep the order of the data set that they came from.
        listed.sort(key=lambda example: natural_key(example[0].rpartition(os.sep)[2]))
    return tasks_of(found, root, options)


def _gives_labels(path: Path) -> bool:
    """Whether this is a manifest by which some folder holds several classes."""
    if path.suffix.lower() in manifest.SUFFIXES and path.is_file():
        with contextlib.suppress(CRWNError):
            columns = manifest.read_columns(path)[1]
            named = zip(columns["path"], columns["label"], strict=True)
            pairs = {
                (name.rpartition("/")[0], label) for name, label in named if (path.parent / name).is_file()
            }
            return len(pairs) > len(dict(pairs))
    return False


def _place(levels: Sequence[str], known: Mapping[str, tuple[str, str]], image: Path) -> _Place:
    """The last folder is always the class: ``train`` may be a vehicle."""
    if not levels:
        raise CRWNError(f"{image} is in no class's folder. {_LAYOUTS}")
    *above, label = levels
    splits = [known[name] for name in above if name in known]
    tasks = [name for name in above if name not in known]
    if len({rest for _, rest in known.values()}) > 1:  # as in mnist_train beside svhn_train
        tasks = tasks or [rest for _, rest in splits if rest]
    if len(splits) > 1 or len(tasks) > 1:
        raise CRWNError(f"cannot tell the task and the class of {image}: it lies too deep. {_LAYOUTS}")
    return next(iter(tasks), None), splits[0][0] if splits else None, label


def _check_layout(root: Path, places: Mapping[Path, _Place], examples: Mapping[Path, Path]) -> None:
    labels = {label for _, _, label in places.values()}
    if labels == splits_among(labels).keys() and {label.lower() for label in labels} != {"train"}:
        raise CRWNError(f"{root} has train and test folders where the classes should be. {_LAYOUTS}")
    first = next(iter(places))
    first_of_task: dict[str | None, Path] = {}
    for folder, (task, split, _) in places.items():
        other = first_of_task.setdefault(task, folder)
        if (task is None) != (places[first][0] is None):
            other = first
        elif (split is None) == (places[other][1] is None):
            continue
        raise CRWNError(f"{examples[folder]} and {examples[other]} follow different layouts. {_LAYOUTS}")
